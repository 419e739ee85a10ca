"""A model hub that serves local folders, and the command line in this process, pointed at it."""

import contextlib
import hashlib
import http.server
import json
import subprocess
import threading
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from typer.testing import CliRunner

from unmask.cli import app
from unmask.errors import UnmaskError


def unmask(*arguments, **options):
    """As a process would end: with an error's sentence on standard error."""
    result = CliRunner().invoke(app, [*map(str, arguments)], **options)
    if not isinstance(result.exception, UnmaskError | SystemExit | None):
        raise result.exception
    said = result.stderr + str(result.exception) * isinstance(result.exception, UnmaskError)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, said)


def commit_of(folder):
    """It changes with the config."""
    config = folder / "config.json"
    return hashlib.sha1(folder.name.encode() + (config.read_bytes() if config.exists() else b"")).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    """Serves `root/NAME` as someone/NAME, and `root/NAME@TAG` as a revision of it."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.cache, self.downloads, self.requests = root, root / "cache", [], 0
        self.starts, self.breaks_at, self.has_ranges, self.claimed, self.is_down = [], 0, True, {}, False
        self.stalled, self.stalls = threading.Event(), False

    def run(self, name, *more):
        options = ("--max-tokens", 3, "--backend", "native", "--threads", 1)
        return unmask("run", "Hi", "--model", f"someone/{name}", *options, *more)

    def pull(self, name, *more):
        return unmask("pull", f"someone/{name}", "--threads", 1, *more)

    def fetch_elsewhere(self, name, *files, revision=None):
        """As another program would."""
        return [huggingface_hub.hf_hub_download(f"someone/{name}", file, revision=revision) for file in files]


class _Handler(http.server.BaseHTTPRequestHandler):
    commit = ""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        _, name, action, revision, *rest = parts[2 * is_api :]
        root = self.server.root
        folders = {"main": root / name} | {path.name.partition("@")[2]: path for path in root.glob(f"{name}@*")}
        folder = (folders | {commit_of(path): path for path in folders.values()}).get(revision)
        if self.server.is_down:
            return self.reply(b"", 418)
        if not folder or not folder.exists():
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound" if folder else "RevisionNotFound"})
        self.commit = commit_of(folder)
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return self.reply(json.dumps({"id": name, "sha": self.commit, "siblings": siblings}).encode())
        if path := files.get("/".join(rest)):
            self.server.downloads += [f"{name}/{'/'.join(rest)}"] * (self.command == "GET")
            return self.send_file(path.read_bytes())
        return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_file(self, content):
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        is_weights = self.path.endswith(("safetensors", "gguf"))
        if self.command == "HEAD":
            return self.reply(content, headers=headers | (self.server.claimed if is_weights else {}))
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1]) * self.server.has_ranges
        if is_weights:
            self.server.starts.append(start)
        if not (is_weights and self.server.breaks_at):
            return self.reply(content[start:], 206 if start else 200, headers)
        self.reply(content[start : self.server.breaks_at], 206, {"Content-Length": len(content) - start})
        if self.server.stalls:  # until the client is gone
            self.server.stalled.set()
            with contextlib.suppress(OSError):
                self.rfile.read()
        return None

    def reply(self, body, status=200, headers=()):
        self.server.requests += 1
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.commit}
        for header, value in (usual | dict(headers)).items():
            self.send_header(header, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_folders(root):
    """The hub's client reads the environment when it is imported, so in this process its settings are replaced."""
    with Hub(root) as server, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(server.cache)}.items():
            patch.setenv(name, value)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        patch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

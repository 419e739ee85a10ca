"""What is downloaded and when, through the hub's own client and a hub that serves local folders."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import urlsplit

import pytest

from tests.support import golden, tiny
from unmask.loading.download import SMALL_MODEL

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        _, name, action, _, *rest = parts[2 * is_api :]
        folder = self.server.root / name
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if action == "revision":
            self.reply(json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}).encode())
        elif path := files.get("/".join(rest)):
            self.server.downloads += [f"{name}/{'/'.join(rest)}"] * (self.command == "GET")
            self.send_file(path.read_bytes())
        else:
            self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_file(self, content):
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        if self.command == "HEAD":
            return self.reply(
                content, headers=headers | (self.server.claimed if self.path.endswith("safetensors") else {})
            )
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1]) * self.server.has_ranges
        if self.path.endswith("safetensors"):
            self.server.starts.append(start)
            if self.server.breaks_at:
                return self.reply(content[start : self.server.breaks_at], 206, {"Content-Length": len(content) - start})
        return self.reply(content[start:], 206 if start else 200, headers)

    def reply(self, body, status=200, headers=()):
        self.server.requests += 1
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for header, value in (usual | dict(headers)).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, command):
    """Serves `tmp_path/NAME` as someone/NAME."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        options = ("--max-tokens", 3, "--backend", "native", "--threads", 1)
        server.root, server.downloads, server.requests = tmp_path, [], 0
        server.starts, server.breaks_at, server.has_ranges, server.claimed = [], 0, True, {}
        server.run = lambda name, *more: command("run", "Hi", "--model", f"someone/{name}", *options, *more, env=env)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_is_read_is_downloaded_and_only_once(hub, tmp_path):
    folder = golden.copy("dream", tmp_path, "dream")
    (folder / "tokenizer.json").unlink()
    (folder / "modeling_dream.py").write_text("raise SystemExit(3)")
    assert hub.run("dream").returncode == 0
    unread = {"modeling_dream.py", "expected.json", "logits.safetensors"}
    assert sorted(hub.downloads) == sorted(f"dream/{path.name}" for path in folder.iterdir() if path.name not in unread)
    hub.requests = 0
    assert (hub.run("dream").returncode, hub.requests) == (0, 0)


def test_an_adapter_comes_before_the_weights_that_mark_a_download_complete(hub, tmp_path):
    golden.add_adapter(golden.copy("nemotron-diffusion", tmp_path, "n"))
    assert hub.run("n").returncode == 0
    assert hub.downloads[-2:] == ["n/linear_spec_lora/adapter_model.safetensors", "n/model.safetensors"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"mlp_hidden_size": 1 << 24, "n_layers": 1000}, "choose a smaller model"), ({"alibi": True}, "alibi")],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(changes, complaint, hub, tmp_path):
    tiny.edit_json(golden.copy("llada", tmp_path, "big") / "config.json", **changes)
    assert complaint in hub.run("big").stderr
    assert "big/model.safetensors" not in hub.downloads


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_is_announced_and_carries_on_where_it_broke(has_ranges, hub, model_copy):
    hub.breaks_at = 100_000
    broken = hub.run("copy")
    assert "Downloading someone/copy" in broken.stderr
    assert "check the connection" in broken.stderr
    hub.starts, hub.breaks_at, hub.has_ranges = [], 0, has_ranges
    assert hub.run("copy").returncode == 0
    assert hub.starts == [100_000 * has_ranges]


def test_a_damaged_download_is_not_kept(hub, model_copy, tmp_path):
    hub.breaks_at = 100_000
    hub.run("copy")
    [partial] = tmp_path.glob("cache/*/blobs/*incomplete")
    partial.write_bytes(bytes(100_000))
    hub.breaks_at = 0
    assert "arrived damaged" in hub.run("copy").stderr
    assert hub.run("copy").returncode == 0


def test_too_little_disk_is_refused_before_the_download(hub, model_copy):
    hub.claimed = {"Content-Length": 1 << 55}
    complaint = hub.run("copy").stderr
    assert "GB of disk" in complaint
    assert SMALL_MODEL in complaint
    assert hub.starts == []


def test_a_dflash_denoiser_by_its_hub_name(hub, tmp_path):
    golden.copy("dflash/target", tmp_path, "target")
    other = shutil.copytree(golden.copy("dflash/draft", tmp_path, "draft"), tmp_path / "other")
    tiny.edit_json(other / "config.json", num_target_layers=36)
    assert "made for another model" in hub.run("target", "--denoiser", "someone/other").stderr
    assert "other/model.safetensors" not in hub.downloads
    assert "with the denoiser" in hub.run("target", "--denoiser", "someone/draft").stderr
    hub.requests = 0
    assert (hub.run("target", "--denoiser", "someone/draft").returncode, hub.requests) == (0, 0)

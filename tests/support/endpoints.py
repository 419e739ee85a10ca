"""Mock OpenAI-style servers on real sockets, and the measuring commands run against them."""

import contextlib
import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from unmask.cli import app

WORDS = [f"word{n} " for n in range(40)]
TEXT = "".join(WORDS)
DONE = b"data: [DONE]\n\n"


def delta(**fields):
    return {"model": "mock-1", "choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


def frame(text):
    return delta(content=text) | {"diffusion_meta": {"diffusion_content": True}}


def ending(tokens, reason="stop", reasoning=0, cached=0):
    usage = {"prompt_tokens": 30, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return {"choices": [{"delta": {"content": None}, "finish_reason": reason}], "usage": usage}


def saying(text):
    return [delta(content=text), ending(len(text.split())), DONE]


def _steady(start, words=WORDS):
    return [(start + (1 - start) * n / (len(words) - 1), delta(content=word)) for n, word in enumerate(words)]


# Each gives TEXT and ends at one second: its true first answer, and its stamped chunks.
STYLES = {
    "steady": (0.1, [(0.01, delta(role="assistant", content="")), *_steady(0.1), (1, ending(40))]),
    "burst": (1, [(0.01, delta(content="\n")), (1, delta(content=TEXT)), (1, ending(40))]),
    "frames": (
        0.6,
        [
            (0.1, frame("#% &" * 80)),
            (0.2, frame("word0 %#")),  # right, but not to stay
            (0.4, frame("?ord0 word1 ##")),
            (0.6, frame("".join(WORDS[:10]) + "&%")),
            (1, frame(TEXT)),
            (1, delta(content="")),
            (1, ending(40)),
        ],
    ),
    "hidden reasoning": (0.7, [(0.01, delta(role="assistant")), *_steady(0.7), (1, ending(440, reasoning=400))]),
    "shown reasoning": (0.5, [(0.1, delta(reasoning_content="hm " * 90)), *_steady(0.5), (1, ending(130))]),
    "think tags": (
        0.4,
        [(0.1, delta(content="<thi")), (0.2, delta(content="nk>hm</think>\n\n")), *_steady(0.4), (1, ending(41))],
    ),
    "inflated usage": (0.1, [*_steady(0.1), (1, ending(80))]),
}


@contextlib.contextmanager
def serving(answer, names=("mock",)):
    """`answer(body)` gives chunks (or raw bytes) to stream, or a status, a body and headers. Yields the server."""

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            self._send((200, {"data": [{"id": name} for name in names]}, {}))

        def do_POST(self):
            server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            server.keys.append(self.headers["authorization"])
            with contextlib.suppress(ConnectionError):
                self._send(answer(body))

        def _send(self, reply):
            status, body, headers = reply if isinstance(reply, tuple) else (200, None, {})
            self.send_response(status)
            for name, value in {"content-type": "application/json" if body else "text/event-stream", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in [json.dumps(body).encode()] if body else reply:
                self.wfile.write(piece if isinstance(piece, bytes) else f"data: {json.dumps(piece)}\n\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size, server.bodies, server.keys = 64, [], []
        server.server_bind()
        server.server_activate()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def measure(folder, command, *arguments, overwrite=True):
    """Runs `bench` or `eval` with a tokenizer that counts words. Returns the outcome and the result file."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    out = folder / f"{command}.json"
    outcome = invoke(command, "--tokenizer", folder, "--out", out, *["--overwrite"] * overwrite, *arguments)
    return outcome, json.loads(out.read_text()) if out.exists() else None


def ranked(folder, *arguments):
    """Runs `rank`. Returns what it printed, its CSV's rows and its page."""
    outcome = invoke("rank", *arguments, "--out", folder / "rank.html", "--overwrite")
    assert outcome.exception is None
    return outcome.stdout, read_csv(folder / "rank.csv"), (folder / "rank.html").read_text("utf-8")


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))

"""`unmask run` and `unmask chat`, through pipes and in an emulated terminal."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyte
import pytest
import typer

from tests.support.servers import UNMASK, serving
from unmask.cli import app
from unmask.frontend.runtime import Options

ASK = ("--max-tokens", 40, "--seed", 3)
ESCAPES = "a\x1b[2Jb\x1b]0;title\x07c\x9b31md\re"


@pytest.fixture(scope="module")
def loading(model_folder, denoiser_folder):
    return ("--model", str(model_folder), "--denoiser", str(denoiser_folder), "--backend", "native")


@pytest.fixture(scope="module")
def server(loading):
    with serving(*UNMASK, *loading, "--api-key", "sesame") as server:
        server.client.headers["authorization"] = "Bearer sesame"
        yield server


@pytest.fixture(scope="module")
def remote(server):
    return ("--url", f"{server.client.base_url}/v1", "--api-key", "sesame")


def answer_to(server, prompt):
    messages = [{"role": "user", "content": prompt}]
    return server.post("/v1/chat/completions", messages=messages, max_tokens=40, seed=3, temperature=0.75).text


def piped(*arguments, stdin=b""):
    argv = [sys.executable, "-m", "unmask", *map(str, arguments)]
    return subprocess.run(argv, input=stdin, capture_output=True, timeout=120, env=os.environ | {"PYTHONUTF8": "1"})


def frame(first, *tokens):
    places = [{"text": text, "state": state, "confidence": None, "pass": None} for text, state in tokens]
    meta = {"diffusion_progress": 0, "pass": 1, "elapsed_ms": 1, "first": first, "tokens": places}
    return {"choices": [{"delta": {"content": ""}}], "diffusion_meta": meta}


END = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 4}}


@pytest.fixture
def scripted():
    """A server that sends each request the next list of chunks. At an Event in a list, it waits."""
    scripts, asked = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
            self.send_response(200)
            self.end_headers()
            for step in scripts.pop(0):
                time.sleep(0.05)  # longer than the view waits between drawings
                if isinstance(step, threading.Event):
                    step.wait(30)
                else:
                    self.wfile.write(f"data: {json.dumps(step)}\n\n".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", scripts, asked
        server.shutdown()


class Terminal:
    def __init__(self, process, master):
        self.process, self._master, self.raw = process, master, b""
        self.screen = pyte.Screen(80, 40)
        self.screen.write_process_input = self.type  # answers when asked where the cursor is
        self._stream = pyte.ByteStream(self.screen)

    @property
    def lines(self):
        return [line.rstrip() for line in self.screen.display]

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, holds):
        deadline = time.monotonic() + 60
        while not holds():
            assert time.monotonic() < deadline, "\n".join(self.lines)
            if select.select([self._master], [], [], 0.05)[0]:
                with contextlib.suppress(OSError):  # the program has left
                    self.raw += (data := os.read(self._master, 1 << 16))
                    self._stream.feed(data)

    def see(self, text, times=1):
        self.until(lambda: "\n".join(self.lines).count(text) >= times)

    def at_prompt(self, typed=""):
        self.until(lambda: self.lines[self.screen.cursor.y] == f"> {typed}".rstrip())

    def look_of(self, word):
        y = max(y for y, line in enumerate(self.lines) if word in line)
        char = self.screen.buffer[y][self.lines[y].index(word)]
        return char.fg, char.italics, char.underscore


@pytest.fixture
def terminal():
    termios = pytest.importorskip("termios")
    import fcntl

    def hear_ctrl_c():
        fcntl.ioctl(0, termios.TIOCSCTTY)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored

    with contextlib.ExitStack() as stack:

        def start(*arguments, **env):
            master, slave = os.openpty()
            termios.tcsetwinsize(slave, (40, 80))
            inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
            process = subprocess.Popen(
                [sys.executable, "-m", "unmask", *map(str, arguments)],
                **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
                env=inherited | {"TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": "80", "LINES": "40"} | env,
                start_new_session=True,
                preexec_fn=hear_ctrl_c,
            )
            os.close(slave)
            stack.callback(os.close, master)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return Terminal(process, master)

        yield start


def test_piped_it_prints_only_the_answer_whoever_writes_it(server, loading, remote):
    wanted = answer_to(server, "Shorten:\n\none\ntwo").encode() + b"\n"
    for source, stdin in ((loading, b"\xef\xbb\xbfone\r\ntwo\r\n"), (remote, "one\ntwo".encode("utf-16"))):
        done = piped("run", "Shorten:", *source, *ASK, stdin=stdin)
        assert done.stdout.replace(os.linesep.encode(), b"\n") == wanted
        assert b"40 tokens" in done.stderr


@pytest.mark.parametrize("name", ["run", "chat", "serve"])
def test_every_command_that_answers_takes_every_option_of_the_model(name):
    taken = {option.name for option in typer.main.get_command(app).get_command(None, name).params}
    assert set(Options.model_fields) - taken == (set() if name == "serve" else {"prefix_cache_mb"})


def test_faults_get_one_sentence(remote):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for arguments, stdin, word in (
            ((), b" \n", "no prompt"),
            ((), b"fine\n\xff\xff", "Line 2"),
            (("Hi", *remote[:3], "wrong"), b"", "401"),
            (("Hi", *remote, "--threads", 1), b"", "--threads"),
            (("Hi", "--url", f"127.0.0.1:{unused.getsockname()[1]}"), b"", "Cannot reach"),
        ):
            done = piped("run", *arguments, stdin=stdin)
            assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, b"", 1), done.stderr
            assert word in done.stderr.decode()


def test_the_live_view_leaves_exactly_the_answer(terminal, server, loading, remote):
    screens = []
    for source in (loading, remote):
        shell = terminal("run", "Hi", *source, *ASK)
        shell.see("40 tokens")
        screens.append("".join("".join(shell.lines).split()).partition("40tokens")[0])
    letters = [char for char in answer_to(server, "Hi") if char.isascii() and char.isalnum()]
    assert [char for char in screens[1] if char.isascii() and char.isalnum()] == letters
    assert screens[0].endswith(screens[1])


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}])
def test_states_look_different_and_escapes_stay_text(env, terminal, scripted):
    url, scripts, _ = scripted
    settled, go_on = [(f"{ESCAPES}\n", "settled"), ("kept ", "settled"), ("mended ", "corrected")], threading.Event()
    draft = frame(0, *settled, ("guess\n", "drafted"), ("░", "masked"))
    scripts.append([draft, go_on, frame(3, ("end", "settled")), END])
    shell = terminal("run", "Hi", "--url", url, **env)
    shell.see("kept mended guess↵░")
    looks = [shell.look_of(word) for word in ("kept", "mended", "guess")]
    assert len({look[1:] for look in looks}) == 3
    assert ({look[0] for look in looks} == {"default"}) == bool(env)
    go_on.set()
    shell.see("4 tokens")
    assert shell.lines[:2] == ["a␛[2Jb␛]0;title␇c\ufffd31mde", "kept mended end"]
    assert shell.screen.title == ""


def test_chat_stops_remembers_and_keeps_what_was_typed(terminal, scripted, tmp_path):
    url, scripts, asked = scripted
    stopped, whole = threading.Event(), [frame(0, ("Whole", "settled")), END]
    scripts += [[frame(0, ("Half", "settled"), (" guess", "drafted")), stopped], whole[:1], whole, whole]
    shell = terminal("chat", "--url", url, "--system", "Be brief.", UNMASK_HOME=str(tmp_path))
    shell.at_prompt()
    shell.type("irst\x01f\r")  # Ctrl-A goes to the start of the line
    shell.see("Half guess")
    shell.type("\x03")
    shell.see("Stopped.")
    stopped.set()
    assert "Half" in shell.lines

    shell.at_prompt()
    shell.type("second\r")
    shell.see("went away")
    shell.at_prompt("second")
    shell.type("\r")
    shell.see("4 tokens")
    assert [message["content"] for message in asked[-1]] == ["Be brief.", "first", "Half", "second"]
    shell.at_prompt()
    shell.type("/new\rthird\r")
    shell.see("4 tokens", times=2)
    assert [message["content"] for message in asked[-1]] == ["Be brief.", "third"]
    shell.at_prompt()
    shell.type("\x04")
    shell.until(lambda: shell.process.poll() == 0)

    shell = terminal("chat", "--url", url, UNMASK_HOME=str(tmp_path))
    shell.at_prompt()
    shell.type("\x1b[A")
    shell.at_prompt("third")

"""Runs model-written Python in a limited process. The limits stop accidents; they would not stop an attacker."""

import os
import random
import subprocess
import sys
import tempfile

LIMIT_S = 10

# Only reaching the program's end gives the agreed status, so an early exit(0) is no pass.
_RUNNER = """
import os, sys

def main(passed, seconds):
    program = sys.stdin.buffer.read()
    if sys.platform != "win32":
        import resource
        for name, most in {"CPU": seconds, "AS": 2 << 30, "FSIZE": 16 << 20, "CORE": 0}.items():
            try:
                resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
            except (ValueError, OSError):
                pass
    here = os.path.realpath(".") + os.sep
    barred = ("socket.", "subprocess.", "shutil.", "os.system", "os.exec", "os.fork", "os.spawn", "os.posix_spawn",
              "os.startfile", "os.kill", "os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod",
              "os.chown", "os.link", "os.symlink")

    def guard(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event.startswith(barred) or writes and not os.path.realpath(arguments[0]).startswith(here):
            raise PermissionError(event)

    sys.addaudithook(guard)
    exec(program, {"__name__": "solution"})
    os._exit(passed)

main(*map(int, sys.argv[1:]))
"""


def passes(program: str) -> bool:
    """True if it runs to its end: in an empty folder, without the environment, other programs or the network."""
    passed = random.SystemRandom().randrange(64, 126)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            ended = subprocess.run(
                [sys.executable, "-I", "-B", "-c", _RUNNER, str(passed), str(LIMIT_S)],
                input=program.encode(errors="replace"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={name: os.environ[name] for name in ("SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ},
                timeout=LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            return False
    return ended.returncode == passed

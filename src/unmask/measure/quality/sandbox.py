"""Runs model-written Python, confined by the operating system to an empty folder, or not at all."""

import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.measure import confinement

LIMIT_S = 10

# Only reaching the program's end gives the agreed status, so an early exit(0) is no pass.
# The hook bars what Landlock has no rule for. It stops accidents; it is the kernel that guards the files' contents.
_RUNNER = """
import os, resource, sys

def main(passed, seconds):
    program = sys.stdin.buffer.read()
    for name, limit in {"CPU": seconds, "AS": 2 << 30, "FSIZE": 16 << 20, "CORE": 0}.items():
        try:
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
        except (ValueError, OSError):
            pass
    barred = ("socket.", "subprocess.", "os.system", "os.exec", "os.fork", "os.spawn", "os.posix_spawn", "os.kill",
              "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr")

    def guard(event, arguments):
        if event.startswith(barred):
            raise PermissionError(event)

    sys.addaudithook(guard)
    exec(program, {"__name__": "solution"})
    os._exit(passed)

main(*map(int, sys.argv[1:]))
"""


def check() -> None:
    """Else a sandbox that does not start would look like a model that gets nothing right."""
    if obstacle := confinement.obstacle():
        raise UnmaskError(f"A model's code runs only where the operating system confines it, and {obstacle}.")
    if not passes("import collections, hashlib, math"):
        raise UnmaskError(f"A model's code runs only confined, and {sys.executable} does not start that way.")


def passes(program: str) -> bool:
    """True if it runs to its end: in an empty folder, without the environment, other files or the network."""
    passed = random.SystemRandom().randrange(64, 126)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        launcher = confinement.launcher(readable=_pythons_files(), writable=[folder])
        try:
            ended = subprocess.run(
                [*launcher, sys.executable, "-I", "-B", "-c", _RUNNER, str(passed), str(LIMIT_S)],
                input=program.encode(errors="replace"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                timeout=LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            return False
    return ended.returncode == passed


def _pythons_files() -> list[str]:
    """Not the whole of its prefix, which may be a user's project."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return [sys.executable, str(Path(sys.prefix, "pyvenv.cfg")), str(Path(sys.base_prefix, "lib")), *libraries]

"""Starts a program under Landlock. It can then read the system's software, and change nothing but its own folders.

This file is also the launcher, so it imports nothing of unmask: python confinement.py RULES PROGRAM ARGUMENT...
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_MIN_ABI = 3  # Linux 6.2; before it, any file could be truncated
_SOFTWARE = ["/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store"]
_SYSTEM_FILES = ["/etc/ld.so.cache", "/etc/localtime", "/dev/urandom"]


def obstacle() -> str | None:
    """Why no program can be confined here."""
    if sys.platform != "linux":
        return "that needs Linux"
    try:
        import py_landlock
    except ImportError:
        return "that needs py-landlock, from pip install '.[measure]' in unmask's folder"
    try:
        if py_landlock.get_abi_version() >= _MIN_ABI:
            return None
    except (py_landlock.LandlockError, OSError):
        pass
    return "that needs Linux 6.2 or later, with Landlock turned on"


def launcher(readable: Sequence[str], writable: Sequence[str]) -> list[str]:
    """The start of a command line, to be followed by a program and its arguments."""
    rules = {"readable": [*_SOFTWARE, *_SYSTEM_FILES, *readable], "writable": ["/dev/null", *writable]}
    return [sys.executable, "-P", "-B", __file__, json.dumps(rules)]


def _confine(readable: Sequence[str], writable: Sequence[str]) -> None:
    """Where the kernel can, this also bars TCP, and signals to other processes."""
    from py_landlock import AccessFs, Landlock

    reading = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
    changing = AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR | AccessFs.REFER
    making = AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.MAKE_SYM | AccessFs.MAKE_SOCK
    of_a_file = AccessFs.READ_FILE | AccessFs.EXECUTE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE
    rules = Landlock()
    for paths, access in ((readable, reading), (writable, reading | changing | making)):
        for path in map(Path, paths):
            if path.exists():
                rules.add_path_rule(path, access=access if path.is_dir() else access & of_a_file)
    rules.apply()


if __name__ == "__main__":
    _confine(**json.loads(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])

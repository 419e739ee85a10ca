"""An installed Chromium for Playwright, which then downloads no browser of its own."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from unmask.errors import UnmaskError
from unmask.measure import confinement

if TYPE_CHECKING:
    from playwright.async_api import Browser

QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_INSTALLED = [
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
]
_CHROMIUMS_FILES = ["/etc/chromium", "/etc/chromium.d", "/etc/fonts", "/usr/share", "/var/cache/fontconfig"]
_KERNELS_FILES = ["/proc", "/sys"]


def find_chromium() -> str:
    chosen = os.environ.get("UNMASK_CHROMIUM")
    if found := next(filter(None, map(shutil.which, [chosen] if chosen else _INSTALLED)), None):
        return found
    raise UnmaskError("Chromium was not found; install it or Chrome, or set UNMASK_CHROMIUM to its path.")


def check_confinement() -> None:
    if _is_root() and (obstacle := confinement.obstacle()):
        raise UnmaskError(f"A model's page runs only confined. As root, {obstacle}; or run this as another user.")


@contextlib.asynccontextmanager
async def confined_browser(chromium: str, flags: Sequence[str] = QUIET_FLAGS) -> AsyncIterator["Browser"]:
    """For a model's pages. Chromium's own sandbox does not start as root, so there Landlock takes its place."""
    from playwright.async_api import Error, async_playwright

    check_confinement()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        program = _under_landlock(chromium, folder) if _is_root() else chromium
        async with async_playwright() as driver:
            try:
                browser = await driver.chromium.launch(
                    executable_path=program, args=flags, chromium_sandbox=not _is_root()
                )
            except Error as error:
                reason = error.message.splitlines()[0]
                raise UnmaskError(f"{chromium} did not start ({reason}); set UNMASK_CHROMIUM to another.") from error
            async with browser:
                yield browser


def _is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def _under_landlock(chromium: str, folder: str) -> str:
    """Writes a script to stand in for Chromium, since Playwright takes a program but no command line."""
    installed = str(Path(chromium).resolve().parent)
    launcher = confinement.launcher(readable=[installed, *_CHROMIUMS_FILES, *_KERNELS_FILES], writable=[folder])
    command = shlex.join([*launcher, "/usr/bin/env", "-i", f"HOME={folder}", f"TMPDIR={folder}", chromium])
    script = Path(folder, "chromium")
    script.write_text(f'#!/bin/sh\nexec {command} "$@" --user-data-dir={shlex.quote(folder)}/profile\n')
    script.chmod(0o700)
    return str(script)

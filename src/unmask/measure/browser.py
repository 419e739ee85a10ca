"""Finds an installed Chromium for Playwright, which then downloads no browser of its own."""

import os
import shutil

from unmask.errors import UnmaskError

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


def find_chromium() -> str:
    chosen = os.environ.get("UNMASK_CHROMIUM")
    if found := next(filter(None, map(shutil.which, [chosen] if chosen else _INSTALLED)), None):
        return found
    raise UnmaskError("Chromium was not found; install it or Chrome, or set UNMASK_CHROMIUM to its path.")

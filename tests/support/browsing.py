"""A headless Chromium that talks to nothing but the page it is given."""

import contextlib
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

from unmask.measure.browser import QUIET_FLAGS, find_chromium


@contextlib.contextmanager
def browsing() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_FLAGS) as browser,
    ):
        yield browser

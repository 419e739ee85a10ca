"""Drives the playground in a real Chromium."""

import json

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

expect.set_options(timeout=20_000)


def amend(page, **fields):
    """Adds fields to the page's requests on their way to the real server. Returns the bodies as the page sent them."""
    sent = []

    def forward(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.unroute("**/completions")
    page.route("**/completions", forward)
    return sent


def dictate(page, answer):
    """The tiny model writes noise, unless a grammar leaves it no choice."""
    return amend(page, structured_outputs={"choice": [answer]})


def ask(page, prompt="Hi"):
    page.locator("#message").fill(prompt)
    page.locator("#message").press("Enter")
    expect(page.locator("#composer.running")).to_have_count(0)
    return page.locator(".answer").last


def assert_accessible(page):
    """In the light at desktop width, and in the dark on a phone."""
    for width, scheme in ((360, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        found = Axe().run(page, options={"iframes": False, "resultTypes": ["violations"]}).response["violations"]
        serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
        assert [(fault["id"], fault["nodes"][0]["html"]) for fault in serious] == []
        assert page.evaluate(
            "[...document.querySelectorAll('html, [role=tabpanel]')].every(e => e.scrollWidth <= innerWidth)"
        )

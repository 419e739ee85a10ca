"""Drives the playground in a real Chromium."""

import json

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

expect.set_options(timeout=20_000)

_TOO_WIDE = """[...document.querySelectorAll("html, [role=tabpanel], button, select")]
    .filter(e => Math.max(e.scrollWidth * !e.matches("button, select"), e.getBoundingClientRect().right) > innerWidth)
    .map(e => e.outerHTML.slice(0, 80))"""
_PUPPET = """() => {
    const real = fetch;
    window.puppets = [];
    window.fetch = async (url, init) => {
        if (!url.endsWith("chat/completions")) return real(url, init);
        const stream = new ReadableStream({start(controller) {
            puppets.push({body: JSON.parse(init.body), controller, signal: init.signal, places: 0});
            init.signal.onabort = () => controller.error(init.signal.reason);
        }});
        return new Response(stream.pipeThrough(new TextEncoderStream()));
    };
}"""
_SEND = """([index, chunk, text]) => {
    const puppet = puppets.at(index), pass = puppet.places;
    if (text) chunk.diffusion_meta = {pass, first: puppet.places++, tokens: [{text, state: "settled", pass}]};
    puppet.controller.enqueue(`data: ${JSON.stringify(chunk)}\\n\\n`);
    if (chunk.choices?.[0].finish_reason) puppet.controller.enqueue("data: [DONE]\\n\\n");
}"""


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


class Puppet:
    """Stands in for the chat route until the page is reloaded, so that a test decides when each chunk arrives."""

    def __init__(self, page):
        self._page = page
        page.evaluate(_PUPPET)

    @property
    def requests(self):
        return self._page.evaluate("puppets.map(puppet => puppet.body)")

    @property
    def hung_up(self):
        return self._page.evaluate("puppets.map(puppet => puppet.signal.aborted)")

    def send(self, chunk, text="", request=-1):
        self._page.evaluate(_SEND, [request, chunk, text])

    def say(self, text, request=-1):
        self.send({}, text, request)

    def finish(self, text="", reason="stop", request=-1):
        self.send({"choices": [{"finish_reason": reason}]}, text, request)

    def answer(self, prompt, text, reason="stop"):
        """A whole turn."""
        send(self._page, prompt)
        self.finish(text, reason)
        expect(self._page.locator("#composer.running")).to_have_count(0)
        return self._page.locator(".answer").last


def send(page, prompt):
    page.locator("#message").fill(prompt)
    page.locator("#message").press("Enter")


def ask(page, prompt="Hi"):
    send(page, prompt)
    expect(page.locator("#composer.running")).to_have_count(0)
    return page.locator(".answer").last


def editor_of(page):
    return page.get_by_role("textbox", name="Code")


def paste(page, text):
    """Over all that the Code tab's editor holds."""
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    editor_of(page).press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+v")


def code_in(page):
    """The whole file, of which the editor draws only what is on show."""
    editor_of(page).press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+c")
    return page.evaluate("navigator.clipboard.readText()")


def inside_preview(page):
    return page.frame_locator(".preview iframe").frame_locator("iframe")


def assert_accessible(page):
    """In the light at desktop width, and in the dark on a phone."""
    for width, scheme in ((320, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        found = Axe().run(page, options={"iframes": False, "resultTypes": ["violations"]}).response["violations"]
        serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
        assert [(fault["id"], fault["nodes"][0]["html"]) for fault in serious] == []
        assert page.evaluate(_TOO_WIDE) == []

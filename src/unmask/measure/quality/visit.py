"""Opens a model's page twice, on a stopped clock and with seeded dice: once left alone, and once with input.

The two visits can then differ only through the input, however much the page moves by itself.
"""

import asyncio
import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from playwright.async_api import Browser, Error, Page, Route

from unmask.measure.browser import QUIET_FLAGS, confined_browser

Gesture = Literal["keys", "icons", "pointer"]

FLAGS = [
    *QUIET_FLAGS,
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--js-flags=--max-old-space-size=512",
]
ADDRESS = "https://page.invalid/"  # answered by us; unlike a blank page, an origin has local storage
_POLICY = "default-src 'unsafe-inline' 'unsafe-eval' data: blob:"
_WIDTH, _HEIGHT = 900, 700
_STEP_MS = 1100
LIMIT_S = 60

_DICE = "{ let seed = 1; Math.random = () => (seed = (seed * 48271) % 2147483647) / 2147483647; }"
_ANIMATED = "document.getAnimations().some(animation => animation.playState === 'running')"
# Focus rings, selections and scrolling are the browser's answers to input, not the page's.
_TIDY = (
    "document.activeElement?.blur(); getSelection().removeAllRanges(); scrollTo({top: 0, left: 0, behavior: 'instant'})"
)
_NO_TEXT = "* { -webkit-text-fill-color: transparent !important; }"
_ICONS = """[...document.querySelectorAll('body *')]
  .filter(e => e.onclick || e.ondblclick || getComputedStyle(e).cursor === 'pointer'
    || e.matches('button, [class*=icon], [class*=dock] > *'))
  .map(e => e.getBoundingClientRect()).filter(box => box.width && box.height)
  .map(box => [box.x + box.width / 2, box.y + box.height / 2]).slice(0, 8)"""
_IS_BLANK = """async png => {
  const image = await createImageBitmap(new Blob([Uint8Array.from(atob(png), c => c.charCodeAt(0))]));
  const canvas = new OffscreenCanvas(image.width, image.height).getContext('2d');
  canvas.drawImage(image, 0, 0);
  const pixels = new Uint32Array(canvas.getImageData(0, 0, image.width, image.height).data.buffer);
  return pixels.every(pixel => pixel === pixels[0]);
}"""


@dataclass
class _Visit:
    errors: list[str] = field(default_factory=list)
    views: list[bytes] = field(default_factory=list)
    blank: bool = False  # but for text
    animated: bool = False


def inspect(chromium: str, pages: Sequence[str], gesture: Gesture) -> list[list[str]]:
    """Each page's faults."""
    return asyncio.run(_inspect_all(chromium, pages, gesture)) if pages else []


async def _inspect_all(chromium: str, pages: Sequence[str], gesture: Gesture) -> list[list[str]]:
    async with confined_browser(chromium, FLAGS) as browser:
        return [await _inspect(browser, page, gesture) for page in pages]


async def _inspect(browser: Browser, html: str, gesture: Gesture) -> list[str]:
    try:
        async with asyncio.timeout(LIMIT_S):
            alone = await _visit(browser, html, None)
            handled = await _visit(browser, html, gesture)
    except (TimeoutError, Error):
        return ["it hangs, crashes or leaves the page"]
    finally:
        for context in browser.contexts:
            await context.close()
    faults = {
        **{f"error: {error[:200]}": True for error in (alone.errors + handled.errors)[:1]},
        "it draws nothing": handled.blank,
        "it does not move": len(set(alone.views)) == 1 and not alone.animated,
        "it ignores input": alone.views == handled.views,
    }
    return [fault for fault, found in faults.items() if found]


async def confined_page(browser: Browser, html: str) -> Page:
    """A tab in which `html` is at ADDRESS, and nothing else loads."""

    async def answer(route: Route) -> None:
        if route.request.url == ADDRESS:
            headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": _POLICY}
            await route.fulfill(body=html, headers=headers)
        else:
            await route.abort()

    context = await browser.new_context(
        viewport={"width": _WIDTH, "height": _HEIGHT}, offline=True, accept_downloads=False, service_workers="block"
    )
    await context.route("**/*", answer)
    await context.add_init_script(_DICE)
    await context.clock.install(time=0)
    await context.clock.pause_at(3600)
    return await context.new_page()


async def is_blank(page: Page, picture: bytes) -> bool:
    """Whether a screenshot is of one colour. The tab leaves its page, whose names could shadow the browser's."""
    await page.goto("about:blank")
    return bool(await page.evaluate(_IS_BLANK, base64.b64encode(picture).decode()))


async def _visit(browser: Browser, html: str, gesture: Gesture | None) -> _Visit:
    async def look(after_ms: int) -> None:
        try:
            await page.clock.run_for(after_ms)
        except Error as error:  # thrown by one of the page's timers
            visit.errors.append(error.message.splitlines()[0].removeprefix("Clock.run_for: "))
        visit.animated |= await page.evaluate(_ANIMATED)
        await page.evaluate(_TIDY)
        visit.views.append(await page.screenshot(animations="disabled"))

    page = await confined_page(browser, html)
    visit = _Visit()
    page.on("pageerror", lambda error: visit.errors.append(error.message))
    await page.goto(ADDRESS)
    await look(100)
    for second_half in (False, True):  # two looks, since later input may undo the earlier
        if gesture:
            await _act(page, gesture, second_half)
        await look(_STEP_MS)
    if gesture:
        visit.blank = await is_blank(page, await page.screenshot(style=_NO_TEXT))
    await page.context.close()
    return visit


async def _act(page: Page, gesture: Gesture, second_half: bool) -> None:
    if gesture == "keys":
        for key in ["ArrowRight", "ArrowUp"] if second_half else ["ArrowLeft"]:
            await page.keyboard.down(key)  # held, for games that poll
    elif gesture == "pointer":
        await page.mouse.move(_WIDTH / 3, _HEIGHT / 3, steps=3)
        if second_half:
            await page.mouse.click(_WIDTH / 2, _HEIGHT / 2)
    else:
        for x, y in await page.evaluate(_ICONS):
            await page.mouse.click(x, y, click_count=1 + second_half)
        await page.mouse.move(-1, -1)  # hovering is no answer

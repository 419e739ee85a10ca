"""Uses a page in eval's confined browser, as a stranger would: fills its fields, presses its buttons, and waits."""

import asyncio
import contextlib
import re
from typing import Any

from playwright.async_api import Dialog, Error, Page, Request

from unmask.building.problems import BLANK, EMPTY_CANVAS, HANGS, IDLE_BUTTONS, RELOADS, Harm, Problem
from unmask.measure.browser import confined_browser
from unmask.measure.quality import visit

_MAX_PROBLEMS = 20
_MAX_CONTROLS = 12
_PAUSE_MS = 300  # of the page's clock, after each action
_KEYS = ["Space", "Enter", "ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"]
_LINE = re.compile(rf"{re.escape(visit.ADDRESS)}:(\d+):")

_FILL = """() => {
  const samples = {number: '2', email: 'a@example.com', url: 'https://example.com', date: '2030-01-02', time: '12:30'};
  for (const field of document.querySelectorAll('input, textarea')) {
    const sample = samples[field.type] ?? (/^(text|search|password|tel)/.test(field.type) ? '12' : '');
    if (!sample || field.value || field.readOnly || field.disabled) continue;
    field.value = sample;
    field.dispatchEvent(new Event('input', {bubbles: true}));
  }
}"""
_PRESS = """index => {
  const control = [...document.querySelectorAll('body *')].filter(e => e.checkVisibility() && !e.disabled
    && !e.closest('a[href]') && (e.onclick || e.matches('button, [type=button], [type=submit], [type=checkbox]')
      || getComputedStyle(e).cursor === 'pointer'))[index];
  control?.dispatchEvent(new MouseEvent('click', {bubbles: true, cancelable: true}));
  return Boolean(control);
}"""
_HAS_BUTTONS = """[...document.querySelectorAll('body *')].some(e => e.checkVisibility() && !e.disabled
  && !e.closest('a[href], label, summary') && (e.matches('button') || getComputedStyle(e).cursor === 'pointer'))"""
_STATE = """() => [
  document.documentElement.outerHTML,
  ...[...document.querySelectorAll('input, textarea, select')].filter(field => field.checkVisibility())
    .map(field => field.value + field.checked),
  ...[...document.querySelectorAll('canvas')].map(canvas => canvas.toDataURL()),
].join()"""
_CANVAS_IS_EMPTY = """() => {
  const canvases = [...document.querySelectorAll('canvas')].filter(c => c.width && c.height && c.checkVisibility());
  return canvases.length > 0 && canvases.every(canvas => {
    const image = canvas.getContext('2d')?.getImageData(0, 0, canvas.width, canvas.height);
    return image && new Uint32Array(image.data.buffer).every((pixel, _, pixels) => pixel === pixels[0]);
  });
}"""


def problems_of(chromium: str, html: str) -> list[Problem]:
    """Finding none does not prove that the page does what was asked."""
    return asyncio.run(_problems_of(chromium, html))


async def _problems_of(chromium: str, html: str) -> list[Problem]:
    async with confined_browser(chromium, visit.FLAGS) as browser:
        trial = _Trial(await visit.confined_page(browser, html))
        try:
            async with asyncio.timeout(visit.LIMIT_S):
                await trial.run()
        except (TimeoutError, Error):
            if RELOADS not in trial.problems:  # which also ends the trial
                return list(dict.fromkeys([HANGS, *trial.problems]))
        return list(trial.problems)


class _Trial:
    def __init__(self, page: Page) -> None:
        self._page = page
        self.problems: dict[Problem, None] = {}  # each once, in order
        self._has_drawn = False

    async def run(self) -> None:
        page = self._page
        session = await page.context.new_cdp_session(page)  # Playwright's own event has no line for a syntax error
        session.on("Runtime.exceptionThrown", self._thrown)
        await session.send("Runtime.enable")
        page.on("requestfailed", self._not_loaded)
        await page.goto(visit.ADDRESS)
        await self._wait(_PAUSE_MS)
        first_view = await page.screenshot()
        await self._press_keys_and_drag()
        buttons_are_idle = await page.evaluate(_HAS_BUTTONS)
        buttons_are_idle &= not await self._press_controls()
        await self._wait(4 * _PAUSE_MS)
        last_view = await page.screenshot()

        if await visit.is_blank(page, first_view) and await visit.is_blank(page, last_view):
            self._note(BLANK)
        elif not self.problems and not self._has_drawn:
            self._note(EMPTY_CANVAS)
        elif not self.problems and buttons_are_idle:
            self._note(IDLE_BUTTONS)

    async def _press_keys_and_drag(self) -> None:
        for key in _KEYS:
            await self._page.keyboard.down(key)
            await self._wait(_PAUSE_MS // 3)
            await self._page.keyboard.up(key)
        canvas = self._page.locator("canvas").first
        if await canvas.count() and (box := await canvas.bounding_box()):
            x = box["x"] + box["width"] / 2
            y = box["y"] + box["height"] / 2
            await self._page.mouse.move(x, y)
            await self._page.mouse.down()
            await self._page.mouse.move(x + 20, y + 20, steps=2)
            await self._page.mouse.up()
            await self._wait(_PAUSE_MS)

    async def _press_controls(self) -> bool:
        """Whether any had an effect. They are sought anew each time, since one may add others."""
        dialogs = []

        async def accept(dialog: Dialog) -> None:
            dialogs.append(dialog.type)
            with contextlib.suppress(Error):  # the page was given up on
                await dialog.accept("12")

        self._page.on("dialog", accept)
        has_changed = False
        for index in range(_MAX_CONTROLS):
            await self._page.evaluate(_FILL)
            before = await self._page.evaluate(_STATE)
            if not await self._page.evaluate(_PRESS, index):
                break
            await self._wait(_PAUSE_MS if has_changed else 4 * _PAUSE_MS)  # a stopwatch takes a second to answer
            has_changed |= await self._page.evaluate(_STATE) != before
        return has_changed or bool(dialogs)

    async def _wait(self, milliseconds: int) -> None:
        try:
            await self._page.clock.run_for(milliseconds)
        except Error as error:  # thrown by one of the page's timers
            text = error.message.partition("\n")[0].removeprefix("Clock.run_for: ")
            place = _LINE.search(error.message)
            self._note(Problem(text, line=int(place[1]) if place else None))
        self._has_drawn = self._has_drawn or not await self._page.evaluate(_CANVAS_IS_EMPTY)

    def _thrown(self, event: dict[str, Any]) -> None:
        details = event["exceptionDetails"]
        thrown = details.get("exception", {})
        text = str(thrown.get("description") or thrown.get("value") or details["text"]).partition("\n")[0]
        line = details["lineNumber"] + 1 if details.get("url") == visit.ADDRESS else None
        self._note(Problem(text, Harm.DEAD if text.startswith("SyntaxError") else Harm.FLAW, line))

    def _not_loaded(self, request: Request) -> None:
        name = request.url.removeprefix(visit.ADDRESS)
        if request.is_navigation_request() and request.frame == self._page.main_frame:
            self._note(RELOADS if name.startswith("?") else HANGS)
        else:
            self._note(Problem(f"{name} was not loaded: the page must be one file that needs no network."))

    def _note(self, problem: Problem) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems[problem] = None

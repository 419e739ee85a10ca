"""Records the README's animation: `python -m benchmarks animation docs/playground.gif`.

The default model answers for real, with nothing being photographed. The page then replays those frames, as it would
for anyone, on a clock that waits for each screenshot.
"""

import argparse
import io
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Page

from tests.support.browsing import browsing
from tests.support.servers import UNMASK, serving
from unmask.frontend.runtime import DEFAULT_MODEL

MAX_BYTES = 1_500_000
ANSWER_MS = 600_000  # a large model on two cores takes minutes over a race
STEP_MS = 80
SLOW_REPLAY_MS = 7000

Shot = tuple[Image.Image, int]  # and for how many milliseconds it shows


def shoot(page: Page, ms: int) -> Shot:
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB"), ms


def replay(page: Page, tab: str, most_ms: int) -> list[Shot]:
    page.locator(f"#{tab} .play").dispatch_event("click")
    shots: list[Shot] = []
    while page.locator(f"#{tab} .playing").count() and len(shots) * STEP_MS < most_ms:
        shots.append(shoot(page, STEP_MS))
        page.clock.run_for(STEP_MS)
    return shots


def film(page: Page) -> list[Shot]:
    page.get_by_label("Show drafts").check()
    page.locator("#open-settings").click()
    page.get_by_label("Thinking").select_option("instant")  # thinking is not replayed
    page.get_by_role("button", name="Done").click()
    page.locator("#chat .starters button").first.click()
    page.locator("#chat .player").wait_for()
    page.get_by_role("tab", name="Race").click()
    page.locator("#race .starters button").first.click()
    page.locator("#race .player").wait_for()
    print(page.locator("#verdict").inner_text())

    page.mouse.move(0, 0)
    page.clock.install(time=0)
    page.clock.pause_at(60)
    race = [*replay(page, "race", most_ms=60_000), shoot(page, 2000)]
    page.get_by_role("tab", name="Chat").dispatch_event("click")
    page.locator("#scroller").evaluate("scroller => scroller.scrollTo(0, 0)")
    return race + replay(page, "chat", SLOW_REPLAY_MS)


def save(shots: list[Shot], path: Path) -> None:
    """With one palette for all frames, each is stored as its difference from the last."""
    colours = Counter[Any]()
    for image, _ in shots:
        colours.update({colour: count for count, colour in image.getcolors(image.width * image.height) or []})
    # Pillow's own matching is rough enough to tint the white. So, again and again, add the worst-served colour.
    seen = np.array([colour for colour, _ in colours.most_common()])
    chosen, distance = [0], np.square(seen - seen[0]).sum(axis=1)
    nearest = np.zeros(len(seen), np.uint8)
    weight = np.sqrt([count for _, count in colours.most_common()])
    while len(chosen) < 255:
        chosen.append(int(np.argmax(distance * weight)))
        own = np.square(seen - seen[chosen[-1]]).sum(axis=1)
        nearest[own < distance] = len(chosen) - 1
        distance = np.minimum(distance, own)
    index_of = np.zeros((256, 256, 256), np.uint8)
    index_of[tuple(seen.T)] = nearest

    first, *rest = frames = [Image.fromarray(index_of[tuple(np.asarray(image).T)].T) for image, _ in shots]
    for frame in frames:
        frame.putpalette(seen[chosen].astype(np.uint8).tobytes())
    first.save(path, save_all=True, append_images=rest, duration=[ms for _, ms in shots], loop=0, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    path = arguments.path
    with serving(*UNMASK, "--model", arguments.model) as server, browsing() as browser:
        # Reduced motion keeps the race from replaying by itself.
        page = browser.new_page(viewport={"width": 960, "height": 740}, reduced_motion="reduce")
        page.goto(str(server.client.base_url))
        page.set_default_timeout(ANSWER_MS)
        shots = film(page)
    save(shots, path)
    print(f"{path}: {len(shots)} frames, {path.stat().st_size} bytes")
    if path.stat().st_size >= MAX_BYTES:
        sys.exit("That is too large for the README; raise STEP_MS.")


if __name__ == "__main__":
    main()

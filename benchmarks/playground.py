"""What the diffusion view costs, and how smooth a long answer is: `python -m benchmarks playground`.

Everything shares this machine's cores: the server, this client and a Chromium that draws in software.
"""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import Page

from tests.support.browsing import browsing
from tests.support.servers import UNMASK, Server, serving
from unmask.loading.download import SMALL_MODEL
from unmask.measure.sse import events

ROUTE = "/v1/chat/completions"
LONG_PROMPT = "Write a long guide to Python's standard library, with headings, lists and code examples."
# Adds fields to the page's next request, without putting a proxy in the stream's way.
AMEND = """fields => {
    const send = window.send ??= fetch;
    const amended = body => body && JSON.stringify({...JSON.parse(body), ...fields});
    window.fetch = (url, init) => send(url, {...init, body: amended(init.body)});
}"""
# Resolves inside the page, which so is not polled while it is timed.
FINISHED = """() => new Promise(resolve => {
    const form = document.querySelector("#composer");
    new MutationObserver(() => form.matches(".running") || resolve()).observe(form, {attributes: true});
    form.requestSubmit();
})"""
LAST_RECORDING = """async () => {
    const {answers, byCreation} = await import("./playground/lib/database.js");
    return answers.all().sort(byCreation).at(-1).recording;
}"""
WATCH = """() => {
    window.gaps = [];
    let last = performance.now();
    const tick = now => { gaps.push(now - last); last = now; requestAnimationFrame(tick); };
    requestAnimationFrame(tick);
}"""


def over_http(server: Server, prompt: str, fields: dict[str, Any], diffusing: bool) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "diffusing": diffusing, **fields}
    with server.client.stream("POST", ROUTE, json=body) as response:
        return list(events(response.raise_for_status().iter_bytes()))[-1]


def in_page(page: Page, prompt: str, fields: dict[str, Any]) -> dict[str, Any]:
    page.locator("#new-chat").click()
    page.locator("#message").fill(prompt)
    page.evaluate(AMEND, fields)
    page.wait_for_timeout(200)  # clearing the last answer away is no part of showing this one
    page.evaluate(FINISHED)
    recording = page.evaluate(LAST_RECORDING)
    page.locator("#message").blur()  # or its caret would blink through the other contenders' turns
    return recording


def cost(server: Server, page: Page, prompts: list[str], tokens: int) -> None:
    """The same answers three ways, taking turns. They are greedy, so the engine's times compare directly."""
    ways: dict[str, Callable[[str, dict[str, Any]], dict[str, Any]]] = {
        "an ordinary stream": functools.partial(over_http, server, diffusing=False),
        "frames": functools.partial(over_http, server, diffusing=True),
        "frames, drawn by the page": functools.partial(in_page, page),
    }
    names, fields = list(ways), {"temperature": 0, "cache_prompt": False, "max_tokens": tokens}
    spent: dict[str, list[float]] = {name: [] for name in names}
    for prompt, order in zip(prompts, itertools.cycle(itertools.permutations(names))):
        for name in order:
            timings = ways[name](prompt, fields)["timings"]
            spent[name].append(timings["prompt_ms"] + timings["decode_ms"])
            page.wait_for_timeout(200)
    for name in names[1:]:
        losses = [1 - base / own for base, own in zip(spent[names[0]], spent[name], strict=True)]
        loss = 1 - sum(spent[names[0]]) / sum(spent[name])
        error = statistics.stdev(losses) / len(losses) ** 0.5
        print(f"{name}: {loss:.1%} of the speed of {names[0]} is lost (standard error {error:.1%})")


def smoothness(page: Page, tokens: int) -> None:
    page.evaluate(WATCH)
    recording = in_page(page, LONG_PROMPT, {"temperature": 0.75, "seed": 0, "max_tokens": tokens, "ignore_eos": True})
    gaps = page.evaluate("gaps")[1:]
    middle, high = statistics.median(gaps), statistics.quantiles(gaps, n=100)[-1]
    print(
        f"{recording['usage']['completion_tokens']} tokens in {recording['ms'] / 1000:.1f} s; between the browser's "
        f"{len(gaps)} frames: median {middle:.0f} ms, 99th percentile {high:.0f} ms, longest {max(gaps):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=2, help="of each workload")
    parser.add_argument("--tokens", type=int, default=160, help="of each answer, for the cost")
    parser.add_argument("--long", type=int, default=2000, help="tokens of the long answer; 0 leaves it out")
    arguments = parser.parse_args()
    workloads = json.loads((Path(__file__).parent / "prompts.json").read_text())
    prompts = [prompt for workload in workloads.values() for prompt in workload[: arguments.prompts]]
    with serving(*UNMASK, "--model", arguments.model) as server, browsing() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(str(server.client.base_url))
        in_page(page, LONG_PROMPT, {"max_tokens": 64})  # warms up both sides
        if prompts:
            cost(server, page, prompts, arguments.tokens)
        if arguments.long:
            smoothness(page, arguments.long)


if __name__ == "__main__":
    main()

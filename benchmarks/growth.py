"""What ten times the prompt, the messages, the schema or the answer costs in processor time and memory."""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tests.support.servers import UNMASK, Server, serving
from unmask.loading.download import SMALL_MODEL


def _said(*texts: str) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def _schema(fields: int) -> dict[str, Any]:
    properties = {f"field_{index}": {"type": "string", "maxLength": 20 + index % 50} for index in range(fields)}
    return {"json": {"type": "object", "properties": properties, "additionalProperties": False}}


# A request of the usual size, or of a multiple of it.
SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "prompt": lambda times: {"messages": _said(" ".join(f"Shelf {n} holds jars." for n in range(30 * times)))},
    "messages": lambda times: {"messages": _said(*(f"Turn {n}." for n in range(20 * times + 1)))},
    "schema": lambda times: {"structured_outputs": _schema(20 * times)},
    "answer": lambda times: {"max_tokens": 100 * times, "ignore_eos": True, "decoding": "plain"},
}


def cost(server: Server, body: dict[str, Any]) -> dict[str, float]:
    def used() -> tuple[float, int]:
        return sum(server.process.cpu_times()[:2]), server.process.memory_info().rss

    began, before = used()
    with ThreadPoolExecutor(1) as thread:
        body = {"messages": _said("Describe a jar."), "max_tokens": 1} | body
        asking, peak = thread.submit(server.post, "/v1/chat/completions", **body), before
        while not asking.done():
            time.sleep(0.02)
            peak = max(peak, used()[1])
    tokens = asking.result().body["usage"]["total_tokens"]
    return {"tokens": tokens, "processor (s)": round(used()[0] - began, 2), "memory (MB)": round((peak - before) / 1e6)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    args = parser.parse_args()
    # One thread, which never spins, so that processor time is the work done. A fresh server, so that peaks show.
    for name, shape in SHAPES.items():
        with serving(*UNMASK, "--model", args.model, "--threads", "1", "--prefix-cache-mb", "0") as started:
            cost(started, {"structured_outputs": _schema(1), "max_tokens": 4})
            print(json.dumps({name: {f"{times}x": cost(started, shape(times)) for times in (1, 10)}}), flush=True)

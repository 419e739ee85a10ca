"""What a request of ten times the usual size costs in processor time and memory, under a cap on both."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.costly import CHAT, COSTLY, HI, Body, Costly
from tests.support.servers import UNMASK, Server, serving

_SPARE_BYTES = 1 << 30
_SPARE_SECONDS = 300


def _said(*texts: str) -> Body:
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": messages, "max_tokens": 1}


def _schema(fields: int) -> Body:
    properties = {f"field_{index}": {"type": "string", "maxLength": 20 + index % 50} for index in range(fields)}
    return _said("Describe a jar.") | {"structured_outputs": {"json": {"type": "object", "properties": properties}}}


SHAPES = COSTLY | {
    "prompt": Costly(CHAT, lambda times: _said(" ".join(f"Shelf {n} holds jars." for n in range(30 * times)))),
    "messages": Costly(CHAT, lambda times: _said(*(f"Turn {n}." for n in range(20 * times + 1)))),
    "schema": Costly(CHAT, lambda times: _schema(20 * times)),
}


def cap(process: psutil.Process) -> None:
    if sys.platform == "linux":
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + _SPARE_BYTES, -1))
        process.rlimit(psutil.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + _SPARE_SECONDS, -1))


def cost(server: Server, route: str, body: Body) -> dict[str, float]:
    def used() -> tuple[float, int]:
        return sum(server.process.cpu_times()[:2]), server.process.memory_info().rss

    began, before = used()
    peak = before
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(server.client.post, route, json={"temperature": 0} | body)
        while not asking.done():
            time.sleep(0.02)
            peak = max(peak, used()[1])
    return {
        "status": asking.result().status_code,
        "processor (s)": round(used()[0] - began, 2),
        "memory (MB)": round((peak - before) / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks growth", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES)
    for name in parser.parse_args().only:
        route, body, _, model = SHAPES[name]
        # One thread, which never spins, so that processor time is the work done. A fresh server, so that peaks show.
        with serving(*UNMASK, "--model", model, "--threads", "1", "--prefix-cache-mb", "0") as server:
            server.post(CHAT, **HI, structured_outputs={"json_object": True})
            cap(server.process)
            print(json.dumps({name: {f"{times}x": cost(server, route, body(times)) for times in (1, 10)}}), flush=True)


if __name__ == "__main__":
    main()

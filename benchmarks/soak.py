"""Mixed requests and hang-ups for a long time. Does the server's memory stay flat?"""

import argparse
import contextlib
import json
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from tests.support.servers import UNMASK, Server, serving
from unmask.loading.download import SMALL_MODEL

CLIENTS = 4
WARM_UP = 0.25  # of the run


def requests(draw: random.Random, prompts: Sequence[str]) -> dict[str, tuple[str, dict[str, Any]]]:
    """One of each kind. Texts, names and schemas never repeat, so that whatever caches them must let go."""
    name = f"field_{draw.getrandbits(32)}"
    text = f"{draw.getrandbits(32)}. {draw.choice(prompts)}"
    schema = {"type": "object", "properties": {name: {"enum": [text[:9], "no"]}}, "required": [name]}
    chats: dict[str, dict[str, Any]] = {
        "whole": {},
        "stream": {"stream": True},
        "plain": {"decoding": "plain", "stop": [name], "presence_penalty": 1},
        "frames": {"stream": True, "diffusing": True},
        "choices": {"n": 2, "logprobs": True, "top_logprobs": 5},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "regex": {"structured_outputs": {"regex": f"{name}: [0-9]{{3}}"}},
        "tool": {"tools": [{"function": {"name": name, "parameters": schema}}], "tool_choice": "required"},
        "long": {"messages": [{"role": "user", "content": "\n".join([text, *draw.sample(prompts, 12)])}]},
        "refused": {"temperature": 9},
        "hang-up": {"max_tokens": 4000, "ignore_eos": True},
        "hang-up in a stream": {"max_tokens": 4000, "ignore_eos": True, "stream": True},
    }
    usual = {"max_tokens": draw.randint(8, 64), "messages": [{"role": "user", "content": text}]}
    return {kind: ("/v1/chat/completions", usual | own) for kind, own in chats.items()} | {
        "completion": ("/v1/completions", {"prompt": text}),
        "gap": ("/v1/fim/completions", {"prompt": f"def {name}(x):\n    return ", "suffix": "\n", "max_tokens": 16}),
    }


def visit(server: Server, kind: str, route: str, body: dict[str, Any]) -> str:
    timeout = 0.5 if kind == "hang-up" else 600
    with (
        contextlib.suppress(httpx.ReadTimeout),
        server.client.stream("POST", route, json=body, timeout=timeout) as reply,
    ):
        for line in reply.iter_lines():
            if line.startswith('data: {"error"'):
                return "failed in the stream"
            if kind == "hang-up in a stream":
                return "hung up"
        return str(reply.status_code)
    return "hung up" if kind == "hang-up" else "timed out"


def soak(server: Server, prompts: Sequence[str], minutes: int, pause_s: float) -> dict[str, Any]:
    over = threading.Event()

    def client(seed: int) -> Counter[str]:
        draw, outcomes = random.Random(seed), Counter[str]()
        while not over.wait(draw.uniform(0, 2 * pause_s)):
            kind, request = draw.choice(list(requests(draw, prompts).items()))
            outcomes[f"{kind}: {visit(server, kind, *request)}"] += 1
        return outcomes

    def resident_mb() -> float:
        time.sleep(1)
        return server.process.memory_info().rss / 1e6

    with ThreadPoolExecutor(CLIENTS) as threads:
        outcomes = threads.map(client, range(CLIENTS))
        try:
            by_minute = [[resident_mb() for _ in range(60)] for _ in range(minutes)]
        finally:
            over.set()
    warm = [sample for minute in by_minute[round(WARM_UP * minutes) :] for sample in minute]
    return {
        "requests": dict(sorted(sum(outcomes, Counter[str]()).items())),
        "median resident memory in each minute (MB)": [round(statistics.median(minute)) for minute in by_minute],
        "once warm, the highest second over the lowest": max(warm) / min(warm),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks soak", description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--pause", type=float, default=2, help="a client's mean wait between requests, in seconds")
    args = parser.parse_args()
    texts = [prompt for own in json.loads(args.prompts.read_bytes()).values() for prompt in own]
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as started:
        print(json.dumps(soak(started, texts, args.minutes, args.pause), indent=2))

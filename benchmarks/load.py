"""Many clients at once. Contenders take turns in mirrored order, so that a drift of the machine hits them alike."""

import argparse
import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.servers import UNMASK, Contenders, Server, serving
from unmask.loading.download import SMALL_MODEL
from unmask.text.loops import loops

Figures = dict[str, Any]
UNAIDED = {"temperature": 0, "cache_prompt": False}
DECODINGS = ("plain", "verified")


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first_s: float  # until there was text that is not blank


def ask(server: Server, prompt: str, **fields: Any) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "stream_options": {"include_usage": True}, **fields}
    began, text, first_s = time.perf_counter(), "", math.inf
    with server.client.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                if text.strip():
                    first_s = min(first_s, time.perf_counter() - began)
    return Answer(text, chunk["usage"]["completion_tokens"], first_s)


def crowd(server: Server, clients: int, requests: Sequence[dict[str, Any]]) -> tuple[list[Answer], float]:
    """Each client takes the next request as soon as it is free. Returns the answers and the wall time."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(lambda request: ask(server, **request), requests))
    return answers, time.perf_counter() - began


class Load:
    def __init__(self, args: argparse.Namespace, ours: Server) -> None:
        self._args, self._ours = args, ours
        workloads = json.loads(args.prompts.read_bytes()).values()
        self._all_prompts: list[str] = [prompt for row in zip(*workloads, strict=False) for prompt in row]

    def equal(self) -> Figures:
        """64 clients with default settings, and then each alone."""
        prompts = itertools.cycle(self._all_prompts)
        requests = [{"prompt": next(prompts), "seed": seed, "max_tokens": 32} for seed in range(64)]
        together, alone = (crowd(self._ours, clients, requests)[0] for clients in (64, 1))
        return {"of 64, equal to the answer alone": sum(a.text == b.text for a, b in zip(together, alone, strict=True))}

    def decodings(self) -> Figures:
        contenders = {decoding: (self._ours, {"decoding": decoding}) for decoding in DECODINGS}
        return {f"{count} clients": self._race(contenders, count, max(count, 3)) for count in self._args.clients}

    def neighbour(self) -> Figures:
        """One client's speed beside one busy process, as a share of its speed without."""
        quiet = self._race({"quiet": (self._ours, {})}, clients=1, requests=3)["quiet"]
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = self._race({"beside": (self._ours, {})}, clients=1, requests=3)["beside"]
            finally:
                busy.kill()
        return {"quiet": quiet, "beside": beside, "share": beside["tokens/s"] / quiet["tokens/s"]}

    def idle(self) -> Figures:
        before = sum(self._ours.process.cpu_times()[:2])
        time.sleep(10)
        return {"CPU seconds in 10 s": sum(self._ours.process.cpu_times()[:2]) - before}

    @cached_property
    def _prompts(self) -> list[str]:
        """Those whose answers do not loop."""
        requests = [self._request(prompt) for prompt in self._all_prompts]
        answers, _ = crowd(self._ours, len(requests), requests)
        return [prompt for prompt, answer in zip(self._all_prompts, answers, strict=True) if not loops(answer.text)]

    def _request(self, prompt: str) -> dict[str, Any]:
        return {"prompt": prompt, "max_tokens": self._args.max_tokens, **UNAIDED}

    def _race(self, contenders: Contenders, clients: int, requests: int) -> Figures:
        prompts = list(itertools.islice(itertools.cycle(self._prompts), requests))
        answers: dict[str, list[Answer]] = {name: [] for name in contenders}
        seconds = dict.fromkeys(contenders, 0.0)
        for name in [*contenders, *reversed(list(contenders))]:
            server, fields = contenders[name]
            own, took = crowd(server, clients, [self._request(prompt) | fields for prompt in prompts])
            answers[name] += own
            seconds[name] += took
        return {
            name: {
                "tokens/s": sum(answer.tokens for answer in own) / seconds[name],
                "p95 first answer (s)": np.percentile([answer.first_s for answer in own], 95),
            }
            for name, own in answers.items()
        }


PARTS: dict[str, Callable[[Load], Figures]] = {
    part.__name__: part for part in (Load.equal, Load.decodings, Load.neighbour, Load.idle)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks load", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16, 64], help="for decodings")
    args = parser.parse_args()
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as started:
        load = Load(args, started)
        ask(started, "Warm up.", max_tokens=8)
        for name in args.parts:
            print(json.dumps({name: PARTS[name](load)}, indent=2), flush=True)

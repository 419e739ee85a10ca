"""Sends one long prompt over HTTP, watching the server's memory, and checks the answer against transformers."""

import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path

from tests.support import fidelity
from tests.support.servers import Server

ANSWER_TOKENS = 64


def fill(server: Server, folder: Path, prompt: Sequence[int]) -> dict[str, float]:
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    before = peak = server.process.memory_info().rss
    answer, heard = [], [time.perf_counter()]
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            heard.append(time.perf_counter())
            peak = max(peak, server.process.memory_info().rss)
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                answer += chunk["choices"][0]["token_ids"]
    return {
        "tokens in the context": len(prompt) + len(answer),
        "answer tokens that are float32's first choice": fidelity.agreement(folder, [(list(prompt), answer)])["same"],
        "reading (tokens/s)": 1000 * len(prompt) / chunk["timings"]["prompt_ms"],
        "longest silence (s)": max(after - since for since, after in itertools.pairwise(heard)),
        "memory taken (MB)": (peak - before) / 1e6,
    }

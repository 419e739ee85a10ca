"""Fills a model's whole context over HTTP, and checks the answer against float32 transformers."""

import argparse
import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import fidelity
from benchmarks.servers import UNMASK, Server, serving
from unmask.checkpoint import Checkpoint
from unmask.runtime import DEFAULT_MODEL
from unmask.text.tokenizer import Tokenizer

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="the prompt is their beginning")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    checkpoint = Checkpoint(args.model)
    length = checkpoint.architecture.context - ANSWER_TOKENS
    tokens = Tokenizer(checkpoint).encode("\n".join(path.read_text("utf-8") for path in args.texts))
    if len(tokens) < length:
        parser.error(f"the texts have {len(tokens)} tokens, and {length} are needed")
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as started:
        print(json.dumps(fill(started, checkpoint.folder, tokens[:length]), indent=2))

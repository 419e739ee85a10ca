"""A GGUF file's tokens against its original tokenizer's, and its first choices against llama.cpp's."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support.varied_text import varied_strings
from unmask.backends.interface import LogitsRequest, Segment, causal_rows, pages_for
from unmask.backends.native.backend import NativeBackend
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.download import SMALL_MODEL
from unmask.loading.tokenizer import Tokenizer


def greedy_answer(server: httpx.Client, prompt: list[int], max_tokens: int) -> list[int]:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    return server.post("/completion", json=body).raise_for_status().json()["tokens"]


def same_choices(backend: NativeBackend, prompt: list[int], answer: list[int]) -> int:
    """Given llama.cpp's text so far, how often our likeliest token is its next one."""
    text = prompt + answer[:-1]
    wanted = [LogitsRequest(row) for row in range(len(prompt) - 1, len(text))]
    [output] = backend.run([Segment(range(pages_for(len(text))), causal_rows(text, 0), wanted, top=1)])
    choices = [sample.top[0][0] for sample in output.samples if sample]
    return sum(ours == theirs for ours, theirs in zip(choices, answer, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks gguf_agreement", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--url", required=True, help="of a llama-server that serves the same file")
    parser.add_argument("--original", default=SMALL_MODEL)
    parser.add_argument("--weights", nargs="+", default=["int8", "int4"])
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    checkpoint = Checkpoint(args.file)
    tokenizer = Tokenizer(checkpoint)
    original = Tokenizer(Checkpoint(args.original))
    strings = varied_strings(1000, list(original.added))
    same = sum(tokenizer.encode(text) == original.encode(text) for text in strings)
    print(f"{checkpoint.quantisation}: the original's tokens on {same} of {len(strings)} strings", flush=True)

    questions = [question for own in json.loads(args.prompts.read_bytes()).values() for question in own]
    prompts = [tokenizer.encode_chat([{"role": "user", "content": question}]) for question in questions]
    with httpx.Client(base_url=args.url, timeout=None) as server, ThreadPoolExecutor(len(prompts)) as pool:
        answers = pool.map(lambda prompt: greedy_answer(server, prompt, args.max_tokens), prompts)
        exchanges = list(zip(prompts, answers, strict=True))
    total = sum(len(answer) for _, answer in exchanges)
    pages = pages_for(max(map(len, prompts)) + args.max_tokens)
    for weights in args.weights:
        backend = NativeBackend(checkpoint, weights, args.threads, pages)
        same = sum(same_choices(backend, *exchange) for exchange in exchanges)
        print(f"{weights}: llama.cpp's first choice on {same} of {total} tokens, {same / total:.1%}", flush=True)


if __name__ == "__main__":
    main()

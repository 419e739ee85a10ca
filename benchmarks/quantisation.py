"""How far each type of weights moves a model's predictions from float32's, beside llama.cpp's Q4_0."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, logging

from unmask.backends.interface import Segment, causal_rows, pages_for
from unmask.backends.native.backend import NativeBackend
from unmask.frontend.runtime import Options, Runtime
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.download import SMALL_MODEL
from unmask.model import Model

Exchange = tuple[list[int], int]  # a prompt with its answer, and how many of those tokens are the answer


def exchanges(model: str, prompts: Sequence[str], max_tokens: int, threads: int) -> list[Exchange]:
    """Sampled, so that they neither loop nor favour the weights that wrote them."""
    runtime = Runtime(model, Options(backend="native", threads=threads))
    encoded = [runtime.encode_chat([{"role": "user", "content": prompt}]) for prompt in prompts]
    with Model(runtime) as loaded:
        streams = [loaded.stream(prompt, max_tokens=max_tokens, temperature=0.7, seed=0) for prompt in encoded]
        answers = [stream.reply().token_ids for stream in streams]
    return [(prompt + answer, len(answer)) for prompt, answer in zip(encoded, answers, strict=True)]


def native_logits(checkpoint: Checkpoint, weights: str, texts: Sequence[Exchange], threads: int) -> torch.Tensor:
    pages, last = range(pages_for(max(len(text) for text, _ in texts))), checkpoint.architecture.layers - 1
    backend, logits = NativeBackend(checkpoint, weights, threads, len(pages)), []
    for text, answered in texts:
        states = backend.run([Segment(pages, causal_rows(text[:-1], 0), [], hidden_layers=(last,))])[0].states
        assert states is not None
        logits += [backend.logits(piece).copy() for piece in np.array_split(states[-answered:, 0], answered // 32 + 1)]
    return torch.from_numpy(np.concatenate(logits))


def reference_logits(model: torch.nn.Module, texts: Sequence[Exchange]) -> torch.Tensor:
    return torch.cat([model(torch.tensor([text[:-1]]), logits_to_keep=count).logits[0] for text, count in texts])


def round_to_q4_0(model: torch.nn.Module) -> None:
    """Only the layers' weights: the head, activations and cache stay in float32, which can but flatter Q4_0."""
    kind = gguf.GGMLQuantizationType.Q4_0
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and ".layers." in name:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(force=True), kind), kind)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks quantisation", description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    logging.disable_progress_bar()
    torch.set_num_threads(args.threads)

    prompts = [prompt for own in json.loads(args.prompts.read_bytes()).values() for prompt in own]
    texts, checkpoint = exchanges(args.model, prompts, args.max_tokens, args.threads), Checkpoint(args.model)
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    wanted = reference_logits(reference, texts).log_softmax(1)
    print(f"{len(wanted)} answer tokens of {len(texts)} prompts")

    def report(name: str, logits: torch.Tensor) -> None:
        divergence = (wanted.exp() * (wanted - logits.log_softmax(1))).sum(1).mean()
        same = (wanted.argmax(1) == logits.argmax(1)).float().mean()
        print(f"{name:5} KL divergence {divergence:.4f}, same first choice {same:.1%}", flush=True)

    for weights in ("int8", "int4"):
        report(weights, native_logits(checkpoint, weights, texts, args.threads))
    round_to_q4_0(reference)
    report("Q4_0", reference_logits(reference, texts))


if __name__ == "__main__":
    main()

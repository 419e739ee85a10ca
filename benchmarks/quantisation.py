"""How far each type of weights moves a model's predictions from float32's, beside the weights of GGUF files."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from unmask.backends.interface import Segment, causal_rows, pages_for
from unmask.backends.native.backend import NativeBackend
from unmask.backends.torch import layers
from unmask.frontend.runtime import DEFAULT_MODEL, Options, Runtime
from unmask.loading.checkpoint import Checkpoint
from unmask.model import Model
from unmask.training.attention import attend_causally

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


def float_logits(checkpoint: Checkpoint, texts: Sequence[Exchange]) -> torch.Tensor:
    """By the torch backend's layers in float32. Only one layer is in memory at a time."""
    shape = checkpoint.architecture
    tokens = [text[:-1] for text, _ in texts]
    lengths = [len(own) for own in tokens]
    x = torch.from_numpy(checkpoint.table("embed.weight")[[token for own in tokens for token in own]])
    turn = layers.turn_at(shape.rope, torch.cat([torch.arange(length) for length in lengths]))

    def read(*names: str) -> layers.Weights:
        return {name: torch.from_numpy(checkpoint.read(name)) for name in names}

    for layer in range(shape.layers):
        weights = read(*(f"layers.{layer}.{name}" for name in shape.layer_shapes(layer)))
        x = layers.run_layer(weights, layer, x, shape, turn, attend_causally(lengths))
    answers = [rows[-answered:] for rows, (_, answered) in zip(x.split(lengths), texts, strict=True)]
    return layers.logits(read("norm.weight", "head.weight"), torch.cat(answers), shape.eps)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks quantisation", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="rounded copies of the same model")
    parser.add_argument("--each", type=int, default=4, help="prompts of each kind")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    prompts = [prompt for own in json.loads(args.prompts.read_bytes()).values() for prompt in own[: args.each]]
    texts = exchanges(args.model, prompts, args.max_tokens, args.threads)
    checkpoint = Checkpoint(args.model)
    wanted = float_logits(checkpoint, texts).log_softmax(1)
    print(f"{len(wanted)} answer tokens of {len(texts)} prompts")

    def report(name: str, logits: torch.Tensor) -> None:
        divergence = (wanted.exp() * (wanted - logits.log_softmax(1))).sum(1).mean()
        same = (wanted.argmax(1) == logits.argmax(1)).float().mean()
        print(f"{name}: KL divergence {divergence:.4f}, same first choice {same:.1%}", flush=True)

    for weights in ("int8", "int4"):
        report(weights, native_logits(checkpoint, weights, texts, args.threads))
    for path in args.gguf:  # its activations and cache are not rounded, which can but flatter it
        report(path.name, float_logits(Checkpoint(path), texts))


if __name__ == "__main__":
    main()

"""The parts of the speed benchmark. Each starts what it needs and returns its own figures, so any can run alone."""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed import cycle, passes, strain, turns
from benchmarks.speed.field import Field
from tests.support import fidelity
from unmask.backends.interface import pages_for
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter
from unmask.frontend.runtime import Options, Runtime
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tokenizer import Tokenizer
from unmask.model import Model

Figures = dict[str, Any]

LONG_PROMPT = 1000
SAMPLED = {"temperature": 0.75, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # the filters are llama.cpp's defaults
_FILLER = sorted(Path(__file__).parents[2].glob("csrc/*.cpp"))  # any long text will do


class Bench:
    """What the parts share."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.model: str = args.model
        self.max_tokens: int = args.max_tokens
        self.contenders: list[str] = args.contenders
        self.workloads: dict[str, list[str]] = {
            kind: own[: args.each] for file in args.prompts for kind, own in json.loads(file.read_bytes()).items()
        }
        self.options = Options(
            backend="native",
            threads=args.threads,
            weights=args.weights,
            denoiser=args.denoiser,
            draft_model=args.draft_model,
        )
        self.field = Field(args.model, self.options, args.peer, args.gguf, dict(args.rival))
        self.tokenizer = Tokenizer(Checkpoint(args.model))
        self.filler = self.tokenizer.encode("\n".join(file.read_text("utf-8") for file in _FILLER))

    def mix(self, each: int) -> list[str]:
        return [prompt for own in self.workloads.values() for prompt in own[:each]]

    @contextlib.contextmanager
    def runtime(self) -> Iterator[Runtime]:
        with contextlib.closing(Runtime(self.model, self.options)) as runtime:
            yield runtime


def pass_costs(bench: Bench) -> Figures:
    with bench.runtime() as runtime:
        figures = passes.measure(runtime.backend, bench.filler, bench.options.threads)
        return figures | {"cycle_ms": cycle.profile(runtime, bench.mix(1), bench.max_tokens)}


def workloads(bench: Bench) -> Figures:
    with bench.field.started([*bench.field.rivals, *bench.contenders]) as contenders:
        return {
            kind: turns.summarise(turns.answer_all(contenders, prompts, max_tokens=bench.max_tokens))
            for kind, prompts in bench.workloads.items()
        }


def sampled(bench: Bench) -> Figures:
    with bench.field.started([*bench.field.rivals, "plain", "verified"]) as contenders:
        return turns.summarise(turns.answer_all(contenders, bench.mix(3), max_tokens=bench.max_tokens, **SAMPLED))


def first_token(bench: Bench) -> Figures:
    with bench.field.started([*bench.field.rivals, "verified"]) as contenders:
        return turns.first_answer_seconds(contenders, bench.filler[:LONG_PROMPT])


def strained(bench: Bench) -> Figures:
    with bench.field.started(["plain", "verified"]) as contenders:
        return {
            "in Chinese": strain.in_chinese(contenders),
            f"at temperature {strain.HOPELESS_TEMPERATURE}": strain.at_random(contenders, bench.mix(1)),
            f"at {strain.CONTEXT} tokens of context": strain.late(contenders, bench.tokenizer, bench.filler),
        }


def footprint(bench: Bench) -> Figures:
    """Of a server whose weights have been packed before, after one answer."""
    with bench.field.started(["verified"]) as contenders:
        [answers] = turns.answer_all(contenders, bench.mix(1)[:1], max_tokens=bench.max_tokens)
        server, _ = contenders["verified"]
        resident = server.process.memory_info().rss
    pages = pages_for(answers["verified"].body["usage"]["total_tokens"])
    with bench.runtime() as runtime:
        drafter = runtime.engine.drafter
        backends = [runtime.backend, *([drafter.model.backend] if isinstance(drafter, ModelDrafter) else [])]
        weights = sum(backend.weight_bytes for backend in backends)
        cache = pages * sum(backend.page_bytes for backend in backends)
    return {
        "second start to ready (s)": server.ready_s,
        "weights (MB)": weights / 1e6,
        "KV cache in use (MB)": cache / 1e6,
        "resident memory beyond those (MB)": (resident - weights - cache) / 1e6,
    }


def exactness(bench: Bench) -> Figures:
    with bench.runtime() as runtime:
        prompts = [runtime.encode_chat([{"role": "user", "content": prompt}]) for prompt in bench.mix(1)]
        return {
            "free text, in tokens and logit bits": fidelity.exactness(runtime, prompts, max_tokens=32),
            "with a schema, and thinking": fidelity.constrained(Model(runtime), bench.mix(1)[:2], max_tokens=48),
        }


def agreement(bench: Bench) -> Figures:
    with bench.runtime() as runtime:
        prompts = [runtime.encode_chat([{"role": "user", "content": prompt}]) for prompt in bench.mix(3)]
        streams = [Model(runtime).stream(prompt, temperature=0, max_tokens=bench.max_tokens) for prompt in prompts]
        exchanges = [(prompt, stream.reply().token_ids) for prompt, stream in zip(prompts, streams, strict=True)]
    return fidelity.agreement(runtime.checkpoint.folder, exchanges)


PARTS: dict[str, Callable[[Bench], Figures]] = {
    "passes": pass_costs,
    "workloads": workloads,
    "sampled": sampled,
    "first-token": first_token,
    "strain": strained,
    "footprint": footprint,
    "exactness": exactness,
    "agreement": agreement,
}

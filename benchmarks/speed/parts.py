"""The parts of the speed benchmark. Each starts what it needs and returns its own figures, so any can run alone."""

import argparse
import contextlib
import functools
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import cycle, passes, strain, turns
from benchmarks.speed.field import Field
from benchmarks.speed.peers import Command, Peer
from tests.support import fidelity
from unmask.backends.interface import pages_for
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter
from unmask.frontend.runtime import Options, Runtime
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tokenizer import Tokenizer
from unmask.model import Model

Figures = dict[str, Any]

LONG_PROMPT = 1000
CLIENTS = 8
SAMPLED = {"temperature": 0.6, "top_p": 0.95, "top_k": 0, "min_p": 0}  # the default model's own settings
_HEAT_SHARE = 3  # a heat's answers are so many times shorter
_FILLER = sorted(Path(__file__).parents[2].glob("csrc/*.cpp"))  # any long text will do


class Bench:
    """What the parts share."""

    def __init__(self, args: argparse.Namespace, weights: str, gguf: Path) -> None:
        """`gguf` is the peers' copy of the model, at about the width of `weights`."""
        self.model: str = args.model
        self.threads: int = args.threads
        self.max_tokens: int = args.max_tokens
        self.gguf = gguf
        self.workloads: dict[str, list[str]] = {
            kind: own[: args.each] for file in args.prompts for kind, own in json.loads(file.read_bytes()).items()
        }
        drafts = {"denoiser": args.denoiser, "draft_model": args.draft_model}
        self.options = Options.model_validate(
            {"backend": "native", "threads": self.threads, "weights": weights} | drafts
        )
        self.peers = [Peer.at(server) for server in args.peer]
        settings = (peer.settings(gguf, self.threads, args.draft_gguf) for peer in self.peers)
        rivals = {name: command for own in settings for name, command in own.items()}
        self.field = self.field_with(rivals | {name: tuple(shlex.split(command)) for name, command in args.rival})
        self.tokenizer = Tokenizer(Checkpoint(args.model))
        self.filler = self.tokenizer.encode("\n".join(file.read_text("utf-8") for file in _FILLER))
        self._contenders: list[str] = args.contenders
        self._finalists: int = args.finalists

    def field_with(self, rivals: Mapping[str, Command]) -> Field:
        return Field(self.model, self.options, rivals)

    def mix(self, each: int) -> list[str]:
        """The first prompt of every workload, then the second of each, and so on."""
        return [prompt for row in list(zip(*self.workloads.values(), strict=False))[:each] for prompt in row]

    @functools.cached_property
    def heats(self) -> dict[str, dict[str, float]]:
        """For each workload, every rival's tokens a second on the start of one answer. All would not fit in memory."""
        rates: dict[str, dict[str, float]] = {kind: {} for kind in self.workloads}
        for name in self.field.rivals:
            with self.field.started([name]) as alone:
                for kind, prompts in self.workloads.items():
                    [answers] = turns.answer_all(alone, prompts[-1:], max_tokens=self.max_tokens // _HEAT_SHARE)
                    rates[kind][name] = answers[name].tokens / answers[name].seconds
        return rates

    def race(self, kind: str, prompts: Sequence[str], **settings: Any) -> Figures:
        """Heats run one after another, and the machine drifts. So the best few rivals settle it by taking turns."""
        heat = self.heats[kind]
        finalists = sorted(heat, key=heat.__getitem__, reverse=True)[: self._finalists]
        with self.field.started([*finalists, *self._contenders]) as contenders:
            rounds = turns.answer_all(contenders, prompts, finalists, max_tokens=self.max_tokens, **settings)
        return turns.summarise(rounds) | {"heat": heat}

    @contextlib.contextmanager
    def runtime(self) -> Iterator[Runtime]:
        with contextlib.closing(Runtime(self.model, self.options)) as runtime:
            yield runtime


def pass_costs(bench: Bench) -> Figures:
    with bench.runtime() as runtime:
        figures = passes.measure(runtime.backend, bench.filler, bench.threads)
        return figures | {"cycle_ms": cycle.profile(runtime, bench.mix(1), bench.max_tokens)}


def workloads(bench: Bench) -> Figures:
    return {kind: bench.race(kind, prompts) for kind, prompts in bench.workloads.items()}


def sampled(bench: Bench) -> Figures:
    return bench.race(next(iter(bench.workloads)), bench.mix(1), **SAMPLED)


def thinking(bench: Bench) -> Figures:
    return bench.race(next(iter(bench.workloads)), bench.mix(1)[:3], thinking=True)


def first_token(bench: Bench) -> Figures:
    with bench.field.started([*(peer.name for peer in bench.peers), "verified"]) as contenders:
        return turns.first_answer_seconds(contenders, bench.filler[:LONG_PROMPT])


def clients(bench: Bench) -> Figures:
    """Tokens a second in all. The contenders go in mirrored order, so that a drift of the machine hits them alike."""
    field = bench.field_with({peer.name: peer.command(bench.gguf, bench.threads, CLIENTS) for peer in bench.peers})
    prompts = bench.mix(CLIENTS)[:CLIENTS]
    with field.started([*field.rivals, "verified"]) as contenders:
        rates = dict.fromkeys(contenders, 0.0)
        for name in [*contenders, *reversed(list(contenders))]:
            rates[name] += turns.together(contenders[name][0], prompts, max_tokens=bench.max_tokens // 2) / 2
    return rates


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
    "thinking": thinking,
    "first-token": first_token,
    "clients": clients,
    "strain": strained,
    "footprint": footprint,
    "exactness": exactness,
    "agreement": agreement,
}

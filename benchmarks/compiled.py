"""Shows on real weights that the compiled step writes the tokens of its eager twin and of the native core.

All three run in float32. It also counts graphs, and times the host's share of a step. No GPU is needed.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from torch._dynamo.utils import counters

from benchmarks.gpu.steps import timed
from unmask.backends.interface import LogitsRequest, Sampling, Segment, causal_rows, pages_for, tree_rows
from unmask.backends.torch.compiled.graphs import Graphs
from unmask.frontend.runtime import Options, Runtime
from unmask.model import Model

_SAMPLINGS: list[dict[str, Any]] = [{"temperature": 0}, {"temperature": 0.75, "top_p": 0.95, "seed": 1}]
_CONTEXT = 1000


def answers(runtime: Runtime, prompts: list[str], length: int, batched: bool) -> list[list[int]]:
    model = Model(runtime)
    streams = (
        model.stream_chat(prompt, max_tokens=length, cache_prompt=False, **sampling)
        for prompt in prompts
        for sampling in _SAMPLINGS
    )
    return [stream.reply().token_ids for stream in (list(streams) if batched else streams)]


def host_seconds(runtime: Runtime) -> tuple[float, float]:
    """Of a step that checks a tree of 16 rows: between its graphs, and with them left out.

    On a CPU the graphs sweep the weights through the host's own caches, which a GPU's would not.
    """
    pages = range(pages_for(_CONTEXT + 16))
    runtime.backend.run([Segment(pages, causal_rows(range(_CONTEXT), 0), [])])
    parents = [(node - 1) // 2 for node in range(16)]
    reads = [LogitsRequest(node, node, parent) for node, parent in enumerate(parents)]
    step = Segment(pages, tree_rows(range(16), parents, _CONTEXT), reads, Sampling(0.7))
    between = timed(runtime.backend, step).on_host
    with mock.patch.object(Graphs, "__call__", lambda graphs, *_: graphs.latest):
        return between, timed(runtime.backend, step).seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks compiled", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--length", type=int, default=24)
    args = parser.parse_args()
    kinds = json.loads(Path(__file__).with_name("prompts.json").read_text("utf-8"))
    prompts = [own[0] for own in kinds.values()]

    def opened(**options: Any) -> Runtime:
        return Runtime(args.model, Options(weights="float32", threads=args.threads, context=2048, **options))

    began = time.perf_counter()
    compiled = opened(device=args.device, compile=True)
    if not getattr(compiled.backend, "is_compiled", False):
        sys.exit(1)
    graphs = counters["stats"]["unique_graphs"]
    print(f"Loaded with {graphs} graphs in {time.perf_counter() - began:.0f} s")
    ours = [answer for batched in (False, True) for answer in answers(compiled, prompts, args.length, batched)]
    between, alone = host_seconds(compiled)
    print(f"Host time of a 16-row step: {1e3 * between:.2f} ms between its graphs, {1e3 * alone:.2f} ms without them")
    print(f"Graph breaks: {counters['graph_break'].total()}; new graphs: {counters['stats']['unique_graphs'] - graphs}")
    for name, options in {
        "eager": {"backend": "torch", "device": args.device},
        "native": {"backend": "native"},
    }.items():
        theirs = 2 * answers(opened(**options), prompts, args.length, batched=True)
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(f"Alone and batched, against {name}: {same} of {len(ours)} answers, {sum(map(len, ours))} tokens in all")

"""One user's speed, against other servers, the hardware and plain decoding; exactness, start-up and memory."""

import argparse
import datetime
import itertools
import json
import platform
from pathlib import Path

from benchmarks.speed import chart, report
from benchmarks.speed.field import OURS
from benchmarks.speed.parts import PARTS, Bench
from unmask.frontend.runtime import DEFAULT_MODEL
from unmask.progress import say

FORMAT_VERSION = 4
_QUICK_TOKENS = 128
_HERE = Path(__file__).parent
_PROMPTS = _HERE.parent / "prompts.json"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks speed", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--contenders", nargs="+", choices=OURS, default=["plain", "verified"], help="unmask's, in the workloads")
    add("--model", default=DEFAULT_MODEL)
    add("--weights", nargs="+", default=["int8"])
    add("--draft-model", help="the one that `serve` finds, if left out")
    add("--denoiser", help="likewise")
    add("--threads", type=int, default=2)
    add("--prompts", type=Path, nargs="+", default=[_PROMPTS, _HERE / "rewrites.json"])
    add("--each", type=int, help="take only so many prompts of each kind")
    add("--max-tokens", type=int, default=256)
    add("--peer", type=Path, nargs="+", default=[], help="llama.cpp's or ik_llama.cpp's server, built for this CPU")
    add("--gguf", type=Path, nargs="+", default=[], help="the same model for the peers, one for each of --weights")
    add("--draft-gguf", type=Path, help="a draft model for the peers")
    add("--rival", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help="any server with --port")
    add("--finalists", type=int, default=3, help="rivals that go on from the heats; all are in memory at once")
    add("--out", type=Path, default=Path("benchmark.json"), help="the chart goes beside it, as SVG")
    add("--quick", action="store_true", help="only chat, maths and code, on one short answer each")
    if parser.parse_args().quick:
        parser.set_defaults(parts=["workloads"], prompts=[_PROMPTS], each=1, finalists=1, max_tokens=_QUICK_TOKENS)
    args = parser.parse_args()
    if len(args.gguf) != len(args.weights) * bool(args.peer):
        parser.error("with --peer, give one --gguf for each of --weights")
    if "verified" not in args.contenders:
        parser.error("--contenders must hold verified")
    if args.finalists < 1:
        parser.error("--finalists must be at least 1")
    return args


def main() -> None:
    args = arguments()
    widths: dict[str, report.Results] = {}
    saved = {"version": FORMAT_VERSION, "date": datetime.date.today().isoformat(), "weights": widths}
    for weights, gguf in itertools.zip_longest(args.weights, args.gguf):
        bench = Bench(args, weights, gguf)
        with bench.runtime() as runtime:
            setup = [platform.platform(), *runtime.describe(), *bench.field.describe_rivals()]
        results = widths[weights] = report.Results(setup=setup)
        for name, measure in PARTS.items():
            if name in args.parts:
                say(f"Measuring {name} in {weights}")
                results[name] = measure(bench)
                args.out.write_text(json.dumps(saved, indent=2) + "\n")  # a run is long, so a failure keeps the rest
        report.print_tables(results)
    if "workloads" in args.parts:
        args.out.with_suffix(".svg").write_text(chart.draw(widths), "utf-8")
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()

"""One user's speed, against other servers, the hardware and plain decoding; exactness, start-up and memory."""

import argparse
import datetime
import json
import platform
from pathlib import Path

from benchmarks.speed import chart, report
from benchmarks.speed.field import OURS
from benchmarks.speed.parts import PARTS, Bench
from unmask.frontend.runtime import DEFAULT_MODEL
from unmask.progress import say

FORMAT_VERSION = 3
_HERE = Path(__file__).parent


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks speed", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--contenders", nargs="+", choices=OURS, default=["plain", "verified"], help="unmask's, in the workloads")
    add("--model", default=DEFAULT_MODEL)
    add("--weights")
    add("--draft-model", help="the one that `serve` finds, if left out")
    add("--denoiser", help="likewise")
    add("--threads", type=int, default=2)
    add("--prompts", type=Path, nargs="+", default=[_HERE.parent / "prompts.json", _HERE / "rewrites.json"])
    add("--each", type=int, help="take only so many prompts of each kind")
    add("--max-tokens", type=int, default=256)
    add("--peer", type=Path, help="llama-server, built for this CPU; it runs with and without its n-gram drafts")
    add("--gguf", type=Path, help="the same model, for the peer")
    add("--rival", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help="any server with --port")
    add("--out", type=Path, default=Path("benchmark.json"), help="the chart goes beside it, as SVG")
    args = parser.parse_args()
    if bool(args.peer) != bool(args.gguf):
        parser.error("--peer and --gguf go together")
    if not {"plain", "verified"} <= set(args.contenders):
        parser.error("--contenders must hold plain and verified")
    return args


def main() -> None:
    args = arguments()
    bench = Bench(args)
    results: report.Results = {"version": FORMAT_VERSION, "date": datetime.date.today().isoformat()}
    with bench.runtime() as runtime:
        results["setup"] = [platform.platform(), *runtime.describe(), *bench.field.describe_rivals()]
    for name, measure in PARTS.items():
        if name in args.parts:
            say(f"Measuring {name}")
            results[name] = measure(bench)
            args.out.write_text(json.dumps(results, indent=2) + "\n")  # a run is long, so a failure keeps the rest
    if "workloads" in results:
        args.out.with_suffix(".svg").write_text(chart.draw(results), "utf-8")
    report.print_tables(results)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()

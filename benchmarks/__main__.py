import argparse
import datetime
import json
import platform
from pathlib import Path

from benchmarks.speed import chart, cycle, passes, report, strain, turns
from benchmarks.speed.field import PARTS, PEER, PEERS, Field
from tests.support import fidelity
from unmask.frontend.runtime import DEFAULT_MODEL, Options, Runtime
from unmask.progress import say

FORMAT_VERSION = 2
FIRST_ANSWER_PROMPT = 1000
SAMPLED = {"temperature": 0.75, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # the filters are the peer's defaults
HERE = Path(__file__).parent


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures speed, exactness, start and memory.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--denoiser", help="the one that `serve` finds, if left out")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--prompts", type=Path, nargs="+", default=[HERE / "prompts.json", HERE / "speed/rewrites.json"]
    )
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--peer", type=Path, help="llama-server, built for this CPU")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0, for the peer")
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"), help="the chart goes beside it, as SVG")
    args = parser.parse_args()
    if bool(args.peer) != bool(args.gguf):
        parser.error("--peer and --gguf go together")
    return args


def measure(args: argparse.Namespace, results: report.Results) -> None:
    workloads = {kind: own for file in args.prompts for kind, own in json.loads(file.read_bytes()).items()}
    field = Field(args.model, args.denoiser, args.threads, args.peer, args.gguf)
    runtime = Runtime(args.model, Options(backend="native", threads=args.threads, denoiser=args.denoiser))
    encoded = {p: runtime.encode_chat([{"role": "user", "content": p}]) for own in workloads.values() for p in own}
    firsts = [own[0] for own in workloads.values()]
    text = runtime.tokenizer.encode(
        "\n".join(file.read_text("utf-8") for file in sorted((HERE.parent / "tests/support/merges").iterdir()))
    )
    results["setup"] = [platform.platform(), *runtime.describe(), *field.describe_peer()]
    results["weights_mb"] = runtime.backend.weight_bytes / 1e6

    say("Timing passes and cycles")
    results["passes"] = passes.measure(runtime.backend, text, args.threads)
    results["cycle_ms"] = cycle.profile(runtime, [encoded[prompt] for prompt in firsts], args.max_tokens)

    exchanges, results["workloads"] = list[tuple[list[int], list[int]]](), {}
    with field.started([*PEERS, *PARTS]) as contenders:
        for kind, prompts in workloads.items():
            say(f"Timing {kind}")
            rounds = turns.answer_all(contenders, prompts, max_tokens=args.max_tokens)
            results["workloads"][kind] = turns.summarise(rounds)
            answers = (own["plain"].body["choices"][0]["token_ids"] for own in rounds)
            exchanges += zip((encoded[prompt] for prompt in prompts), answers, strict=True)
        readers = {name: contender for name, contender in contenders.items() if name in (PEER, "verified")}
        results["first_answer_s"] = turns.first_answer_seconds(readers, text[:FIRST_ANSWER_PROMPT])
        server, _ = contenders["verified"]
        results["second_start_s"], results["resident_mb"] = server.ready_s, server.process.memory_info().rss / 1e6

    say("Timing sampled answers")
    with field.started([*PEERS, "plain", "verified"]) as contenders:
        mix = [prompt for own in workloads.values() for prompt in own[:3]]
        rounds = turns.answer_all(contenders, mix, max_tokens=args.max_tokens, **SAMPLED)
        results["workloads"][f"mix at {SAMPLED['temperature']}"] = turns.summarise(rounds)

    say("Timing failing drafts and a long context")
    with field.started(["plain", "verified"], "--prefix-cache-mb", "1024") as contenders:
        results["failing_drafts"] = strain.failing_drafts(contenders, firsts)
        results["by_context"] = strain.by_context(contenders, runtime.tokenizer, text)

    say("Checking the answers")
    results["exactness"] = fidelity.exactness(runtime, [encoded[prompt] for prompt in firsts], max_tokens=48)
    results["agreement"] = fidelity.agreement(runtime.checkpoint.folder, exchanges)
    results["figures"] = report.ratios(results)


if __name__ == "__main__":
    args = arguments()
    results: report.Results = {"version": FORMAT_VERSION, "date": datetime.date.today().isoformat()}
    try:
        measure(args, results)
    finally:  # a run is long, so one that fails keeps what it has
        args.out.write_text(json.dumps(results, indent=2) + "\n")
    args.out.with_suffix(".svg").write_text(chart.draw(results), "utf-8")
    report.print_tables(results)
    print(f"Saved {args.out} and {args.out.with_suffix('.svg')}")

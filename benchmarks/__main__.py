import argparse
import contextlib
import datetime
import json
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks import fidelity, over_http, passes, report
from benchmarks.servers import UNMASK, serving
from unmask.runtime import DEFAULT_MODEL, Options, Runtime

FORMAT_VERSION = 1


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures speed, exactness, start and memory.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--denoiser", help="the one that `serve` finds, if left out")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.json"))
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--peer", type=Path, help="llama-server, built for this CPU")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0, for the peer")
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"))
    args = parser.parse_args()
    if bool(args.peer) != bool(args.gguf):
        parser.error("--peer and --gguf go together")
    return args


def measure(args: argparse.Namespace) -> report.Results:
    workloads: dict[str, list[str]] = json.loads(args.prompts.read_bytes())
    runtime = Runtime(args.model, Options(backend="native", threads=args.threads, denoiser=args.denoiser))
    encoded = {p: runtime.encode_chat([{"role": "user", "content": p}]) for own in workloads.values() for p in own}
    text = ([token for tokens in encoded.values() for token in tokens] * 512)[:512]
    results: report.Results = {
        "version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "setup": [platform.platform(), *runtime.describe()],
        "weights_mb": runtime.backend.weight_bytes / 1e6,
        "pass_ms": passes.pass_milliseconds(runtime.backend, text),
    }

    ours = (*UNMASK, "--model", args.model, "--backend", "native", "--threads", str(args.threads))
    with contextlib.ExitStack() as stack:
        full = stack.enter_context(serving(*ours, *(["--denoiser", args.denoiser] if args.denoiser else [])))
        contenders: over_http.Contenders = {
            "plain": (full, {"decoding": "plain", "return_token_ids": True}),
            "context alone": (stack.enter_context(serving(*ours, "--denoiser", "none")), {}),
            "verified": (full, {}),
        }
        if args.peer:
            flags = ["--threads", str(args.threads), "--ctx-size", "2048", "--parallel", "1", "--cache-ram", "0"]
            version = subprocess.run([args.peer, "--version"], capture_output=True, text=True, check=True)
            results["setup"].append(" ".join(["llama-server", *flags, *(version.stdout + version.stderr).split()]))
            peer = stack.enter_context(serving(str(args.peer), "--model", str(args.gguf), *flags))
            contenders = {**contenders, "llama.cpp": (peer, {})}

        over_http.answer_all(contenders, ["Warm up."], max_tokens=16)
        rounds = {}
        for kind, prompts in workloads.items():
            print(f"Timing {kind}", file=sys.stderr)
            rounds[kind] = over_http.answer_all(contenders, prompts, args.max_tokens)
        results["workloads"] = {kind: over_http.summarise(own) for kind, own in rounds.items()}
        readers = {name: contender for name, contender in contenders.items() if name in ("plain", "llama.cpp")}
        results["reading_tokens_per_s"] = over_http.reading_rates(readers, text)
        results["second_start_s"] = full.ready_s
        results["resident_mb"] = full.process.memory_info().rss / 1e6

    print("Checking the answers", file=sys.stderr)
    exchanges = [
        (encoded[prompt], answers["plain"].body["choices"][0]["token_ids"])
        for kind, prompts in workloads.items()
        for prompt, answers in zip(prompts, rounds[kind], strict=True)
    ]
    results["exactness"] = fidelity.exactness(runtime, [encoded[own[0]] for own in workloads.values()], max_tokens=48)
    results["agreement"] = fidelity.agreement(runtime.checkpoint.folder, exchanges)
    return results | {"figures": report.ratios(results)}


if __name__ == "__main__":
    args = arguments()
    results = measure(args)
    args.out.write_text(json.dumps(results, indent=2) + "\n")
    report.print_tables(results)
    print(f"Saved {args.out}")

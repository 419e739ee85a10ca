"""Turns measurements into the ratios that are published, and prints them."""

import statistics
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.speed.field import PEER, PEERS
from benchmarks.speed.strain import CONTEXTS

Results = dict[str, Any]


def best_peer(rates: Mapping[str, float]) -> float | None:
    return max((rate for name, rate in rates.items() if name in PEERS), default=None)


def ratios(results: Results) -> dict[str, float]:
    rates = {kind: workload["tokens_per_s"] for kind, workload in results["workloads"].items()}
    greedy = [own for own in rates.values() if "chain" in own]

    def gain(fast: str, slow: str) -> float:
        return statistics.geometric_mean(own[fast] / own[slow] for own in greedy)

    figures = {}
    if PEER in (first := results["first_answer_s"]):
        for kind, own in rates.items():
            if best := best_peer(own):
                figures[f"verified / the peer's best: {kind}"] = own["verified"] / best
        figures["first answer, times sooner than the peer's"] = first[PEER] / first["verified"]
        figures["the kernels: plain / the peer's plain"] = gain("plain", PEER)

    passes, exact, agreed = results["passes"], results["exactness"], results["agreement"]
    short, long = (results["by_context"][context]["tokens_per_s"] for context in CONTEXTS)
    failing = results["failing_drafts"]
    return figures | {
        "context drafts: context / plain": gain("context", "plain"),
        "the denoiser: chain / context": gain("chain", "context"),
        "the tree: verified / chain": gain("verified", "chain"),
        "all drafting: verified / plain": gain("verified", "plain"),
        "16-row pass / 1-row pass, time": passes["ms"][16] / passes["ms"][1],
        "weights read in a 1-row pass / bandwidth (%)": 100 * passes["weights_gb_per_s"] / passes["read_gb_per_s"],
        f"plain at {CONTEXTS[1]} tokens / at {CONTEXTS[0]} (%)": 100 * long["plain"] / short["plain"],
        f"verified / plain at {CONTEXTS[1]} tokens": long["verified"] / long["plain"],
        "verified / plain where drafts fail": failing["tokens_per_s"]["verified"] / failing["tokens_per_s"]["plain"],
        "tokens a pass where drafts fail": failing["tokens_per_pass"]["verified"],
        "answers identical to plain, in tokens and logit bits (%)": 100 * exact["identical"] / exact["answers"],
        "tokens that are float32 transformers' first choice (%)": 100 * agreed["same"] / agreed["tokens"],
        "second start to ready (s)": results["second_start_s"],
        "resident memory beyond the weights, KV cache included (MB)": results["resident_mb"] - results["weights_mb"],
    }


def print_tables(results: Results) -> None:
    workloads = results["workloads"]
    speeds = Table("Tokens a second (a pass)", *workloads)
    for name in next(iter(workloads.values()))["tokens_per_s"]:
        speeds.add_row(name, *(_cell(workload, name) for workload in workloads.values()))
    speeds.add_row("prompts (dropped)", *(f"{own['prompts']} ({own['dropped']})" for own in workloads.values()))
    lists = {"Rows": results["passes"]["ms"], "Part of a cycle": results["cycle_ms"]}
    tables = [_listing(name, "Milliseconds", own) for name, own in lists.items()]
    console = Console(markup=False)
    console.print(*results["setup"], speeds, *tables, _listing("Figure", "Measured", results["figures"]), sep="\n")


def _cell(workload: Results, name: str) -> str:
    if name not in workload["tokens_per_s"]:
        return ""
    per_pass = workload["tokens_per_pass"].get(name)
    return f"{workload['tokens_per_s'][name]:.1f}" + (f" ({per_pass:.2f})" if per_pass else "")


def _listing(key: str, value: str, figures: Mapping[Any, float]) -> Table:
    table = Table(key, value)
    for name, figure in figures.items():
        table.add_row(str(name), f"{figure:.2f}")
    return table

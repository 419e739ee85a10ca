"""Turns measurements into the ratios that are published, and prints them."""

import statistics
from typing import Any

from rich.console import Console
from rich.table import Table

Results = dict[str, Any]


def ratios(results: Results) -> dict[str, float]:
    def speed_up(fast: str, slow: str) -> float:
        rates = [workload["tokens_per_s"] for workload in results["workloads"].values()]
        return statistics.geometric_mean(rate[fast] / rate[slow] for rate in rates)

    exact, agreed, reading = results["exactness"], results["agreement"], results["reading_tokens_per_s"]
    figures = {
        "verified answers identical to plain, in tokens and logit bits (%)": 100
        * exact["identical"]
        / exact["answers"],
        "tokens that are float32 transformers' first choice (%)": 100 * agreed["same"] / agreed["tokens"],
        "16-row pass / 1-row pass, time": results["pass_ms"][16] / results["pass_ms"][1],
        "verified / plain": speed_up("verified", "plain"),
        "verified / verified from the context alone": speed_up("verified", "context alone"),
        "second start to ready (s)": results["second_start_s"],
        "resident memory beyond the weights, KV cache included (MB)": results["resident_mb"] - results["weights_mb"],
    }
    if "llama.cpp" in reading:
        figures |= {
            "plain / llama.cpp, writing": speed_up("plain", "llama.cpp"),
            "plain / llama.cpp, reading 512 tokens": reading["plain"] / reading["llama.cpp"],
            "verified / llama.cpp, writing": speed_up("verified", "llama.cpp"),
        }
    return figures


def print_tables(results: Results) -> None:
    names = sorted(next(iter(results["workloads"].values()))["tokens_per_s"])
    speeds = Table("Tokens a second (a pass)", *names, "Prompts (looped)")
    for kind, workload in results["workloads"].items():
        rates, per_pass = workload["tokens_per_s"], workload["tokens_per_pass"]
        cells = [f"{rates[name]:.1f} ({per_pass.get(name, 1):.2f})" for name in names]
        speeds.add_row(kind, *cells, f"{workload['prompts']} ({workload['dropped']})")
    figures = Table("Figure", "Measured")
    for name, value in results["figures"].items():
        figures.add_row(name, f"{value:.2f}")
    console = Console(markup=False)
    console.print(*results["setup"], speeds, figures, sep="\n")

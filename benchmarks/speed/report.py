"""Turns measurements into the ratios that are published, and prints them."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.speed.field import OURS

Results = dict[str, Any]  # by part


def best_rival(rates: Mapping[str, float]) -> float | None:
    return max((rate for name, rate in rates.items() if name not in OURS), default=None)


def print_tables(results: Results) -> None:
    Console(markup=False).print(*results["setup"], *_tables(results), sep="\n")


def _tables(results: Results) -> Iterator[Table]:
    workloads = results.get("workloads", {}) | {own: results[own] for own in ("sampled", "thinking") if own in results}
    for columns in (workloads, results.get("strain")):
        if columns:
            yield _speeds(columns)
    if passes := results.get("passes"):
        yield _listing("Rows", "Milliseconds", passes["ms"])
        yield _listing("Part of a cycle", "Milliseconds", passes["cycle_ms"])
        yield _listing("Rows", "Over the least time by bare loops", passes["over_least"])
        yield _listing("Bare loops", "", passes["bare"])
    if "first-token" in results:
        yield _listing("First token after a long prompt", "Seconds", results["first-token"])
    if "clients" in results:
        yield _listing("Eight clients", "Tokens a second", results["clients"])
    if "footprint" in results:
        yield _listing("Footprint", "", results["footprint"])
    if "exactness" in results:
        counts = {name: f"{own['identical']} of {own['answers']}" for name, own in results["exactness"].items()}
        yield _listing("verified equals plain", "Answers", counts)
    if agreed := results.get("agreement"):
        share = f"{agreed['same'] / agreed['tokens']:.1%} of {agreed['tokens']}"
        yield _listing("Agreement", "Tokens", {"also float32 transformers' first choice": share})


def _speeds(columns: Mapping[str, Results]) -> Table:
    table = Table("Tokens a second (a pass)", *columns)
    rates = [column["tokens_per_s"] for column in columns.values()]
    for name in dict.fromkeys(name for own in rates for name in own):
        table.add_row(name, *(_cell(column, name) for column in columns.values()))
    if "plain" in rates[0]:
        table.add_row("verified / plain", *(f"{own['verified'] / own['plain']:.2f}x" for own in rates))
    if rivalled := [own["verified"] / best for own in rates if (best := best_rival(own))]:
        table.add_row("verified / the best rival", *(f"{ratio:.2f}x" for ratio in rivalled))
    table.add_row("prompts (dropped)", *(f"{own['prompts']} ({own['dropped']})" for own in columns.values()))
    return table


def _cell(column: Results, name: str) -> str:
    if name not in column["tokens_per_s"]:
        return ""
    per_pass = column["tokens_per_pass"].get(name)
    return f"{column['tokens_per_s'][name]:.1f}" + (f" ({per_pass:.2f})" if per_pass else "")


def _listing(key: str, value: str, figures: Mapping[Any, float | str]) -> Table:
    table = Table(key, value)
    for name, figure in figures.items():
        table.add_row(str(name), figure if isinstance(figure, str) else f"{figure:.2f}")
    return table

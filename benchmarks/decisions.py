"""Measures decisions: their accuracy on model-labelled tickets, and the time of eight questions against one."""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import unmask
from unmask.frontend.runtime import DEFAULT_MODEL

_SET = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
_STATE_TOKENS = 500


def accuracy(model: unmask.Model) -> dict[str, Any]:
    """For each question, beside what always giving its commonest label would get."""
    right = Counter[str]()
    labels = {name: Counter[str]() for name in _SET["questions"]}
    for ticket, *wanted in _SET["tickets"]:
        decisions = model.decide(ticket, _SET["questions"]).decisions
        for (name, decision), label in zip(decisions.items(), wanted, strict=True):
            right[name] += decision.choice == label
            labels[name][label] += 1
    return {name: {"right": right[name], "of": n.total(), "commonest": max(n.values())} for name, n in labels.items()}


def seconds(model: unmask.Model) -> dict[str, Any]:
    """The eight are the set's four, asked of the first ticket and of the last. The one is the shortest of them."""
    tokenizer = model._runtime.tokenizer
    tickets = "\n".join(f"Ticket: {ticket}" for ticket, *_ in _SET["tickets"] * 2)
    state = tokenizer.decode(tokenizer.encode_text(tickets)[:_STATE_TOKENS])
    eight = {
        f"{name}, {which}": question | {"instructions": f"In the {which} ticket: {question['instructions']}"}
        for which in ("first", "last")
        for name, question in _SET["questions"].items()
    }
    model.decide("?", {"?": {"type": "noul"}}, cache_prompt=False)  # brings the weights into memory
    timed = {}
    for name, questions in {"one": {"refund": eight["refund, first"]}, "eight": eight}.items():
        began = time.perf_counter()
        tokens = model.decide(state, questions, cache_prompt=False).usage.prompt_tokens
        timed[name] = {"seconds": round(time.perf_counter() - began, 2), "tokens": tokens}
    return timed | {"ratio": round(timed["eight"]["seconds"] / timed["one"]["seconds"], 2)}


def main() -> None:
    measures = {own.__name__: own for own in (accuracy, seconds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with unmask.load(args.model, threads=args.threads, draft_model="none") as model:
        print(json.dumps(measures[args.measure](model), indent=2))


if __name__ == "__main__":
    main()

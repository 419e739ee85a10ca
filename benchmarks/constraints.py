"""Measures schemas, tool calls and reasoning effort on public data, through the Python API."""

import argparse
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import unmask
from tests.support.schema_values import Values, acceptor, is_valid, spelt
from unmask.constraints.formats import json_format
from unmask.text.loops import loops

Row = dict[str, Any]

_AT_ONCE = 16
_ASKING = "Write a filled example."
_EFFORTS = ("instant", "low", "medium", "high")
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_PUNCTUATION = re.compile(r"[\s,./_*^-]")
_RECORD = {"name": "string", "city": "string", "year": "integer", "known_for": "string", "summary": "string"}
_SUBJECTS = "museum university bridge painter composer railway festival library inventor observatory"


def schemas(model: unmask.Model, rows: Sequence[Row]) -> Row:
    def outcome(row: Row) -> str:
        try:
            reply = model.chat(_ASKING, response_format=_format(row), temperature=0, max_tokens=400)
        except unmask.UnmaskError as error:
            broken = re.search(r"breaks (\w+)|twice", str(error))
            return f"withheld: {broken[0]}" if broken else f"refused: {error!s:.60}"
        if reply.finish_reason != "stop":
            return "unfinished"
        value = json.loads(reply.text)
        if not is_valid(row["schema"], value):
            return "invalid"
        return "empty" if value in ({}, [], "", None) else "filled and valid"

    def reported(row: Row) -> str:
        print(row["id"], own := outcome(row), sep=": ", file=sys.stderr)  # the run is long
        return own

    return Counter(_together(reported, rows))


def equal(model: unmask.Model, rows: Sequence[Row]) -> Row:
    """Whether `verified` writes the same tokens as `plain` under each schema. One at a time, or little is drafted."""

    def tokens(row: Row, decoding: str) -> list[int] | str:
        settings = {"response_format": _format(row), "decoding": decoding, "temperature": 0, "max_tokens": 64}
        try:
            return list(model.chat(_ASKING, **settings).token_ids)
        except unmask.RequestError as error:
            return str(error)

    return Counter("equal" if tokens(row, "verified") == tokens(row, "plain") else "different" for row in rows)


def values(rows: Sequence[Row]) -> Row:
    """Whether each schema's grammar takes valid values, drawn at random with their optional properties shuffled."""
    counts = Counter(dict.fromkeys(("barred", "failed validation"), 0))
    for seed, row in enumerate(rows):
        form = json_format(row["schema"], "schema")
        accepts = acceptor(form.lark)
        texts = {spelt(value) for value in Values(row["schema"], random.Random(seed)).valid(100)}
        counts["exact grammars"] += form.exact
        counts["schemas with values"] += bool(texts)
        counts["distinct values"] += len(texts)
        counts["barred"] += sum(not accepts(text) for text in texts)
        counts["failed validation"] += sum(form.violation(text) is not None for text in texts)
    return counts


def compiling(model: unmask.Model, _: Sequence[Row]) -> Row:
    """Seconds for a request of 8 tokens, by the number of optional properties in its schema."""
    model.complete("{", max_tokens=2, structured_outputs={"json_object": True})  # indexes the vocabulary
    seconds = {}
    for count in (5, 450, 900, 4500, 9000):
        schema = {"type": "object", "properties": {f"key_{n}": {"type": "string"} for n in range(count)}}
        began = time.perf_counter()
        try:
            outcome = str(model.complete("?", max_tokens=8, structured_outputs={"json": schema}).finish_reason)
        except unmask.RequestError:
            outcome = "refused"
        seconds[f"{count}, {outcome}"] = round(time.perf_counter() - began, 3)
    return seconds


def tools(model: unmask.Model, rows: Sequence[Row]) -> Row:
    def outcomes(row: Row) -> list[str]:
        functions = {own["name"]: own | {"parameters": _as_schema(own["parameters"])} for own in row["functions"]}
        declared = [{"type": "function", "function": function} for function in functions.values()]
        try:
            reply = model.chat(row["messages"], tools=declared, tool_choice="required", temperature=0, max_tokens=400)
        except unmask.UnmaskError:
            return ["withheld"]
        if reply.finish_reason != "tool_calls":
            return ["unfinished"]
        calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        if not all(name in functions and is_valid(functions[name]["parameters"], given) for name, given in calls):
            return ["invalid"]
        expected = [next(iter(call.items())) for call in row["ground_truth"]]
        matched = [[name == own and _accepted(given, values) for name, given in calls] for own, values in expected]
        right = len(calls) == len(expected) and all(map(any, matched))
        return ["valid", *["first call right"] * any(own[0] for own in matched), *[f"right: {row['category']}"] * right]

    return Counter(outcome for own in _together(outcomes, rows) for outcome in own)


def effort(model: unmask.Model, rows: Sequence[Row]) -> Row:
    """Accuracy with many questions at once. Their times are `effort_time`'s."""
    solved = _together(lambda row: [_solve(model, row, level) for level in _EFFORTS], rows)
    answers = [row["answer"].rpartition("####")[2].strip().replace(",", "") for row in rows]
    results = {}
    for level, replies in zip(_EFFORTS, zip(*solved, strict=True), strict=True):
        right = sum(reply.text.split()[-1].rstrip(".") == own for reply, own in zip(replies, answers, strict=True))
        thought = statistics.mean(reply.usage.reasoning_tokens for reply in replies)
        results[level] = {"right": right, "questions": len(rows), "mean reasoning tokens": thought}
    return results


def effort_time(model: unmask.Model, rows: Sequence[Row]) -> Row:
    """Mean seconds for a question alone."""
    seconds = dict.fromkeys(_EFFORTS, 0.0)
    for row in rows:
        for level in _EFFORTS:
            began = time.perf_counter()
            _solve(model, row, level, cache_prompt=False)
            seconds[level] += (time.perf_counter() - began) / len(rows)
    return seconds


def speed(model: unmask.Model, _: Sequence[Row]) -> Row:
    """Tokens a second for the same prompt, which asks for JSON, with the grammar and without."""
    schema = {"type": "object", "properties": {k: {"type": t} for k, t in _RECORD.items()}, "required": list(_RECORD)}
    sides: dict[str, Row] = {"free": {}, "constrained": {"structured_outputs": {"json": schema}}}
    model.complete("{", max_tokens=2, **sides["constrained"])  # indexes the vocabulary
    kept = []
    for subject in _SUBJECTS.split():
        question = f"Describe a famous {subject} as JSON with the keys {', '.join(_RECORD)}. Write only the JSON."
        prompt, timed = model._runtime.encode_chat([{"role": "user", "content": question}]), {}
        for side, settings in sides.items():
            began = time.perf_counter()
            reply = model.complete(prompt, temperature=0, max_tokens=160, cache_prompt=False, **settings)
            timed[side] = (reply, time.perf_counter() - began)
        kept += [] if any(loops(reply.text) for reply, _ in timed.values()) else [timed]
    rates = {s: sum(len(t[s][0].token_ids) for t in kept) / sum(t[s][1] for t in kept) for s in sides}
    return {**rates, "ratio": rates["constrained"] / rates["free"], "prompts": len(kept)}


def _solve(model: unmask.Model, row: Row, level: str, **settings: Any) -> unmask.Reply:
    """The answer may hold only a number, so that all the working is the effort's doing."""
    only_a_number = {"regex": r"The answer is -?[0-9]{1,9}\."}
    return model.chat(
        row["question"], reasoning_effort=level, structured_outputs=only_a_number, temperature=0, **settings
    )


def _format(row: Row) -> Row:
    return {"type": "json_schema", "json_schema": {"name": "example", "schema": row["schema"]}}


def _together(work: Callable[[Row], Any], rows: Iterable[Row]) -> list[Any]:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(work, rows))


def _as_schema(node: Any) -> Any:
    """BFCL names types as Python does."""
    if not isinstance(node, dict):
        return node
    own = {key: _as_schema(value) for key, value in node.items() if (key, value) != ("type", "any")}
    return own | {"type": _BFCL_TYPES.get(kind, kind)} if isinstance(kind := own.get("type"), str) else own


def _accepted(given: Row, accepted: dict[str, list[Any]]) -> bool:
    return given.keys() <= accepted.keys() and all(
        any(_matches(given.get(name, ""), value) for value in values) for name, values in accepted.items()
    )


def _matches(given: Any, accepted: Any) -> bool:
    """In BFCL, an object within a call lists the accepted values of each key, as the call itself does."""
    match given, accepted:
        case dict(), dict():
            return _accepted(given, accepted)
        case list(), list():
            return len(given) == len(accepted) and all(map(_matches, given, accepted))
        case str(), str():
            return _PUNCTUATION.sub("", given).lower() == _PUNCTUATION.sub("", accepted).lower()
    return bool(given == accepted)


def main() -> None:
    measures = {own.__name__: own for own in (schemas, equal, tools, effort, effort_time, speed, compiling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=[*measures, "values"])
    parser.add_argument("data", type=Path, nargs="?", help="JSON Lines: schemas, BFCL's calls, or GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    lines = args.data.read_text("utf-8").splitlines()[: args.limit] if args.data else []
    data = [json.loads(line) for line in lines]
    if args.measure == "values":
        results = values(data)
    else:
        with unmask.load(args.model, threads=args.threads, prefix_cache_mb=512) as loaded:
            results = measures[args.measure](loaded, data)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

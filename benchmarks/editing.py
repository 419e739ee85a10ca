"""Code editing over HTTP: merges that come out right, the speed of a rewrite, and lines filled in exactly."""

import argparse
import difflib
import json
import random
import statistics
from collections import Counter
from pathlib import Path

from benchmarks import merge_cases
from benchmarks.servers import UNMASK, Server, serving
from unmask.runtime import DEFAULT_MODEL
from unmask.text.loops import loops

REWRITES = {
    "library.py": "Change LOAN_DAYS to 28.",
    "routes.js": "Change the default port to 8080.",
    "queue.go": "Change the default capacity to 128.",
}


def merges(server: Server) -> dict[str, object]:
    counts, wrong = Counter[str](), []
    for case in merge_cases.cases():
        parts = {"original_code": case.original, "update_snippet": case.update}
        content = "\n".join(f"<|{tag}|>\n{text}\n<|/{tag}|>" for tag, text in parts.items())
        reply = server.post("/v1/apply/completions", messages=[{"role": "user", "content": content}])
        original, expected, merged = (
            Counter(text.splitlines(keepends=True)) for text in (case.original, case.expected, reply.text)
        )
        counts["merges"] += 1
        counts["equal to the expected file"] += reply.text == case.expected
        counts["with every untouched line byte for byte"] += original & expected <= merged
        counts["with a join put to the model"] += "unclear" in reply.body.get("warning", "")
        wrong += [case.name] * (reply.text != case.expected)
    return {**counts, "wrong": wrong}


def rewrites(server: Server) -> dict[str, object]:
    """Whole requests with a cold cache. Both write the same text, so the ratio of times is that of speeds."""
    files, ratios, writing_ratios = {}, [], []
    server.post("/v1/completions", prompt="Warm up.")
    for name, instruction in REWRITES.items():
        code = merge_cases.originals()[name]
        content = f"```\n{code}```\n{instruction} Reply with the whole file, changing nothing else."
        asked = {"messages": [{"role": "user", "content": content}], "max_tokens": 2048}
        fast = server.post("/v1/chat/completions", **asked, prediction={"type": "content", "content": code})
        plain = server.post("/v1/chat/completions", **asked, decoding="plain")
        if fast.text != plain.text:
            raise SystemExit(f"The two rewrites of {name} differ, so their times cannot be compared.")
        timings = fast.body["timings"]
        files[name] = {
            "tokens": fast.tokens,
            "loops": loops(fast.text),
            "likeness to the file": difflib.SequenceMatcher(None, code.split("\n"), fast.text.split("\n")).ratio(),
            "plain (s)": plain.seconds,
            "with prediction (s)": fast.seconds,
            "of that, reading the prompt (s)": timings["prompt_ms"] / 1000,
            "tokens a pass": (fast.tokens - 1) / timings["forward_passes"],
        }
        if not loops(fast.text):
            ratios.append(plain.seconds / fast.seconds)
            writing_ratios.append(plain.body["timings"]["decode_ms"] / timings["decode_ms"])
    return files | {
        "speed-up": statistics.geometric_mean(ratios),
        "speed-up after the prompt": statistics.geometric_mean(writing_ratios),
    }


def fills(server: Server, humaneval: Path) -> dict[str, object]:
    """One line of each solution, chosen at random. The cursor stands after the line's indentation."""
    chance, exact = random.Random(0), []
    for row in map(json.loads, humaneval.read_text("utf-8").splitlines()):
        lines = row["canonical_solution"].split("\n")
        at = chance.choice([index for index, line in enumerate(lines) if line.strip()])
        wanted = lines[at].lstrip()
        prefix = row["prompt"] + "\n".join([*lines[:at], lines[at].removesuffix(wanted)])
        suffix = "\n".join(["", *lines[at + 1 :]])
        reply = server.post("/v1/fim/completions", prompt=prefix, suffix=suffix, max_tokens=64)
        text = reply.body["choices"][0]["text"]
        exact.append((text.rstrip() == wanted.rstrip(), text.split("\n")[0].rstrip() == wanted.rstrip()))
    whole, first = map(sum, zip(*exact, strict=True))
    return {"lines": len(exact), "exact": whole, "exact in their first line": first}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.editing", description=__doc__)
    parser.add_argument("part", choices=["merges", "rewrites", "fills"])
    parser.add_argument("--humaneval", type=Path, help="HumanEval as JSON Lines, for fills")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    if args.part == "fills" and not args.humaneval:
        parser.error("fills needs --humaneval")
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as server:
        parts = {"merges": merges, "rewrites": rewrites, "fills": lambda server: fills(server, args.humaneval)}
        print(json.dumps(parts[args.part](server), indent=2))


if __name__ == "__main__":
    main()

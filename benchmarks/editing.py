"""Code editing over HTTP: merges that come out right, the speed of a rewrite, and lines filled in exactly."""

import argparse
import difflib
import json
import random
import statistics
from pathlib import Path

import httpx

from tests.support import merge_cases
from tests.support.servers import UNMASK, Server, serving
from unmask.loading.download import SMALL_MODEL
from unmask.text.loops import loops

REWRITES = {
    "library.py": "change LOAN_DAYS to 28",
    "queue.go": "change the default capacity to 128",
    "train.py": "change the default number of epochs to 20",
}


def merges(server: Server) -> dict[str, object]:
    names: dict[str, list[str]] = {"right": [], "refused": [], "wrong": []}
    for case in merge_cases.cases("latest"):
        parts = {"original_code": case.original, "update_snippet": case.update}
        content = "\n".join(f"<|{tag}|>\n{text}\n<|/{tag}|>" for tag, text in parts.items())
        try:
            reply = server.post("/v1/apply/completions", messages=[{"role": "user", "content": content}])
        except httpx.HTTPStatusError as error:
            names["refused"].append(f"{case.name}: {error.response.json()['error']['message']}")
        else:
            names["right" if reply.text == case.expected else "wrong"].append(case.name)
    return names | {"right": len(names["right"])}


def rewrites(server: Server) -> dict[str, object]:
    """Whole requests with a cold cache. Both write the same text, so the ratio of times is that of speeds."""
    ratios, writing_ratios = [], []
    server.post("/v1/completions", prompt="Warm up.")
    for name, change in REWRITES.items():
        code = merge_cases.originals()[name]
        content = f"```\n{code}```\nRepeat the file above exactly, line by line, but {change}. Output only the code."
        asked = {"messages": [{"role": "user", "content": content}], "max_tokens": 1600, "stop": "\n```"}
        fast = server.post("/v1/chat/completions", **asked, prediction={"type": "content", "content": code})
        likeness = difflib.SequenceMatcher(None, code.split("\n"), fast.text.split("\n")).ratio()
        if loops(fast.text) or likeness < 0.5:
            print(f"{name}: left out, since the answer loops or is no rewrite", flush=True)
            continue
        plain = server.post("/v1/chat/completions", **asked, decoding="plain")
        if fast.text != plain.text:
            raise SystemExit(f"The two rewrites of {name} differ, so their times cannot be compared.")
        timings = fast.body["timings"]
        ratios.append(plain.seconds / fast.seconds)
        writing_ratios.append(plain.body["timings"]["decode_ms"] / timings["decode_ms"])
        print(
            f"{name}: {fast.tokens} tokens, {likeness:.0%} like the file; plain {plain.seconds:.1f} s; with prediction "
            f"{fast.seconds:.1f} s, {timings['prompt_ms'] / 1000:.1f} s of it on the prompt, "
            f"{(fast.tokens - 1) / timings['forward_passes']:.1f} tokens a pass",
            flush=True,
        )
    if not ratios:
        raise SystemExit("The model rewrote none of the files; use another model.")
    return {
        "speed-up": statistics.geometric_mean(ratios),
        "speed-up after the prompt": statistics.geometric_mean(writing_ratios),
    }


def fills(server: Server, humaneval: Path, sample: int | None) -> dict[str, object]:
    """One line of each solution, chosen at random. The cursor stands after the line's indentation."""
    rng, exact = random.Random(0), []
    rows = humaneval.read_text("utf-8").splitlines()
    for row in map(json.loads, rng.sample(rows, sample) if sample else rows):
        lines = row["canonical_solution"].split("\n")
        at = rng.choice([index for index, line in enumerate(lines) if line.strip()])
        wanted = lines[at].lstrip()
        prefix = row["prompt"] + "\n".join([*lines[:at], lines[at].removesuffix(wanted)])
        suffix = "\n".join(["", *lines[at + 1 :]])
        reply = server.post("/v1/fim/completions", prompt=prefix, suffix=suffix, max_tokens=64)
        text = reply.body["choices"][0]["text"]
        exact.append((text.rstrip() == wanted.rstrip(), text.split("\n")[0].rstrip() == wanted.rstrip()))
    whole, first = map(sum, zip(*exact, strict=True))
    return {"lines": len(exact), "exact": whole, "exact in their first line": first}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks editing", description=__doc__)
    parser.add_argument("part", choices=["merges", "rewrites", "fills"])
    parser.add_argument("--humaneval", type=Path, help="HumanEval as JSON Lines, for fills")
    parser.add_argument("--sample", type=int, help="how many of its problems; all if left out")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    if args.part == "fills" and not args.humaneval:
        parser.error("fills needs --humaneval")
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as server:
        parts = {
            "merges": merges,
            "rewrites": rewrites,
            "fills": lambda server: fills(server, args.humaneval, args.sample),
        }
        print(json.dumps(parts[args.part](server), indent=2))


if __name__ == "__main__":
    main()

"""How often `fill` restores words that were cut from a sentence, when it must find their number itself.

python -m benchmarks filling PROMPTS.jsonl
"""

import argparse
import json
import random
import re
from collections import Counter
from pathlib import Path

import unmask

_MAX_CUT = 3  # words


def sentences(prompts: Path) -> list[list[str]]:
    """The words of each prompt's first sentence, where that is of a moderate length."""
    lines = prompts.read_text("utf-8-sig").splitlines()
    firsts = (re.split(r"(?<=[.?!])\s", json.loads(line)["prompt"])[0].split() for line in lines if line.strip())
    return [words for words in firsts if 8 <= len(words) <= 18]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="JSON Lines, each with a `prompt`")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    draw, tallies = random.Random(0), [Counter[str]() for _ in range(_MAX_CUT + 1)]
    with unmask.load(arguments.model, threads=arguments.threads) as model:
        for index, words in enumerate(sentences(arguments.prompts)[: arguments.count]):
            cut = index % len(tallies)
            start = draw.randrange(2, len(words) - cut)
            before, after = " ".join(words[:start]), " " + " ".join(words[start + cut :])
            reply = model.fill([before, {"min_tokens": 0}, after])
            tallies[cut].update(
                sentences=1,
                same_count=int(len(reply.blanks[0].split()) == cut),
                same_words=int(reply.text == " ".join(words)),
                passes=reply.timings.forward_passes,
            )
    for cut, tally in enumerate(tallies):
        print(f"{cut} words cut:", ", ".join(f"{count} {name}" for name, count in tally.items()))


if __name__ == "__main__":
    main()

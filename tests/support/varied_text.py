"""Strings on which tokenizers differ: code, scripts, combining marks, numbers, white space and control tokens."""

import random
from pathlib import Path

_BLOCKS = [
    *((0x00, 0x7F), (0xA0, 0x17F), (0x300, 0x36F), (0x370, 0x4FF), (0x590, 0x6FF), (0x900, 0x97F), (0xE00, 0xE5B)),
    *((0x2000, 0x218F), (0x3040, 0x30FF), (0x4E00, 0x4FFF), (0xAC00, 0xACFF), (0xFF01, 0xFF5E), (0x1F300, 0x1F64F)),
]
_ODDITIES = [" ", "  ", "\n", "\r\n", "\t", " \n\n ", "'s", "'LL", "...", "e\u0301", "\u200d", "\ufeff", "\u00bd"]


def varied_strings(count, controls=()):
    draw = random.Random(0)
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).with_name("merges").glob("*.txt"))]

    def piece():
        source = draw.choice(sources)
        start = draw.randrange(len(source))
        block = draw.choice(_BLOCKS)
        return draw.choice(
            [
                source[start : start + draw.randrange(120)],
                "".join(chr(draw.randint(*block)) for _ in range(draw.randint(1, 12))),
                str(draw.randrange(10 ** draw.randint(1, 12))),
                draw.choice(_ODDITIES) * draw.randint(1, 5),
                draw.choice(controls or _ODDITIES),
            ]
        )

    return ["".join(piece() for _ in range(draw.randint(1, 8))) for _ in range(count)]

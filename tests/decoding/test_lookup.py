"""The lookup of a text's end in the text itself."""

import random

import pytest

from unmask.decoding.speculative.lookup import Lookup


@pytest.mark.parametrize("seed", range(10))
def test_a_rewound_lookup_matches_one_that_never_went_on(seed):
    chance = random.Random(seed)
    tokens = []
    lookup = Lookup(tokens)
    for _ in range(30):
        tokens += chance.choices(range(20), k=chance.choice([1, 3, 50]))
        lookup.advance(len(tokens))
        length = max(0, len(tokens) - chance.choice([0, 1, 4, 40]))
        lookup.rewind(length)
        del tokens[length:]
        fresh = Lookup(tokens)
        fresh.advance(length)
        assert lookup.matches == fresh.matches

"""The native readout against a plain one in NumPy, under seeded random settings."""

import dataclasses

import numpy as np
import pytest

from tests.support import tiny
from unmask import _core
from unmask.backends.interface import LogitsRequest, Row, Sampling, Segment


def normalised(logits):
    return logits - np.logaddexp.reduce(logits)


def steered(logits, sampling, asked):
    for token in set(asked.repeated):
        logits[token] *= sampling.repetition_penalty ** -np.sign(logits[token])
    for token, bias in asked.bias.items():
        logits[token] += bias
    return np.where(asked.allowed, logits, -np.inf)


def drawn_from(logits, sampling):
    logits = logits / (sampling.temperature or 1)
    logits[np.exp(logits - logits.max()) < sampling.min_p] = -np.inf
    order = np.argsort(-logits)
    logits[order[sampling.top_k or len(order) :]] = -np.inf
    if sampling.top_p < 1:
        logits[order[np.searchsorted(np.exp(normalised(logits))[order].cumsum(), sampling.top_p) + 1 :]] = -np.inf
    return normalised(logits)


def test_every_setting_of_a_read_matches_its_plain_twin(open_runtime, monkeypatch):
    backend, random = open_runtime().backend, np.random.default_rng(0)
    for seed in range(300):
        logits = random.normal(0, 2, tiny.VOCABULARY).astype(np.float32)
        monkeypatch.setattr(backend, "logits", lambda _, logits=logits: np.array([logits, logits]))
        sampling = Sampling(
            temperature=random.choice([0, 0.4, 1, 1.7]),
            top_k=random.choice([0, 0, 1, 12, 10**6]),
            top_p=random.choice([1, 1, 0.9, 0.3, 0]),
            min_p=random.choice([0, 0, 0.02, 0.3, 1]),
            repetition_penalty=random.choice([1, 1.3, 0.7]),
        )
        allowed = random.random(tiny.VOCABULARY) < random.choice([0.05, 0.7, 1])
        asked = LogitsRequest(0, seed, bias={7: 2.5}, allowed=allowed, repeated=[7, *tiny.tokens(150, seed)])
        segments = [
            Segment([page], [Row(9, 0, 0, 1)], [asked], dataclasses.replace(sampling, shaped=bool(page)), top=1)
            for page in (0, 1)
        ]

        own = normalised(steered(logits.astype(float), sampling, asked))
        shaped = drawn_from(own, sampling)
        noise = [_core.gumbel(seed, token) * (sampling.temperature > 0) for token in range(tiny.VOCABULARY)]
        token = (shaped + noise).argmax()
        for wanted, ((sample,), *_) in zip((own, shaped), backend.run(segments), strict=True):
            possible = wanted[np.isfinite(wanted)]
            assert (sample.token, sample.top[0][0]) == (token, wanted.argmax())
            got = (sample.logprob, sample.top[0][1], sample.entropy)
            assert got == pytest.approx((wanted[token], wanted.max(), -np.exp(possible) @ possible), abs=1e-4)

"""The bundled conversion. Its real weights run once its parent has been downloaded, as by `unmask fill`."""

import pytest

import unmask
from tests.support import downloaded
from unmask.backends.interface import SampledToken
from unmask.decoding.diffusion.commit import committed
from unmask.decoding.diffusion.settings import parts_for
from unmask.loading.converted import find_converted
from unmask.storage import TensorFile

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_parent = downloaded.needs(PARENT)


@pytest.fixture(scope="module")
def model():
    with unmask.load("smol-diffusion", backend="native") as model:
        yield model


def test_it_is_found_by_name_and_is_small():
    path = find_converted("smol-diffusion")
    assert path.stat().st_size <= 8e6
    assert TensorFile(path).metadata["parent"] == PARENT


@needs_parent
def test_it_writes_more_than_a_token_a_pass(model):
    reply = model.chat("Write a Python function that adds two numbers.", temperature=0, max_tokens=64)
    assert (model.decoding, "def add" in reply.text) == ("diffusion", True)
    assert reply.tokens_per_pass > 1.05


@needs_parent
def test_it_fills_blanks_from_what_follows_them(model):
    filled = [model.fill(f"The capital of ___ is {city}.", max_tokens=1).blanks for city in ("Paris", "Rome")]
    assert filled == [["France"], ["Italy"]]


@needs_parent
@pytest.mark.parametrize(
    ("asked", "effort", "places"),
    [
        (None, None, [0, 2]),
        (None, "high", [0]),
        ({"threshold": 0.6}, None, [0, 2]),
        ({"threshold": 0.8, "score": "confidence"}, None, [2]),
    ],
)
def test_it_also_commits_the_leftmost_place_at_any_threshold(asked, effort, places, model):
    samples = {place: SampledToken(9, logprob, 0) for place, logprob in enumerate([-2, -1, -0.1])}
    parts = parts_for(model._runtime.backend.architecture, asked, effort)
    assert committed(parts, samples, count=1, luck=int) == places

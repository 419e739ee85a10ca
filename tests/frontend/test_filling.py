"""Filling blanks: the given text never changes, and a gap takes the length that fits."""

import json
import math
import random
import re

import pytest
from fastapi.testclient import TestClient

from tests.support.golden import FOLDER
from unmask.backends.interface import SampledToken, SegmentOutput
from unmask.errors import RequestError
from unmask.frontend import blanks
from unmask.library.residents import Residents
from unmask.model import Model, Stream
from unmask.request import Settings
from unmask.server.app import create_app

AWKWARD = ["", " ", "  x ", "Café\r\n", "<|mdm_mask|><|mask|>", "<|endoftext|>", "a___b", "😀 ", "\t", "░"]


@pytest.fixture
def llada(open_runtime):
    return open_runtime(FOLDER / "llada", threads=1)


def knowing(runtime, text):
    """Makes the model sure of `text`, but only where the canvas around a place lines up with it."""
    truth, model = runtime.tokenizer.encode_text(text), runtime.backend.architecture.diffusion

    def sample(segment, read):
        canvas, at = [row.token for row in segment.rows], read.row + model.shifted
        near = [index for index in range(at + 1) if canvas[index] != model.mask][-2:]
        shifts = [s for s in range(-9, 10) if all(truth[i + s : i + s + 1] == [canvas[i]] for i in near)]
        token = truth[at + shifts[0]] if shifts and at + shifts[0] < len(truth) else truth[0]
        return SampledToken(token, math.log(0.9), 0.1, scored=math.log(0.9 if read.score == token else 0.01))

    runtime.backend.run = lambda segments: [
        SegmentOutput([sample(s, read) for read in s.logits_requests]) for s in segments
    ]


@pytest.mark.parametrize(("family", "cache"), [("llada", "none"), ("llada", "dual"), ("dream", "prefix")])
def test_the_given_text_never_changes(family, cache, open_runtime):
    runtime, draw = open_runtime(FOLDER / family, threads=1), random.Random(0)
    for seed in range(12):
        given = draw.choices(AWKWARD, k=draw.randint(2, 12))  # more than one lane, of uneven lengths
        blanks = [{"min_tokens": draw.randint(0, 3), "max_tokens": 3} for _ in given]
        parts = [part for pair in zip(given, blanks, strict=True) for part in pair][:-1]
        diffusion = {"block_length": 3, "cache": cache}
        reply = Model(runtime).fill(parts, temperature=1, seed=seed, diffusion=diffusion)
        assert reply.text == "".join(own + blank for own, blank in zip(given, [*reply.blanks, ""], strict=True))
        assert sum(blank["min_tokens"] for blank in blanks[:-1]) <= len(reply.token_ids) <= 3 * len(reply.blanks)
        assert runtime.tokenizer.control_tokens.isdisjoint(reply.token_ids)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("middle", ["", "3", "345", "34567"])
def test_a_gap_takes_the_length_that_fits_down_to_nothing(family, middle, open_runtime):
    runtime = open_runtime(FOLDER / family, threads=1)
    knowing(runtime, f"012{middle}89")
    reply = Stream(runtime, blanks.gap(runtime, "012", "89", Settings())).reply()
    assert (reply.text, reply.finish_reason) == (middle, "stop")
    assert reply.timings.forward_passes <= 3 * len(middle) + 3


def test_a_budget_or_a_stop_string_only_cuts_a_gap(llada):
    knowing(llada, "0123456789")
    for settings, wanted in (({"max_tokens": 2}, ("34", "length")), ({"stop": "6"}, ("345", "stop"))):
        reply = Stream(llada, blanks.gap(llada, "012", "89", Settings(**settings))).reply()
        assert (reply.text, reply.finish_reason) == wanted


def test_blanks_are_sized_and_filled_together(llada):
    knowing(llada, "0123456789ABCDEFGH")
    reply = Model(llada).fill("012___6789AB_____EFGH", diffusion={"threshold": 0.8})
    assert (reply.text, reply.blanks) == ("0123456789ABCDEFGH", ["345", "CD"])
    assert reply.timings.forward_passes <= 7  # six lengths, then one pass for both


@pytest.mark.parametrize("diffusion", [{}, {"block_length": 3}, {"cache": "dual", "steps_per_block": 4}], ids=str)
def test_many_blanks_take_no_more_passes_than_a_few(diffusion, llada):
    def filled(count):
        return Model(llada).fill(["a", {"min_tokens": 2, "max_tokens": 2}] * count, diffusion=diffusion)

    few, many = filled(4), filled(64)
    assert many.timings.forward_passes <= few.timings.forward_passes + 4  # some lane may have to split a character
    assert (len(many.blanks), len(many.token_ids)) == (64, 128)
    assert llada.tokenizer.decode(many.token_ids) == "".join(many.blanks)


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("diffusion", [{}, {"threshold": 0}, {"block_length": 2, "cache": "prefix"}], ids=str)
def test_a_fill_is_whole_characters(family, diffusion, open_runtime):
    runtime = open_runtime(FOLDER / family, threads=1)
    pieces = [token for token in range(runtime.vocabulary.size) if runtime.tokenizer.decode([token]) == "\ufffd"]
    settings = {"temperature": 2, "diffusion": diffusion, "logit_bias": dict.fromkeys(pieces, 100)}
    replies = [Model(runtime).fill("我___米饭😀___ب___", seed=seed, **settings) for seed in range(8)]
    filled = "".join(blank for reply in replies for blank in reply.blanks)
    assert "\ufffd" not in filled
    assert not filled.isascii()


def test_a_blank_never_ends_with_the_word_that_follows_it(llada):
    vocabulary = (llada.tokenizer.decode([token]) for token in range(llada.vocabulary.size))
    token, word = next((token, text) for token, text in enumerate(vocabulary) if re.fullmatch(" [a-z]+", text))
    eager = {"logit_bias": {token: 100}}
    blank = {"min_tokens": 2, "max_tokens": 2}
    assert Model(llada).fill(["1", blank, " 2"], **eager).token_ids == [token, token]
    assert [own == token for own in Model(llada).fill(["1", blank, word], **eager).token_ids] == [True, False]


def test_a_space_before_a_blank_is_not_doubled(llada):
    knowing(llada, "12 34 56")
    assert Model(llada).fill(["12 ", {"min_tokens": 3, "max_tokens": 3}, " 56"]).blanks == ["34"]


def test_over_http_whole_streamed_and_as_frames(llada):
    body = {"text": ["The ", {"min_tokens": 3}, " is ", {}, "."], "max_tokens": 5, "diffusion": {"threshold": 1}}

    def streamed(**more):
        events = client.post("/v1/fill", json=body | {"stream": True} | more).text.split("\n\n")
        return [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: {")]

    with TestClient(create_app(Residents(llada))) as client:
        assert "fill" in client.get("/v1/models").json()["data"][0]["supported_endpoints"]
        whole = client.post("/v1/fill", json=body).json()["choices"][0]
        chunks, frames = streamed(), [chunk for chunk in streamed(diffusing=True) if "diffusion_meta" in chunk]

    assert whole["text"] == "The {} is {}.".format(*whole["blanks"])
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["text"]
    assert chunks[-1]["choices"][0]["blanks"] == whole["blanks"]
    assert (frames[-1]["choices"][0]["text"], frames[-1]["diffusion_meta"]["diffusion_progress"]) == (whole["text"], 1)
    for frame in frames:
        tokens = frame["diffusion_meta"]["tokens"]
        assert "".join(token["text"] for token in tokens) == frame["choices"][0]["text"]
        assert [token["text"] for token in tokens if token["state"] == "given"] == ["The ", " is ", "."]


def test_from_the_command_line(llada, command):
    done = command("fill", "--model", FOLDER / "llada", "--backend", "native", "--max-tokens", 3, input="A ___ sea.\n")
    assert done.stdout == Model(llada).fill("A ___ sea.", max_tokens=3).text + "\n"


@pytest.mark.parametrize("folder", [None, FOLDER / "sdar", FOLDER / "nemotron-diffusion"])
def test_a_model_that_does_not_see_past_a_gap_says_so(folder, model_folder, open_runtime):
    with pytest.raises(RequestError, match="does not see past a gap"):
        Model(open_runtime(folder or model_folder)).fill("A ___ sea.")


@pytest.mark.parametrize(
    ("text", "settings", "param"),
    [
        ("No blank_ here__.", {}, "text"),
        ("___ " * 65, {}, "text"),
        (["a", {"min_tokens": 3, "max_tokens": 2}], {}, "text"),
        (["a", {"length": 2}], {}, "text"),
        (["a", 7], {}, "text"),
        ("x" * 1_000_000 + "___", {}, "text"),
        ("a ___", {"max_tokens": 10**9}, "text"),
        ("a ___", {"stop": "."}, "stop"),
        ("a ___", {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ("a ___", {"diffusion": {"canvas_length": 9}}, "diffusion"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_bad_input_is_refused_by_name(text, settings, param, llada):
    with pytest.raises(RequestError) as refusal:
        Model(llada).fill(text, **settings)
    assert refusal.value.param == param

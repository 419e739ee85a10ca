"""MDLM and SEDD, against the logits and the tokens of their authors' code."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch

import unmask
from tests.support import tiny
from tests.support.golden import FOLDER, copy, expected, logits
from unmask.backends.interface import Segment, block_rows
from unmask.decoding.diffusion.decoder import DiffusionDecoder
from unmask.loading import hub
from unmask.model import Model

FAMILIES = ["mdlm", "sedd"]
MASK = 319


@pytest.fixture
def opened(open_runtime):
    return lambda source: open_runtime(FOLDER / source, backend="auto", threads=1)


def outputs(backend, tokens, noise):
    """For every token but the mask."""
    return backend.logits(backend._states(Segment([], block_rows(tokens, 0), [], noise=noise)))[:, :MASK]


@pytest.mark.parametrize(
    ("family", "name", "noise"), [("mdlm", "logits", 0.7), ("sedd", "logits", 0.7), ("sedd", "logits_low_noise", 0.1)]
)
def test_the_references_logits(family, name, noise, opened):
    forward = expected(family)["forward"]
    masked = forward["masked_positions"]
    found = outputs(opened(family).backend, forward["input_ids"], noise)
    np.testing.assert_allclose(found[masked], logits(family)[name][masked, :MASK], atol=forward["atol"])


def draw_as_the_reference(runtime, seed, steps, monkeypatch):
    """The reference divides each weight by an exponential variable. Its decoder gets the same ones, in its own form."""
    generator = torch.Generator().manual_seed(seed)
    widths = [MASK + 1] * steps + [MASK]
    waits = [1e-10 - (torch.rand(1, 32, width, generator=generator)[0] + 1e-10).log() for width in widths]
    commit = DiffusionDecoder._commit

    def race(decoder, place):
        probabilities = outputs(runtime.backend, decoder.canvas.tokens, decoder._noise())[place].softmax(0)
        return probabilities / waits[decoder._step][place, :MASK]

    def uniform(decoder, place):
        staying = 1 / waits[decoder._step][place, -1]
        return float(staying / (staying + race(decoder, place).max()))

    def commit_the_winners(decoder, samples):
        commit(decoder, {at: own._replace(token=int(race(decoder, at).argmax())) for at, own in samples.items()})

    monkeypatch.setattr(DiffusionDecoder, "_uniform", uniform)
    monkeypatch.setattr(DiffusionDecoder, "_commit", commit_the_winners)


@pytest.mark.parametrize(("family", "run"), [("mdlm", 0), ("sedd", 0), ("sedd", 1)])
@pytest.mark.parametrize("prompt", [1, 2])
def test_the_references_tokens_given_its_random_numbers(family, run, prompt, opened, monkeypatch):
    golden, runtime = expected(family), opened(family)
    settings, output = golden["runs"][run]["settings"], golden["runs"][run]["outputs"][prompt]
    draw_as_the_reference(runtime, output["torch_seed"], settings["steps"], monkeypatch)
    asked = {"steps_per_block": settings["steps"]} | ({"predictor": settings["predictor"]} if family == "sedd" else {})
    reply = Model(runtime).complete(golden["prompts"][prompt]["input_ids"], ignore_eos=True, diffusion=asked)
    assert reply.token_ids == output["output_ids"]
    assert reply.timings.forward_passes <= output["forward_passes"]


def test_mdlm_fills_evenly_over_time_and_skips_idle_steps(opened):
    runtime = opened("mdlm")
    model, run, times = Model(runtime), runtime.backend.run, []

    def watched(segments):
        assert segments[0].logits_requests
        times.extend([-math.expm1(-segments[0].noise)] * len(segments[0].logits_requests))
        return run(segments)

    runtime.backend.run = watched
    for seed in range(5):
        model.complete("Hi", ignore_eos=True, seed=seed, diffusion={"steps_per_block": 200})
    assert np.abs(np.sort(times) - np.linspace(0, 1, len(times))).max() < 0.13  # chance passes this once in 100


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_decides_the_answer_and_the_temperature_is_one(family, opened):
    model = Model(opened(family))
    asked = [{"seed": 1}, {"seed": 1, "temperature": 1}, {"seed": 1, "temperature": 0.75}, {"seed": 2}]
    streams = [model.stream("Once upon a time", ignore_eos=True, **own) for own in asked]
    usual, same, colder, other = (stream.reply().token_ids for stream in streams)
    assert usual == same == model.complete("Once upon a time", ignore_eos=True, seed=1).token_ids
    assert colder != usual != other


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("diffusion", [{}, {"threshold": 0.5}, {"block_length": 3}])
def test_blanks_and_grammars(family, diffusion, opened):
    model = Model(opened(family))
    reply = model.fill("a ___ and ___.", max_tokens=4, diffusion=diffusion)
    assert reply.text == "a {} and {}.".format(*reply.blanks)
    assert all(blank and "\ufffd" not in blank for blank in reply.blanks)
    held = model.complete("Hi", structured_outputs={"regex": "[0-9]{5}"}, diffusion=diffusion)
    assert (held.text.isdigit(), len(held.text), held.finish_reason) == (True, 5, "stop")


def as_published(tmp_path, content=dict):
    """With a pickle for weights, and no tokenizer."""
    folder = copy("sedd", tmp_path)
    torch.save(content(safetensors.torch.load_file(folder / "model.safetensors")), folder / "pytorch_model.bin")
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


@pytest.fixture
def lent_tokenizer(monkeypatch):
    single_file = hub.single_file
    lender = {"openai-community/gpt2": FOLDER / "sedd"}
    monkeypatch.setattr(hub, "single_file", lambda source, *names: single_file(lender.get(source, source), *names))


def test_a_pickle_and_a_borrowed_tokenizer_give_the_same_text(opened, tmp_path, lent_tokenizer):
    first, second = (Model(opened(source)).complete("Hi", seed=1) for source in ("sedd", as_published(tmp_path)))
    assert first.text == second.text != ""


def test_a_pickle_runs_no_code(opened, tmp_path, lent_tokenizer):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(unmask.UnmaskError, match="more than tensors"):
        opened(as_published(tmp_path, lambda tensors: tensors | {"more": Marker()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("section", "changes", "named"),
    [
        ("graph", {"type": "uniform"}, "uniform"),
        ("noise", {"type": "geometric"}, "geometric"),
        ("model", {"n_heads": 5}, "n_heads"),
        ("model", {"n_blocks": 1}, "blocks.1"),
    ],
)
def test_another_kind_of_sedd_is_refused_by_name(section, changes, named, opened, tmp_path):
    config = copy("sedd", tmp_path) / "config.json"
    tiny.edit_json(config, **{section: json.loads(config.read_text())[section] | changes})
    with pytest.raises(unmask.UnmaskError, match=named):
        opened(config.parent)


@pytest.mark.parametrize(
    ("family", "diffusion"), [("mdlm", {"predictor": "euler"}), ("sedd", {"predictor": "euler", "threshold": 0.5})]
)
def test_a_predictor_that_cannot_apply_is_refused(family, diffusion, opened):
    with pytest.raises(unmask.RequestError, match="predictor"):
        Model(opened(family)).complete("Hi", diffusion=diffusion)

"""The diffusion decoder in the engine. Where the text matters, a script stands in for the model."""

import json
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.golden import FOLDER
from unmask.backends.interface import PAGE, SampledToken, SegmentOutput
from unmask.constraints.reasoning import Reasoning
from unmask.decoding.diffusion.commit import counts, within_entropy
from unmask.errors import RequestError
from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.prepare import PreparedGeneration
from unmask.model import Model, Stream
from unmask.request import Settings

SOURCES = {
    "bd3lm": ("a2d-qwen3-bd3lm", "bd3lm"),
    "2.0": ("llada2-moe", "2.0"),
    "2.1": ("llada2-moe", "2.1"),
    "converted": ("dream", None),  # any weights will do
}
FAMILIES = ["llada", "dream", "bd3lm", "2.1", "sdar", "fast-dllm-v2", "nemotron-diffusion", "converted"]
PROMPT = list(range(40, 77))
EIGHTS = {"block_length": 8}


@pytest.fixture
def load(open_runtime):
    def load_one(family, **options):
        folder, variant = SOURCES.get(family, (family, None))
        runtime = open_runtime(FOLDER / folder, variant=variant, decoding="diffusion", threads=1, **options)
        if family == "converted":
            shape = runtime.backend.architecture
            nature = replace(shape.diffusion, preset=family, attention="causal", block=8, opening=1)
            runtime.backend.architecture = replace(shape, diffusion=nature)
        return runtime, Model(runtime)

    return load_one


def script(runtime, text, sureness=lambda place: 0.99):
    """Makes the model want `text` after PROMPT, and then its end. Returns the segments that it is given."""
    tokens, end = runtime.tokenizer.encode_text(text), min(runtime.tokenizer.end_tokens)
    model = runtime.backend.architecture.diffusion

    def sample(segment, read):
        row = segment.rows[read.row]
        opens_block = model.autoregressive and row.token != model.mask
        place = row.position + (model.shifted or opens_block) - len(PROMPT)
        token = tokens[place] if place < len(tokens) else end
        if (read.bias or {}).get(token) == -math.inf:
            token = tokens[0]
        if read.allowed is not None and not read.allowed[token]:
            token = int(np.argmax(read.allowed))
        return SampledToken(token, math.log(sureness(place)), 0.1)

    runtime.backend.run = lambda segments: [
        SegmentOutput([sample(s, read) for read in s.logits_requests]) for s in segments
    ]
    return watch(runtime)


def watch(runtime):
    segments, run = [], runtime.backend.run
    runtime.backend.run = lambda planned: segments.extend(planned) or run(planned)
    return segments


def scattered(place):
    return random.Random(place).uniform(0.5, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_budget_is_only_a_ceiling(family, load):
    _, model = load(family)
    settings = {"temperature": 0.8, "seed": 1, "ignore_eos": True, "diffusion": EIGHTS | {"threshold": 0.5}}
    longest = model.complete(PROMPT, max_tokens=37, **settings).token_ids
    for budget in (1, 5, 19):
        reply = model.complete(PROMPT, max_tokens=budget, **settings)
        assert (reply.token_ids, reply.finish_reason) == (longest[:budget], "length")


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_budget_an_answer_runs_to_its_end_or_the_contexts(family, load):
    runtime, model = load(family, context=250)
    segments = script(runtime, "7," * 90)
    reply = model.complete(PROMPT, diffusion={"threshold": 0.9})
    assert (reply.text, reply.finish_reason) == ("7," * 90, "stop")
    reply = model.complete(PROMPT, diffusion={"threshold": 0.9}, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (250 - len(PROMPT), "length")
    assert max(row.position for segment in segments for row in segment.rows) == 249


@pytest.mark.parametrize("family", ["llada", "dream", "bd3lm", "fast-dllm-v2", "nemotron-diffusion"])
def test_work_stops_once_the_end_or_a_stop_string_is_settled(family, load):
    runtime, model = load(family)
    in_order = {"temperature": 0, "diffusion": EIGHTS | {"threshold": 1}}
    script(runtime, "42", sureness=lambda place: 0.9**place)
    reply = model.complete(PROMPT, **in_order)
    assert (reply.text, reply.finish_reason) == ("42", "stop")
    assert reply.timings.forward_passes <= 3

    script(runtime, "0123456789" * 9, scattered)
    for stop in ("5", "789", "234"):  # within a block, and across the edge of each grid
        stream = model.stream(PROMPT, stop=stop, **in_order)
        assert "".join(chunk.text for chunk in stream) == "0123456789".partition(stop)[0]
        assert stream.reply().timings.forward_passes <= 20


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mask_in_the_prompt_is_text_and_none_is_ever_written(family, load):
    runtime, model = load(family)
    mask, segments = runtime.backend.architecture.diffusion.mask, watch(runtime)
    reply = model.complete([*PROMPT, mask, 50], max_tokens=12, ignore_eos=True, logit_bias={mask: 100})
    assert len(reply.token_ids) == 12
    assert mask not in reply.token_ids
    assert {row.token for segment in segments for row in segment.rows if row.slot == len(PROMPT)} == {mask}


@pytest.mark.parametrize(
    ("family", "cache"),
    [(family, None) for family in FAMILIES] + [(f, c) for f in ("dream", "fast-dllm-v2") for c in ("prefix", "dual")],
)
def test_neighbours_and_preemption_change_no_answer(family, cache, load):
    runtime, model = load(family)
    prompts = [PROMPT[:length] for length in (3, 16, 37)]
    settings = {
        "max_tokens": 40,
        "seed": 2,
        "ignore_eos": True,
        "diffusion": EIGHTS | {"threshold": 0.8, "cache": cache},
    }
    alone = [model.complete(prompt, cache_prompt=False, **settings).token_ids for prompt in prompts]

    pool, draw, refusals = runtime.engine.pool, random.Random(0), []
    grow = pool.grow

    def stingy(pages, count):
        """Now and then refuses a job that needs nothing more, as if the pages had run out."""
        refused = len(pages) >= count and draw.random() < 0.1
        refusals.append(refused)
        return not refused and grow(pages, count)

    pool.grow = stingy
    streams = [model.stream(prompt, **settings) for prompt in prompts]
    assert [stream.reply().token_ids for stream in streams] == alone
    assert sum(refusals) >= 2


@pytest.mark.parametrize("family", FAMILIES[2:])
def test_a_block_models_block_has_a_limit(family, load):
    _, model = load(family)
    limit = 128 if family in ("bd3lm", "2.1") else 64  # their own blocks have 32 places
    with pytest.raises(RequestError, match=rf"block_length is too long .* at most {limit}"):
        model.complete([40], diffusion={"block_length": limit + 1})


@pytest.mark.parametrize("family", FAMILIES[2:])
@pytest.mark.parametrize("block", [8, 48])
def test_an_exact_cache_reuses_prefixes_and_equals_no_cache(family, block, load):
    _, model = load(family)
    draw, reused = random.Random(block), []
    text = [draw.randrange(40, 120) for _ in range(150)]
    for shared, length in ((150, 150), (100, 102), (66, 150), (64, 102), (33, 54), (150, 150)):
        prompt = text[:shared] + [draw.randrange(40, 120) for _ in range(length - shared)]
        cached, plain = (
            model.complete(prompt, max_tokens=14, seed=3, diffusion={"block_length": block, "cache": cache})
            for cache in ("exact", "none")
        )
        assert cached.token_ids == plain.token_ids
        reused.append(cached.usage.cached_tokens)
    assert reused[-1] >= (150 - block) // PAGE * PAGE
    assert 0 < reused[2] < 66


def test_a_converted_model_spends_no_pass_on_its_cache_or_past_its_end(load):
    runtime, model = load("converted")
    script(runtime, "0123456789" * 2, sureness=lambda place: 0.9 if place <= 20 else 0.1)
    reply = model.complete(PROMPT)
    assert (reply.text, reply.timings.forward_passes) == ("0123456789" * 2, 3)


def test_a_converted_model_fills_after_a_token_that_sees_only_itself(load):
    runtime, model = load("converted")
    segments = watch(runtime)
    reply = model.fill("A ___ in the ___.")
    assert reply.text == "A {} in the {}.".format(*reply.blanks)
    for first, *others in (segment.rows for segment in segments):
        assert (first.token, first.kv_len, {row.kv_len for row in others}) == (1, 1, {len(others) + 1})


def test_a_cancelled_request_stops_and_frees_its_pages(load):
    runtime, model = load("llada")
    stream = model.stream(PROMPT, ignore_eos=True)
    next(stream)
    stream.close()
    assert stream.reply().finish_reason == "cancelled"
    assert runtime.engine.pool.available == runtime.backend.page_count


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_holds_whatever_the_model_wants(family, load):
    _, model = load(family)
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "yz"]}, "b": {"type": "boolean"}}}
    schema |= {"required": ["a", "b"], "additionalProperties": False}
    for seed in range(3):
        settings = {"max_tokens": 90, "seed": seed, "diffusion": EIGHTS | {"threshold": 0.3}}
        reply = model.complete(PROMPT, structured_outputs={"json": schema}, **settings)
        assert json.loads(reply.text) in [{"a": a, "b": b} for a in ("x", "yz") for b in (False, True)]
        reply = model.complete(PROMPT, structured_outputs={"regex": r"\d{3}-ABCDEFGHIJKLMNOPQRST-[a-f]{9}"}, **settings)
        assert re.fullmatch(r"\d{3}-ABCDEFGHIJKLMNOPQRST-[a-f]{9}", reply.text)
        assert reply.finish_reason == "stop"
        assert reply.timings.forward_passes <= 14  # what is forced takes none


@pytest.mark.parametrize("family", ["llada", "bd3lm", "2.1"])
def test_a_grammar_prunes_drafts_and_keeps_them_parallel(family, load):
    runtime, model = load(family)
    settings = {"structured_outputs": {"regex": r"\d+"}, "diffusion": EIGHTS | {"threshold": 0.9}}
    script(runtime, "1234567890" * 4)
    valid = model.complete(PROMPT, **settings)
    assert valid.text == "1234567890" * 4
    assert valid.timings.forward_passes <= 7

    script(runtime, "123456789012#4567890" * 2)
    pruned = model.complete(PROMPT, **settings)
    assert pruned.text == "12345678901204567890" * 2
    assert pruned.timings.forward_passes <= valid.timings.forward_passes + 2


def test_an_answer_may_end_in_the_block_in_which_its_thought_does(load):
    runtime, _ = load("llada")
    script(runtime, "123#45")
    closer = runtime.tokenizer.encode_text("#")
    settings = Settings(diffusion={"threshold": 0.9})
    request = GenerationRequest(PROMPT, settings, is_chat=True, reasoning=Reasoning(100, closer, closer))
    reply = Stream(runtime, PreparedGeneration(runtime, request)).reply()
    assert (reply.text, reply.usage.reasoning_tokens, reply.timings.forward_passes) == ("45", 4, 1)


def test_penalties_and_log_probabilities(load):
    _, model = load("llada")
    settings = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "diffusion": {"score": "leftmost"}}
    free = model.complete(PROMPT, top_logprobs=3, **settings)
    assert [entry.token_id for entry in free.logprobs] == free.token_ids
    assert all(len(entry.top) == 3 and entry.top[0].token_id == entry.token_id for entry in free.logprobs)
    assert all(entry.logprob == pytest.approx(entry.top[0].logprob, abs=1e-5) for entry in free.logprobs)
    penalised = model.complete(PROMPT, repetition_penalty=100, **settings)
    assert len(set(free.token_ids)) < len(set(penalised.token_ids)) == 24


@pytest.mark.parametrize("family", ["llada", "2.0"])
def test_more_effort_takes_more_passes_unless_a_rule_is_given(family, load):
    runtime, model = load(family)
    script(runtime, "0123456789" * 6, scattered)

    def passes(**settings):
        efforts = ("instant", "low", "medium", "high")
        return [model.complete(PROMPT, reasoning_effort=e, **settings).timings.forward_passes for e in efforts]

    by_effort = passes()
    assert by_effort == sorted(set(by_effort))
    assert len(set(passes(diffusion={"threshold": 0.6}))) == 1


def test_the_draft_is_the_canvas_that_the_model_is_shown(load):
    runtime, model = load("llada")
    segments, shown = script(runtime, "0123456789" * 2, scattered), []
    submit, mask = runtime.engine.submit, runtime.backend.architecture.diffusion.mask

    def watched(job):
        job.listener.planned = lambda: shown.append(
            job.decoder.tokens + [mask if place.token is None else place.token for place in job.decoder.draft()]
        )
        submit(job)

    runtime.engine.submit = watched
    model.complete(PROMPT, diffusion=EIGHTS)
    assert shown == [[row.token for row in segment.rows] for segment in segments]
    assert any(mask in canvas[:index] for canvas in shown for index, token in enumerate(canvas) if token != mask)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_frame_is_the_answer(family, load):
    _, model = load(family)
    settings = {"max_tokens": 30, "seed": 4, "ignore_eos": True, "diffusion": EIGHTS}
    frames = [chunk.frame for chunk in model.stream(PROMPT, diffusing=True, **settings) if chunk.frame]
    assert frames[-1].text == model.complete(PROMPT, **settings).text


@pytest.mark.parametrize("score", ["confidence", "margin", "entropy", "random", "leftmost"])
def test_a_count_of_steps_is_kept_under_each_score(score, load):
    _, model = load("llada")
    asked = {"score": score, "canvas_length": 20, "block_length": 10, "steps_per_block": 3}
    reply = model.complete(PROMPT, seed=0, ignore_eos=True, diffusion=asked)
    assert (len(reply.token_ids), reply.finish_reason, reply.timings.forward_passes) == (20, "length", 6)


def test_an_entropy_bound_commits_places_until_it_is_spent(load):
    assert within_entropy([0.5, 0.01, 0.2, 0.05], bound=0.1) == [1, 3, 2]
    assert within_entropy([3.0, 2.0], bound=0.1) == [1]
    runtime, model = load("llada")
    script(runtime, "0123456789" * 2)  # each place has an entropy of 0.1
    asked = {"entropy_bound": 0.35, "canvas_length": 20, "block_length": 20}
    assert model.complete(PROMPT, diffusion=asked).timings.forward_passes == 5


@pytest.mark.parametrize("schedule", ["even", "rounded", "floored"])
def test_every_schedule_fills_its_block_within_its_steps(schedule):
    for places in range(1, 40):
        for steps in range(1, 45):
            shares = counts(schedule, places, steps)
            assert (sum(shares), min(shares) > 0, len(shares) <= steps) == (places, True, True)


@pytest.mark.parametrize(
    ("family", "asked"),
    [
        ("llada", {"cache": "exact"}),
        ("llada", {"canvas_length": 100_000}),
        ("llada", {"editing_threshold": 0.5}),
        ("llada", {"grid": "prompt_start"}),
        ("llada", {"threshold": 0.9, "steps_per_block": 4}),
        ("llada", {"treshold": 0.9}),
        *(("llada", {"threshold": bad}) for bad in (-0.1, 1.5, "0.9", True, math.nan, [0.9])),
        *(("llada", {"block_length": bad}) for bad in (0, 2.5, 10**30)),
        ("llada", {"score": ["margin"]}),
        ("sdar", {"cache": "dual"}),
        ("sdar", {"canvas_length": 24}),
        ("sdar", {"sub_block_length": 5}),
        ("2.0", {"editing_steps": 2}),
        ("nemotron-diffusion", {"cache": "prefix"}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(family, asked, load):
    with pytest.raises(RequestError, match=rf"diffusion\.{list(asked)[-1]} ") as refusal:
        load(family)[1].complete(PROMPT, diffusion=asked)
    assert refusal.value.param == "diffusion"

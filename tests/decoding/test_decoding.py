"""Verified decoding equals plain decoding, and plain decoding equals transformers."""

import random

import pytest
import torch
import transformers

from tests.support import fidelity, tiny
from unmask.backends.cost import PassCost
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget, GenerationParams
from unmask.decoding.speculative.denoiser import DenoiserDrafter
from unmask.decoding.speculative.drafter import DraftRequest, DraftState
from unmask.decoding.speculative.lookup import Lookup
from unmask.model import Model

PROMPTS = [tiny.tokens(count, seed=count) for count in (1, 31, 33, 150)]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_greedy_answers_are_those_of_transformers(backend, decoding, model_folder, denoiser_folder, open_runtime):
    model = Model(open_runtime(backend=backend, weights="float32", decoding=decoding, denoiser=denoiser_folder))
    streams = [model.stream(prompt, max_tokens=50, temperature=0) for prompt in PROMPTS]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    for prompt, stream in zip(PROMPTS, streams, strict=True):
        wanted = reference.generate(torch.tensor([prompt]), max_new_tokens=50, do_sample=False)
        assert stream.reply().token_ids == wanted[0, len(prompt) :].tolist()


@pytest.mark.parametrize("weights", ["int8", "float32"])
@pytest.mark.parametrize("with_denoiser", [False, True])
def test_verified_equals_plain_in_tokens_and_logit_bits(weights, with_denoiser, denoiser_folder, open_runtime):
    runtime = open_runtime(weights=weights, denoiser=denoiser_folder if with_denoiser else "none")
    assert fidelity.exactness(runtime, PROMPTS, max_tokens=80) == {"answers": 32, "identical": 32}


class Oracle:
    """A denoiser that knows the answer, and hides it among decoys so that accepted paths zigzag through the tree."""

    hidden_layers, block = (0,), 6

    def __init__(self, text):
        self.text, self.random = text, random.Random(0)

    def observe(self, pages, start, states, following):
        assert list(following) == self.text[start + 1 : start + 1 + len(states)]
        return states[-1]

    def denoise(self, pages, start, hidden_state, noisy, match):
        return range(start + 1, start + 1 + self.block)

    def refine(self, slot, memories, tokens, guesses):
        truth = self.text[slot]
        shares = [self.random.sample([0.55, 0.4], 2) for _ in tokens]
        return [0] * len(tokens), [{truth: a, (truth + 1) % tiny.VOCABULARY: b} for a, b in shares]

    def copy_page(self, *_):
        pass

    empty_pages = copy_page


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_good_drafts_save_passes_and_change_nothing(backend, temperature, open_runtime):
    runtime = open_runtime(backend=backend, denoiser="none")
    settings = {"max_tokens": 120, "temperature": temperature, "top_k": 40, "ignore_eos": True}
    plain = Model(runtime).complete(PROMPTS[1], decoding="plain", seed=0, **settings)
    if backend == "native":
        plain_bits = fidelity.traces(runtime, PROMPTS[1:2], False, decoding="plain", **settings)
    runtime.engine.drafter = DenoiserDrafter(Oracle(PROMPTS[1] + plain.token_ids), "oracle")
    verified = Model(runtime).complete(PROMPTS[1], seed=0, **settings)

    assert (verified.token_ids, verified.text) == (plain.token_ids, plain.text)
    assert plain.timings.forward_passes == 119
    assert verified.timings.forward_passes < 80
    if backend == "native":
        assert fidelity.traces(runtime, PROMPTS[1:2], False, **settings) == plain_bits


def test_a_denoiser_rests_while_it_fails_and_returns_when_it_is_right_again(open_runtime):
    runtime, settings = open_runtime(denoiser="none"), {"max_tokens": 200, "temperature": 2, "ignore_eos": True}
    plain = Model(runtime).complete(PROMPTS[1], decoding="plain", seed=0, **settings).token_ids
    oracle = Oracle(PROMPTS[1] + plain)
    runtime.engine.drafter = DenoiserDrafter(oracle, "oracle")
    turn, asked = len(PROMPTS[1]) + 100, []

    def refine(slot, memories, tokens, guesses):
        if memories is None:
            asked.append(slot)
        return [0] * len(tokens), [{(oracle.text[slot] + 2 * (slot < turn)) % tiny.VOCABULARY: 0.99}] * len(tokens)

    oracle.refine = refine
    verified = Model(runtime).complete(PROMPTS[1], seed=0, **settings)
    assert verified.token_ids == plain
    assert 15 < sum(slot < turn for slot in asked) < 40
    assert verified.timings.forward_passes < 175


@pytest.mark.parametrize("shared", [10, 32, 33, 64, 150])
def test_a_reused_prefix_brings_the_denoisers_keys_along(shared, denoiser_folder, open_runtime):
    """A fault here would leave the text right, so the drafts themselves are compared."""

    def drafts(runtime):
        rows, run = [], runtime.backend.run
        runtime.backend.run = lambda segments: rows.append(segments[0].rows) or run(segments)
        reply = Model(runtime).complete(PROMPTS[3], max_tokens=40, temperature=0, ignore_eos=True)
        return rows[-reply.timings.forward_passes :], reply.usage.cached_tokens

    warm = open_runtime(denoiser=denoiser_folder)
    for decoding in ("plain", "verified"):
        Model(warm).complete(PROMPTS[3][:shared], max_tokens=1, temperature=0, decoding=decoding)
    cold_drafts, _ = drafts(open_runtime(denoiser=denoiser_folder))
    assert drafts(warm) == (cold_drafts, shared - 1)
    assert max(map(len, cold_drafts)) > 2


def test_a_seed_repeats_an_answer_and_no_seed_does_not(open_runtime):
    model = Model(open_runtime())
    answers = [
        tuple(model.complete([9], max_tokens=20, ignore_eos=True, seed=s).token_ids) for s in (1, 1, 2, None, None)
    ]
    assert answers[0] == answers[1]
    assert len(set(answers)) == 4


def draft(text, sharing=1, depth_limit=100, drafter=None):
    cost = PassCost(row=1 / 16, slot=0, row_slot=0)
    budget = Budget(32, lambda rows: cost(rows * sharing, 0))
    state = drafter or DraftState(GenerationParams(text, 0), text)
    return [node.token for node in state.grow(DraftRequest(state, [], budget, Constraint(), depth_limit))]


def test_drafts_are_long_when_copying_and_shrink_when_unsure_or_under_load():
    copying = [*range(100), *range(40)]
    chain = draft(copying)
    assert len(chain) >= 12
    assert chain == list(range(39, 39 + len(chain)))
    assert draft(copying, depth_limit=3) == [39, 40, 41, 42]
    assert len(draft(copying, sharing=64)) < 4
    assert draft(list(range(50))) == [49]


def test_a_few_wrong_guesses_do_not_cut_a_later_copy_short():
    text = [*range(100)]
    drafter = DraftState(GenerationParams(text, 0), text)
    for start in (50, 60, 70):
        text += range(start, start + 4)
        assert draft(text, drafter=drafter)[1] == start + 4
        drafter.update([200 + start])
        text.append(200 + start)
    text += range(40)
    assert len(draft(text, drafter=drafter)) >= 12


@pytest.mark.parametrize("seed", range(20))
def test_lookup_finds_the_longest_earlier_match(seed):
    draw = random.Random(seed)
    text = [draw.randrange(4) for _ in range(40)]
    lookup = Lookup(text)
    for length in range(1, len(text) + 1, draw.randint(1, 3)):
        lookup.advance(length)
        found = [
            (n, end)
            for end in range(length)
            for n in range(1, end + 1)
            if text[end - n : end] == text[length - n : length]
        ]
        longest, end = max(found, default=(0, length))
        assert lookup.continuation(3) == (text[end:length][:3], longest)

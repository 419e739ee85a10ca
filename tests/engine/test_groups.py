"""Windows and recurrent states under the engine: drafts, reuse, pauses and their bounds."""

import functools
import itertools
import random

import numpy as np
import pytest

from tests.engine.test_engine import Stepper
from tests.frontend.test_decisions import QUESTIONS, STATE, scored_alone
from tests.support import tiny
from tests.support.fidelity import traces
from tests.support.layered import FAMILIES, write_family
from unmask.backends import choose
from unmask.backends.interface import MAX_SLICE, pages_for
from unmask.backends.shelf import Shelf
from unmask.decoding.speculative.drafter import Drafter
from unmask.decoding.speculative.tree import Node
from unmask.model import Model

BOUNDED = ["gemma 4, small", "qwen 3.5"]
SETTINGS = {"max_tokens": 45, "temperature": 0.8, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def written(family):
        longer = {} if "ministral 3" in family else {"max_position_embeddings": 4096}
        write_family(folder := tmp_path_factory.mktemp("layered"), family, **longer)
        return folder

    return written


class PartlyRight(Drafter):
    """Knows the answers. It drafts a few tokens of them, each behind a wrong sibling, and then goes astray."""

    def __init__(self, texts):
        self._texts, self._draw = texts, random.Random(0)

    def propose(self, requests):
        return [self._tree(request) for request in requests]

    def _tree(self, request):
        tokens = request.state.tokens
        text = next(text for text in self._texts if text[: len(tokens)] == tokens)
        tree = [parent := Node(tokens[-1], request.constraint)]
        right = text[len(tokens) :][: self._draw.randrange(5)]
        for token in [*right, 7][: request.max_depth]:
            siblings = [token ^ 1 if token < tiny.VOCABULARY - 1 else 9, token][self._draw.randrange(2) :]
            tree += [Node(own, request.constraint, parent) for own in siblings]
            parent = tree[-1]
        return tree


def held(runtime):
    return sum(group.shelf.held for group in runtime.engine.groups)


@pytest.mark.parametrize("family", FAMILIES)
def test_verified_has_plains_bits_batched_with_reuse_and_after_a_pause(family, folder_of, open_runtime, monkeypatch):
    prompts = [tiny.tokens(75) + tiny.tokens(3 + 9 * seed, seed + 1) for seed in range(4)]
    wanted = traces(open_runtime(folder_of(family)), prompts, False, decoding="plain", cache_prompt=False, **SETTINGS)

    runtime = open_runtime(folder_of(family), threads=1)
    runtime.engine.drafter = PartlyRight([prompt + answer for prompt, (answer, _) in zip(prompts, wanted, strict=True)])
    for batched in (False, True):
        assert traces(runtime, prompts, batched, decoding="verified", **SETTINGS) == wanted
    load = runtime.engine.load()
    assert load.cached_tokens >= 4 * 64
    assert load.passes < load.settled_tokens / 2
    assert held(runtime) == 0

    grow, tries = runtime.engine.pool.grow, itertools.count()

    def now_and_then_refused(pages, count):
        is_running = any(request.pages is pages for request in runtime.engine._scheduler.running)
        return not (is_running and next(tries) % 13 == 12) and grow(pages, count)

    monkeypatch.setattr(runtime.engine.pool, "grow", now_and_then_refused)
    for reuse in (False, True):
        assert traces(runtime, prompts, True, decoding="verified", cache_prompt=reuse, **SETTINGS) == wanted
    assert runtime.engine.load().preemptions > 4
    assert held(runtime) == 0


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", BOUNDED)
def test_a_text_goes_on_from_an_answers_end_a_prompts_end_or_a_shared_start(family, backend, folder_of, open_runtime):
    model = Model(open_runtime(folder_of(family), backend=backend, weights="float32", threads=1))
    settings = SETTINGS | {"seed": 1, "max_tokens": 70}

    def reused(prompt):
        warm, cold = (
            model.complete(prompt, cache_prompt=reuse, **settings | {"max_tokens": 5}) for reuse in (True, False)
        )
        assert warm.token_ids == cold.token_ids
        return warm.usage.cached_tokens

    prompt = tiny.tokens(210)
    answer = model.complete(prompt, **settings).token_ids
    assert reused([*prompt, *answer, 5, 6]) == 279
    assert reused([*prompt[:-3], *tiny.tokens(50, seed=1)]) == 192
    # A recurrent layer has no snapshot where texts part until it has seen them do so.
    shared = [reused(prompt[:100] + tiny.tokens(60, seed)) for seed in (2, 3)]
    assert shared == [0 if "qwen" in family else 96, 96]


def test_requests_with_one_prompt_wait_for_its_snapshot(folder_of, open_runtime):
    runtime = open_runtime(folder_of("qwen 3.5"))
    stepper = Stepper(runtime)
    streams = [Model(runtime).stream(tiny.tokens(210), max_tokens=2) for _ in range(3)]
    stepper.free()
    assert [stream.reply().usage.cached_tokens for stream in streams] == [0, 192, 192]


@pytest.mark.parametrize("family", BOUNDED)
def test_a_crowd_takes_turns_at_a_small_cache_and_changes_no_answer(family, folder_of, open_runtime, monkeypatch):
    draw = random.Random(0)
    prompts = [tiny.tokens(draw.randint(1, 300)) + tiny.tokens(draw.randint(1, 60), seed) for seed in range(14)]
    model = Model(open_runtime(folder_of(family), decoding="plain"))
    wanted = [model.complete(prompt, seed=1, cache_prompt=False, **SETTINGS).token_ids for prompt in prompts]

    monkeypatch.setattr(choose, "_MAX_CONTEXTS", 2)
    runtime = open_runtime(folder_of(family), context=416)
    stepper = Stepper(runtime)
    streams = [Model(runtime).stream(prompt, seed=1, **SETTINGS) for prompt in prompts]
    for _ in range(5):
        stepper.step()
    streams.pop(0).close()
    stepper.free()
    assert [stream.reply().token_ids for stream in streams] == wanted[1:]
    assert 1 < max(map(len, stepper.passes)) < 14
    assert held(runtime) == 0


def test_a_batch_that_fails_after_its_layers_is_run_again_from_the_same_states(folder_of, open_runtime, monkeypatch):
    runtime, prompts = open_runtime(folder_of("qwen 3.5")), [tiny.tokens(20, seed) for seed in range(3)]
    wanted = traces(runtime, prompts, False, cache_prompt=False, **SETTINGS)
    run, failures = runtime.backend.run, []

    def failing_in_company(segments):
        outputs = run(segments)
        if len(segments) > 1:
            failures.append(segments)
            raise RuntimeError("too late")
        return outputs

    monkeypatch.setattr(runtime.backend, "run", failing_in_company)
    assert traces(runtime, prompts, True, **SETTINGS) == wanted
    assert failures


@pytest.mark.parametrize("family", [*BOUNDED, "mistral"])
def test_a_long_text_holds_a_bounded_share(family, folder_of, open_runtime, monkeypatch):
    runtime, most = open_runtime(folder_of(family)), []
    run = runtime.backend.run
    monkeypatch.setattr(runtime.backend, "run", lambda segments: most.append(held(runtime)) or run(segments))
    Model(runtime).complete(tiny.tokens(2000), max_tokens=100, ignore_eos=True)
    assert 2 <= max(most) <= (2 if "qwen" in family else pages_for(40 + MAX_SLICE) + 2)
    assert most[-1] <= 5


@pytest.mark.parametrize("family", BOUNDED)
def test_labels_are_scored_as_they_are_alone(family, folder_of, open_runtime):
    runtime = open_runtime(folder_of(family), weights="float32", threads=1)
    decided = Model(runtime).decide(STATE, QUESTIONS).decisions
    wanted = scored_alone(runtime, QUESTIONS["anger"])
    assert decided["anger"].probabilities == pytest.approx({k: np.exp(v) for k, v in wanted.items()}, rel=3e-3)


@pytest.mark.parametrize("seed", range(10))
def test_a_shelf_finds_what_was_offered_and_keeps_within_its_limit(seed):
    draw, shelf, contents, holding = random.Random(seed), Shelf(8, 3), {}, []
    for _ in range(300):
        key = bytes([draw.randrange(12)])
        if key in shelf:
            holding.append(shelf.find(key))
            assert contents[holding[-1]] == key
        elif shelf.held < 8:
            holding.append(block := shelf.take())
            assert holding.count(block) == 1
            contents[block] = key
            if draw.random() < 0.7:
                shelf.offer(key, block)
        while holding and draw.random() < 0.5:
            shelf.release(holding.pop(draw.randrange(len(holding))))
        for block in shelf.shrink(kept=1):
            contents.pop(block)
        assert len(contents) <= shelf.held + 3 + 1

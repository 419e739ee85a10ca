"""What the prefix cache lets one request learn about another."""

import pytest

from tests.support import tiny
from tests.support.operating import in_process
from unmask.backends.interface import PAGE
from unmask.backends.pages import PagePool
from unmask.model import Model
from unmask.server.http.auth import Auth

DIGITS = range(100, 110)


@pytest.fixture
def model(open_runtime):
    return Model(open_runtime(threads=1))


def cached(model, prompt, **settings):
    return model.complete(prompt, **{"max_tokens": 1} | settings).usage.cached_tokens


def test_a_guess_shows_only_if_it_is_right_to_the_end_of_a_page(model):
    for offset in range(1, 2 * PAGE + 4):
        before = [offset + 2, *tiny.tokens(offset - 1)]
        code = [103, 107, 101, 105]
        model.complete([*before, *code, 9, 9], max_tokens=3)
        for known in range(len(code)):
            seen = [cached(model, [*before, *code[:known], digit, 8]) for digit in DIGITS]
            ends_a_page = (offset + known) % PAGE == 0  # a page is known by its tokens and the next one
            assert len(set(seen)) == 1 + ends_a_page, (offset, known)


def test_knowing_a_prompt_reveals_nothing_of_its_answer(model):
    prompt = tiny.tokens(5)
    answer = model.complete(prompt, max_tokens=12, seed=1, ignore_eos=True).token_ids
    assert [cached(model, [*prompt, *answer[:known], 0]) for known in range(12)] == [4] * 12


def test_a_conversation_reuses_its_last_prompt_even_if_the_answer_is_spelt_otherwise(model):
    prompt = tiny.tokens(70)
    answer = model.complete(prompt, max_tokens=10, seed=1, ignore_eos=True).token_ids
    assert cached(model, [*prompt, *answer, 5]) == 79
    assert cached(model, [*prompt, 0, *answer]) == 69


def test_salts_keep_caches_apart_and_an_uncached_prompt_is_not_stored(model):
    prompt = tiny.tokens(70)
    assert [cached(model, prompt, cache_salt=salt) for salt in ("a", "b", None, "a", None)] == [0, 0, 0, 69, 69]
    secret = tiny.tokens(70, seed=1)
    assert [cached(model, secret, cache_prompt=keep) for keep in (False, True, False, True)] == [0, 0, 0, 69]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/fim/completions"])
def test_keys_keep_caches_apart_whatever_salt_is_sent(route, open_runtime):
    text = "The code is 4711. " * 5
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    with in_process(open_runtime(threads=1), Auth(["one", "two"])) as http:

        def reused(key, **more):
            reply = http.post(route, json=body | more | {"max_tokens": 1}, headers={"x-api-key": key})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [reused("one"), reused("two"), reused("one")] == [False, False, True]
        assert [reused(key, cache_salt="salt") for key in ("one", "two", "two")] == [False, False, True]


def test_kinds_that_hold_no_page_leave_nothing_behind():
    pool = PagePool(100, 4, lambda source, target: None)
    for salt in range(1000):
        pages = []
        assert pool.reuse(str(salt), [7] * 40, pages) == pool.known(f"other {salt}", [7] * 40) == 0
        pool.grow(pages, 2)
        pool.remember(str(salt), [7] * 40, pages)
        pool.release(pages)
    assert len(pool._roots) <= pool.resident <= 6

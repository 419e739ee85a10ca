"""Real weights. These run once the small model has been downloaded, as by `.ci/run`."""

import pytest

from tests.support import downloaded, fidelity
from unmask.frontend.runtime import Options, Runtime
from unmask.loading.download import SMALL_MODEL
from unmask.model import Model

pytestmark = downloaded.needs(SMALL_MODEL)
QUESTIONS = [
    "Write a Python function that counts the lines of a text file.",
    "A box holds 6 rows of 7 eggs, and 5 are broken. How many are whole? Show your steps.",
]


@pytest.fixture(scope="module")
def runtime():
    runtime = Runtime(SMALL_MODEL, Options(backend="native"))
    yield runtime
    runtime.close()


@pytest.fixture(scope="module")
def prompts(runtime):
    return [runtime.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]


def test_it_answers(runtime):
    reply = Model(runtime).chat("What is 2 + 2?", temperature=0)
    assert ("4" in reply.text, reply.finish_reason) == (True, "stop")


def test_the_bundled_denoiser_is_found_and_saves_passes_with_or_without_reuse(runtime):
    cold, warm = (Model(runtime).chat(QUESTIONS[0], temperature=0, max_tokens=128) for _ in range(2))
    assert warm.usage.cached_tokens == warm.usage.prompt_tokens - 1
    assert warm.tokens_per_pass == cold.tokens_per_pass > 2


def test_verified_equals_plain_in_tokens_and_logit_bits(runtime, prompts):
    assert fidelity.exactness(runtime, prompts, max_tokens=24) == {"answers": 16, "identical": 16}


def test_int8_agrees_with_float32_transformers(runtime, prompts):
    answers = [Model(runtime).complete(p, temperature=0, max_tokens=200, ignore_eos=True).token_ids for p in prompts]
    counts = fidelity.agreement(runtime.checkpoint.folder, list(zip(prompts, answers, strict=True)))
    assert counts["same"] > 0.95 * counts["tokens"]  # 400 tokens allow no tighter bound; `make bench` has the figure

"""Reasoning in a channel of its own, and what switches it on."""

import pytest

from tests.support import tiny
from tests.support.scripted import speak, with_template
from unmask.model import Model

# It thinks when asked to, and otherwise closes an empty thought for the model, as SmolLM3's does.
SWITCHED = (
    tiny.TEMPLATE + "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% if '/no_think' in system or not (enable_thinking or '/think' in system) %}<think>\n\n</think>\n{% endif %}"
)
SCRIPT = "<think>\nOne 🌍, two.\n</think>\n\nThree."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("thinks"), SWITCHED, words=["<think>", "</think>"])


def conversation(system):
    return [{"role": "system", "content": system}, {"role": "user", "content": "?"}]


@pytest.mark.parametrize(
    ("system", "settings"),
    [
        ("", {"reasoning_effort": "low"}),
        ("", {"reasoning": {"effort": "low"}}),
        ("", {"chat_template_kwargs": {"enable_thinking": True}}),
        ("", {"thinking": {"type": "enabled"}}),
        ("/think", {}),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(system, settings, folder, open_runtime):
    runtime = open_runtime(folder)
    speak(runtime, SCRIPT)
    stream = Model(runtime).stream(conversation(system), temperature=0, stop="two", **settings)
    chunks, reply = list(stream), stream.reply()
    assert (reply.reasoning_content, reply.text) == ("One 🌍, two.", "Three.")
    assert (reply.reasoning_finish_reason, reply.warning) == ("stop", None)
    assert "".join(chunk.reasoning_content for chunk in chunks) == reply.reasoning_content
    assert not any(chunk.reasoning_content and chunk.text for chunk in chunks)


@pytest.mark.parametrize(
    ("system", "settings"),
    [
        ("", {}),
        ("/no_think", {"reasoning_effort": "high"}),
        ("", {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_it_thinks_only_when_asked(system, settings, folder, open_runtime):
    runtime = open_runtime(folder)
    speak(runtime, "Three.")
    reply = Model(runtime).chat(conversation(system), temperature=0, **settings)
    assert (reply.text, reply.usage.reasoning_tokens, reply.reasoning_finish_reason) == ("Three.", 0, None)


@pytest.mark.parametrize("budget", [{"max_tokens": 24}, {"thinking_token_budget": 9, "max_tokens": 100}])
def test_a_spent_budget_is_reported(budget, folder, open_runtime):
    runtime = open_runtime(folder)
    speak(runtime, "<think>abcdefghijklmnopq")
    reply = Model(runtime).chat("?", reasoning_effort="low", temperature=0, **budget)
    assert (reply.reasoning_content, reply.reasoning_finish_reason) == ("abcdefgh", "length")
    assert "ran out of its budget" in reply.warning


def test_a_models_own_sampling_fills_in_what_a_request_leaves_open(model_copy, open_runtime):
    def answer(**settings):
        return Model(open_runtime(model_copy)).chat("?", seed=1, max_tokens=30, ignore_eos=True, **settings).token_ids

    usual, theirs = answer(), answer(temperature=1.9, top_k=5)
    assert usual == answer(temperature=0.75) != theirs
    tiny.edit_json(model_copy / "generation_config.json", temperature=1.9, top_k=5, top_p=7)
    assert (answer(), answer(temperature=0.75, top_k=0)) == (theirs, usual)

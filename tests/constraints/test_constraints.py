"""Reasoning, penalties, log-probabilities and frames, from the Python API."""

import random

import jsonschema
import pytest
import torch
import transformers

import unmask
from tests.support import tiny
from tests.support.scripted import calls_of, speak, tool, with_template
from unmask.decoding.speculative.drafter import DraftState
from unmask.frontend.deltas import chunk_of
from unmask.model import Model

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}
SWITCHED = tiny.TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def test_tools_and_reasoning_work_together_in_every_decoding(model):
    tools = [tool("paint", **SCHEMA["properties"])]
    settings = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    reply = model.chat("?", reasoning_effort="low", **settings)
    [(name, arguments)] = calls_of(reply)
    jsonschema.validate(arguments, SCHEMA)
    assert (name, reply.text, reply.finish_reason) == ("paint", "", "tool_calls")
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens


@pytest.mark.parametrize("seed", range(12))
def test_where_blocks_end_changes_nothing(seed, roomy, open_runtime, monkeypatch):
    """A right prediction lets drafts run on, and a random limit cuts them anywhere."""
    draw, runtime = random.Random(seed), open_runtime(roomy)
    call = '<tool_call>[{"name": "f", "arguments": {"x": "🌍"}}, {"name": "f", "arguments": {"x": ""}}]</tool_call>'
    said = "".join(draw.choices(["한", "ab ", "<tool", "\n", "🌍", "7"], k=12)) + call
    speak(runtime, said)
    settings = {
        "tools": [tool("f", x={"type": "string"})],
        "stop": draw.choice([[], ["7ab"], ["\n한"]]),
        "max_tokens": draw.choice([25, 400, 400]),
        "presence_penalty": draw.choice([0, 1]),
        "logprobs": True,
        "seed": seed,
    }

    def outcome(**more):
        reply = Model(runtime).chat("?", **settings, **more)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return (reply.text, calls, reply.finish_reason, reply.token_ids, reply.logprobs), reply.timings.forward_passes

    wanted, plain_passes = outcome(decoding="plain")
    real = DraftState.grow
    monkeypatch.setattr(DraftState, "grow", lambda *args: real(*args)[: draw.randint(2, 12)])
    got, passes = outcome(prediction={"type": "content", "content": said})
    assert got == wanted
    assert passes < plain_passes or plain_passes < 3


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("thinker"), SWITCHED, words=["<think>", "</think>"])


def test_a_models_own_thinking_is_counted_and_kept_out(thinker, open_runtime):
    model = Model(runtime := open_runtime(thinker))
    speak(runtime, "<think>hmm</think>\n\nYes.")
    reply = model.chat("?", temperature=0)
    assert (reply.text, reply.usage.reasoning_tokens, reply.usage.completion_tokens) == ("Yes.", 7, 12)
    assert model.chat("?", temperature=0, guided_choice=["Yes.", "No."]).usage.reasoning_tokens == 7

    prompts = speak(runtime, "Yes.")
    for effort in (None, "instant"):
        reply = model.chat("?", temperature=0, reasoning_effort=effort)
        assert (reply.text, reply.usage.reasoning_tokens) == ("Yes.", 0)
    assert runtime.tokenizer.decode(prompts[-1]).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("effort", "max_tokens", "thought"), [("low", 2000, 512 + 3), ("high", 200, 100), (None, 20, 10)]
)
def test_thinking_leaves_room_for_the_answer(effort, max_tokens, thought, thinker, open_runtime):
    speak(runtime := open_runtime(thinker), "<think>" + "z" * (thought + 4))
    reply = Model(runtime).chat("?", temperature=0, reasoning_effort=effort, max_tokens=max_tokens)
    assert (reply.usage.reasoning_tokens, reply.text, reply.finish_reason) == (thought, "zzzzz", "stop")


def test_a_scratchpad_grows_with_effort_and_needs_asking_for(roomy, open_runtime):
    model = Model(open_runtime(roomy))
    settings = {"guided_choice": ["a", "b"], "logit_bias": {tiny.END: -100}, "seed": 0}
    replies = [model.chat("?", reasoning_effort=e, **settings) for e in (None, "none", "low", "medium", "xhigh")]
    thought = [reply.usage.reasoning_tokens for reply in replies]
    assert thought[0] == thought[1] == 0 < thought[2] < thought[3] < thought[4]
    assert {reply.text for reply in replies} <= {"a", "b"}

    cramped = model.chat("?", reasoning_effort="high", max_tokens=20, **settings)
    assert (cramped.usage.reasoning_tokens, cramped.finish_reason) == (0, "stop")
    assert "reasoning_effort" in cramped.warning
    assert model.chat("?", reasoning_effort="low", reasoning_summary=True, **settings).reasoning_summary


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_log_probabilities_and_penalties_are_those_of_a_plain_reference(backend, model_folder, open_runtime):
    model, prompt = Model(open_runtime(backend=backend, weights="float32")), tiny.tokens(140)
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.3, "logit_bias": {"9": 3}}
    settings = {"max_tokens": 30, "temperature": 0, "ignore_eos": True, "top_logprobs": 2}
    model.complete(prompt, **settings)  # a cached prompt must be scored all the same
    reply = model.complete(prompt, echo=True, **settings, **penalties)

    text = prompt + reply.token_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(model_folder)(torch.tensor([text])).logits[0].detach()
    for at in range(len(prompt), len(text)):
        own, seen = logits[at - 1], list(set(text[:at]))
        own[seen] = torch.where(own[seen] > 0, own[seen] / 1.3, own[seen] * 1.3)
        counts = torch.bincount(torch.tensor(text[len(prompt) : at], dtype=torch.long), minlength=len(own))
        own -= 0.5 * (counts > 0) + 0.25 * counts
        own[9] += 3
    wanted = logits[:-1].log_softmax(dim=1)
    first, *scored = [*reply.prompt_logprobs, *reply.logprobs]
    assert (first.token_id, first.logprob) == (prompt[0], None)
    assert [entry.logprob for entry in scored] == pytest.approx(wanted[range(len(scored)), text[1:]].tolist(), abs=1e-3)
    assert [[other.token_id for other in entry.top] for entry in scored] == wanted.topk(2).indices.tolist()


def test_n_answers_differ_and_each_is_that_of_its_own_seed(model):
    reply = model.chat("?", n=3, seed=4, max_tokens=12, temperature=1.5)
    alone = [model.chat("?", seed=seed, max_tokens=12, temperature=1.5).token_ids for seed in (4, 5, 6)]
    assert [own.token_ids for own in (reply, *reply.others)] == alone
    assert len(set(map(tuple, alone))) == 3


def test_min_p_of_one_is_greedy(open_runtime):
    model = Model(open_runtime())
    assert (
        model.chat("?", min_p=1, temperature=2, max_tokens=20).text
        == model.chat("?", temperature=0, max_tokens=20).text
    )


def test_frames_show_the_true_state_and_end_in_the_plain_answer(model):
    settings = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "guided_regex": "[a-f]{50}"}
    wanted, places, progress = model.chat(HELLO, **settings).text, [], []
    for frame in (chunk.frame for chunk in model.stream(HELLO, diffusing=True, **settings) if chunk.frame):
        assert {place.state for place in places[: frame.first]} <= {"settled", "corrected"}
        places[frame.first :] = frame.tokens
        assert frame.text == "".join(place.text for place in places)
        assert wanted.startswith("".join(place.text for place in places[: frame.first]))
        progress.append(frame.progress)
    assert (frame.text, progress[-1], progress.count(1)) == (wanted, 1, 1)
    assert progress == sorted(progress)
    assert max(place.settled_in for place in places) <= frame.passes


def test_a_wrong_guess_is_shown_and_then_marked_as_corrected(roomy, open_runtime):
    runtime, frames = open_runtime(roomy), []
    speak(runtime, "abcdefghijk-mnop")
    submit = runtime.engine.submit

    def watched(job):  # takes each frame on the engine's thread, so that none is skipped
        planned = job.listener.planned
        job.listener.planned = lambda: (planned(), frames.append(chunk_of(job.listener.drain()).frame))
        submit(job)

    runtime.engine.submit = watched
    with Model(runtime).stream(HELLO, diffusing=True, temperature=0, prediction="abcdefghijk+mnop") as stream:
        frames += [chunk.frame for chunk in list(stream)]
    shown = {(place.text, place.state) for frame in frames if frame for place in frame.tokens}
    assert {("+", "drafted"), ("-", "corrected"), ("c", "drafted"), ("c", "settled")} <= shown


@pytest.mark.parametrize(
    ("param", "settings"),
    [
        ("structured_outputs", {"guided_regex": "(a"}),
        ("structured_outputs", {"guided_regex": "a" * 20000}),
        ("structured_outputs", {"guided_grammar": "start: missing"}),
        ("structured_outputs", {"guided_choice": []}),
        ("response_format", {"guided_choice": ["a"], **AS_JSON}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("logit_bias", {"logit_bias": {"259": 1}}),
        ("echo", {"echo": True}),
        ("reasoning_effort", {"reasoning_effort": "huge"}),
    ],
)
def test_bad_settings_are_refused_by_name(param, settings, open_runtime):
    with pytest.raises(unmask.RequestError) as raised:
        Model(open_runtime()).chat("?", **settings)
    assert raised.value.param == param

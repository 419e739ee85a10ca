"""Typed questions, held to what scoring each label as a prompt of its own gives."""

import json
import random

import inceptionai
import numpy as np
import pytest

import unmask
from tests.support.operating import Gate, eventually, in_process
from unmask.frontend import decisions
from unmask.model import Model

STATE = {"ticket": "My parcel is late. " * 8}
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?", "criteria": {"true": "It has not come"}},
    "team": {"type": "choice", "criteria": {"post": None, "post office": {"open": 9}, "pay": "Money", "é🌍": None}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["Calm", ["Cross"], "Furious"]},
    "only": {"type": "choice", "criteria": {"one": None}},
}


def scored_alone(runtime, question):
    """The reference: a whole causal pass for each label."""
    asked = decisions.DecisionRequest.model_validate({"state": STATE, "questions": {"q": question}})
    fork = decisions._fork(runtime, json.dumps(STATE), "q", asked.questions["q"])
    opening = runtime.tokenizer.decode(fork.prompt).rpartition("assistant\n")[2]
    scores = {}
    for ending in fork.endings:
        reply = Model(runtime).complete([*fork.prompt, *ending], echo=True, logprobs=True, max_tokens=1)
        label = json.loads(opening + runtime.tokenizer.decode(ending))["answer"]
        scores[label] = sum(entry.logprob for entry in reply.prompt_logprobs[-len(ending) :])
    total = np.logaddexp.reduce(list(scores.values()))
    return {label: score - total for label, score in scores.items()}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_labels_are_scored_whole_and_in_any_order(backend, open_runtime):
    runtime = open_runtime(backend=backend, weights="float32", threads=1)
    draw = random.Random(0)
    labels = sorted({"".join(draw.choices("ab", k=draw.randint(1, 9))) for _ in range(16)})
    many = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(labels)}
    shuffled = many | {"criteria": dict.fromkeys(draw.sample(labels, len(labels)))}
    questions = {"many": many, "late": QUESTIONS["late"], "anger": QUESTIONS["anger"], "shuffled": shuffled}

    decided = Model(runtime).decide(STATE, questions).decisions
    for name in ("many", "late", "anger"):
        logprobs = {label: np.log(own) for label, own in decided[name].probabilities.items()}
        assert logprobs == pytest.approx(scored_alone(runtime, questions[name]), abs=2e-3)
    assert decided["shuffled"].probabilities == pytest.approx(decided["many"].probabilities, abs=1e-4)


def test_the_state_is_read_once_even_with_no_prefix_cache(open_runtime):
    runtime = open_runtime(prefix_cache_mb=0, threads=1)
    rows, run = [], runtime.backend.run
    runtime.backend.run = lambda segments: rows.extend(row for own in segments for row in own.rows) or run(segments)
    reply = Model(runtime).decide("~" * 300, QUESTIONS)
    [tilde] = runtime.tokenizer.encode_text("~")
    assert (sum(row.token == tilde for row in rows), reply.usage.completion_tokens, reply.text) == (300, 0, "")


def test_a_later_request_reuses_the_state_and_decides_alike(open_runtime):
    model = Model(open_runtime(threads=1))
    first, second = (model.decide(STATE, QUESTIONS) for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens > 160) == (0, True)
    assert second.decisions["team"].probabilities == pytest.approx(first.decisions["team"].probabilities)


def test_mercurys_client(open_runtime):
    runtime = open_runtime(threads=1)
    with in_process(runtime) as http:
        client = inceptionai.Inception(base_url=str(http.base_url), api_key="unused", max_retries=0)
        reply = client.decisions.create(model="mercury-decide", state=STATE, questions=QUESTIONS)
        assert "decisions" in client.models.list().data[0].supported_endpoints
        with pytest.raises(inceptionai.UnprocessableEntityError) as raised:
            client.decisions.create(model="mercury-decide", state="?", questions={"a": {"type": "extract"}})
        assert raised.value.response.json()["detail"][0]["loc"] == ["body", "questions"]
        with pytest.raises(inceptionai.BadRequestError, match="maximum context length"):
            client.decisions.create(model="mercury-decide", state="a" * 600, questions=QUESTIONS)

    late, team, anger, only = reply.answers.values()
    assert late.noul == pytest.approx(Model(runtime).decide(STATE, QUESTIONS).decisions["late"].probabilities["yes"])
    assert team.probabilities.keys() == QUESTIONS["team"]["criteria"].keys()
    assert team.probabilities[team.choice] == team.confidence == max(team.probabilities.values())
    assert anger.legend == {"0": "Calm", "1": ["Cross"], "2": "Furious"}
    assert anger.score == pytest.approx(anger.probabilities["1"] + 2 * anger.probabilities["2"])
    assert (only.choice, only.confidence, reply.usage.output_tokens) == ("one", 1, 0)


def test_a_hang_up_drops_the_work(open_runtime):
    runtime = open_runtime(threads=1)
    gate = Gate(runtime)
    with in_process(runtime) as http:
        client = inceptionai.Inception(base_url=str(http.base_url), api_key="unused", max_retries=0, timeout=3)
        with pytest.raises(inceptionai.APITimeoutError):
            client.decisions.create(model="default", state=STATE, questions=QUESTIONS)
        eventually(lambda: gate.jobs[0].cancelled)
        gate.open()
        eventually(lambda: not runtime.engine.load().running)
    assert not gate.jobs[0].decoder.done


@pytest.mark.parametrize(
    ("questions", "said"),
    [
        ({}, "questions is invalid"),
        ({"a": {"type": "choice", "criteria": {}}}, r"questions\.a\.choice\.criteria is invalid"),
        ({"a": {"type": "score", "criteria": ["?"] * 11}}, "at most 10 items"),
        ({"a": {"type": "noul", "criteria": {"yes": "?"}}}, "criteria.yes is invalid"),
        ({"a": {"type": "choice", "criteria": {"a": None, "b" * 61: None}}}, r"questions\.a passes 60 tokens"),
        ({str(n): {"type": "noul"} for n in range(65)}, "at most 64 entries"),
    ],
)
def test_a_bad_question_is_named(questions, said, open_runtime):
    with pytest.raises(unmask.RequestError, match=said):
        Model(open_runtime(threads=1)).decide("?", questions)

"""Answers held to JSON, a regex, a choice or a grammar, from the Python API."""

import json
import re

import jsonschema
import pytest

import unmask
from tests.support import tiny
from tests.support.scripted import speak
from unmask.constraints.formats import grammar_violation
from unmask.constraints.grammar import Grammar
from unmask.model import Model

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}


def test_every_format_holds_in_every_decoding(model):
    def answers(**settings):
        reply = model.chat("?", n=3, seed=0, temperature=1.5, max_tokens=80, **settings)
        assert {own.finish_reason for own in (reply, *reply.others)} == {"stop"}
        return [own.text for own in (reply, *reply.others)]

    for text in answers(**AS_JSON, stop="e"):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(r"\d{3}/[a-c]", text) for text in answers(guided_regex=r"\d{3}/[a-c]"))
    assert set(answers(structured_outputs={"choice": ['"a"', "é", ""]})) <= {'"a"', "é", ""}
    assert set(answers(guided_grammar='root ::= "x" ("1" | "2")')) <= {"x1", "x2"}
    assert set(answers(structured_outputs={"grammar": 'start: "y" /[12]/'})) <= {"y1", "y2"}


def test_branches_of_a_draft_do_not_share_a_mask(open_runtime):
    """Both are in the same terminal at the same depth, yet only one may end there."""
    runtime, lark = open_runtime(), 'start: "a" WORD | "b" WORD "!"\nWORD: /x+/'
    root = Grammar(runtime.vocabulary, lark, "grammar").constraint({tiny.END})
    a, b, x = runtime.tokenizer.encode_text("abx")
    mark = runtime.tokenizer.token_id("!")
    ends = [root.after(first).after(x).after(x) for first in (a, b)]
    assert [(constraint.allows(tiny.END), constraint.allows(mark)) for constraint in ends] == [
        (True, False),
        (False, True),
    ]


def test_forced_tokens_cost_no_pass(open_runtime):
    model = Model(open_runtime(decoding="plain"))
    reply = model.complete("?", structured_outputs={"regex": "a{40}[bc]d{10}[ef]g{5}"})
    assert (len(reply.text), reply.finish_reason, reply.timings.forward_passes) == (57, "stop", 1)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "string"}, '"' + "la di " * 40),
        ({"type": "array"}, "[" + '{"a": "b"}, ' * 40),
        ({"type": "array", "maxItems": 1}, "[0." + "3" * 200),
    ],
    ids=["string", "array", "number"],
)
def test_json_that_repeats_itself_is_never_closed_for_the_model(schema, said, roomy, open_runtime):
    speak(runtime := open_runtime(roomy), said)
    reply = Model(runtime).complete("?", guided_json=schema, temperature=0, max_tokens=100)
    assert (reply.text, reply.finish_reason) == (said[:100], "length")


@pytest.mark.parametrize("value", [[False] * 20 + [True], 10**30])
def test_data_that_repeats_itself_comes_whole(value, roomy, open_runtime):
    speak(runtime := open_runtime(roomy), json.dumps({"v": value}))
    schema = {"properties": {"v": {"type": ["array", "integer"], "items": {"type": "boolean"}}}}
    reply = Model(runtime).complete("?", guided_json=schema, temperature=0)
    assert (json.loads(reply.text), reply.finish_reason) == ({"v": value}, "stop")


def test_a_grammar_that_would_overflow_the_stack_is_refused(open_runtime):
    def grammar(length):
        return "start: r0\n" + "".join(f'r{n}:"a" r{n + 1}\n' for n in range(length)) + f'r{length}: "b"'

    model = Model(open_runtime())
    assert model.complete("?", guided_grammar=grammar(1990), max_tokens=3).text == "aaa"
    with pytest.raises(unmask.RequestError, match="2,000 rules"):
        model.complete("?", guided_grammar=grammar(3900))


def test_a_custom_tools_input_is_checked_against_its_grammar():
    verdicts = [grammar_violation('start: "x" /[0-9]+/', text) for text in ("x12", "x", "x1y")]
    assert [verdict is None for verdict in verdicts] == [True, False, False]

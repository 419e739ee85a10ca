"""Whatever the grammar of a narrowed schema lets through is valid under the original."""

import json
import random

import jsonschema
import numpy as np
import pytest

import unmask
from tests.support import tiny
from unmask.backends.interface import LogitsRequest
from unmask.constraints.formats import format_of
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tokenizer import Tokenizer
from unmask.request import Settings, parse
from unmask.text.nesting import scan

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.fixture(scope="module")
def vocabulary(model_folder):
    return Vocabulary(Tokenizer(Checkpoint(model_folder)), tiny.VOCABULARY)


def compiled(vocabulary, schema):
    form = format_of(parse(Settings, {"structured_outputs": {"json": schema}}))
    return Grammar(vocabulary, form.lark, form.param, ""), form.warning


def samples(vocabulary, grammar, count):
    """Random walks through the grammar, which lean towards closing what is open."""
    draw = np.random.default_rng(0)
    spellings = [vocabulary.bytes_of(token) for token in range(tiny.VOCABULARY)]
    weights = np.array([40 if own in b'"]},' else 1 if own.isascii() else 0.01 for own in spellings], float)
    weights[tiny.END] = 40
    for _ in range(count):
        constraint, text = grammar.constraint({tiny.END}), b""
        while len(text) < 300:
            probabilities = weights * constraint.apply(LogitsRequest(0)).allowed
            token = int(draw.choice(len(probabilities), p=probabilities / probabilities.sum()))
            if (constraint := constraint.after(token)).finished:
                yield json.loads(text)
                break
            text += spellings[token]


def accepts(vocabulary, grammar, value):
    constraint = grammar.constraint({tiny.END})
    for token in [*vocabulary.tokenizer.encode_text(json.dumps(value)), tiny.END]:
        if not constraint.allows(token):
            return False
        constraint = constraint.after(token)
    return True


CAT, DOG = record(["kind"], kind={"const": "cat"}, lives=WHOLE), record(["kind"], kind={"const": "dog"}, bone=TEXT)
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
# A schema, the keyword that its warning names, and values that must stay possible.
CASES = [
    ({"oneOf": [CAT, DOG]}, None, [{"kind": "cat", "lives": 9}, {"kind": "dog", "bone": "x"}]),
    (record(a=TEXT, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf", [{"a": ""}, {"b": 1}]),
    ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, "uniqueItems", [[], [2]]),
    ({"type": "array", "items": WHOLE, "contains": {"const": 7}}, "contains", [[7, 1]]),
    ({"type": "string", "maxLength": 2, "not": {"enum": ["", "a", "a]"]}}, "not", ["b", "ab"]),
    (
        record(on={"type": "boolean"}, n=WHOLE)
        | {"if": {"properties": {"on": {"const": True}}}, "then": {"required": ["n"]}},
        "if",
        [{"on": False}, {"on": True, "n": 1}],
    ),
    (DRAFT_7 | record(a=TEXT, b=TEXT) | {"dependencies": {"a": ["b"]}}, None, [{}, {"a": "", "b": ""}, {"b": ""}]),
    ({"type": "object", "propertyNames": {"pattern": "^x[0-9]$"}, "additionalProperties": WHOLE}, None, [{"x1": 1}]),
    (record(a=TEXT, b=TEXT, c=TEXT) | {"minProperties": 2}, "minProperties", [{"a": "", "b": "", "c": ""}]),
    (DRAFT_4 | {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2}, None, [1, 2]),
    (DRAFT_7 | {"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}, None, [["a", 1]]),
    ({"type": "number", "minimum": 0, "maximum": 9.223372036854776e18}, None, [1.5]),
    ({"allOf": [record(a=TEXT), {"$ref": "#/$defs/b"}], "$defs": {"b": record(b=WHOLE)}}, None, [{"a": "", "b": 1}]),
    ({"allOf": [record(a=TEXT)], "unevaluatedProperties": False}, None, [{"a": ""}]),
    (record(next={"$ref": "#"}), None, [{"next": {"next": {}}}]),
    (record(a=TEXT) | {"additionalProperties": WHOLE}, None, [{"a": "", "other": 1}]),
    ({"anyOf": [WHOLE, {"type": "string", "pattern": "^(?!a)"}]}, "look-around", [1]),
    ({"type": "string", "format": "markdown"}, "markdown", ["a"]),
    ({"x-guidance": {"lenient": True}, "type": "array", "uniqueItems": True}, "uniqueItems", [[]]),
]


@pytest.mark.parametrize(("schema", "keyword", "possible"), CASES)
def test_narrowing_is_sound_is_named_and_keeps_the_properties(schema, keyword, possible, vocabulary):
    grammar, warning = compiled(vocabulary, schema)
    assert keyword in warning if keyword else warning is None
    assert [value for value in possible if not accepts(vocabulary, grammar, value)] == []
    values = list(samples(vocabulary, grammar, 20))
    assert values
    for value in values:
        jsonschema.validate(value, schema)


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1)

    leaves = [TEXT, WHOLE, {"type": "boolean"}, {"enum": ["a", "b", 1]}, {"const": True}, {"minimum": 5}, {}]
    if not depth:
        return draw.choice([*leaves, {"required": ["a"]}, {"maxLength": 1}])
    makers = [
        lambda: record(draw.sample("ab", draw.randint(0, 2)), a=inner(), b=inner()),
        lambda: {"type": "array", "items": inner(), "uniqueItems": draw.random() < 0.5},
        lambda: {draw.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: inner() | {"not": inner()},
        lambda: inner() | {"if": inner(), "then": inner(), "else": inner()},
        lambda: inner() | {draw.choice(["minProperties", "maxProperties"]): draw.randint(1, 2)},
        lambda: inner() | {"dependentRequired": {"a": ["b"]}},
    ]
    return draw.choice(makers)()


def test_random_schemas_are_refused_or_enforced(vocabulary):
    checked = 0
    for seed in range(100):
        schema = random_schema(random.Random(seed), 2 + seed % 2)
        try:
            grammar, _ = compiled(vocabulary, schema)
        except unmask.RequestError:
            continue
        for value in samples(vocabulary, grammar, 6):
            assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)
            checked += 1
    assert checked > 200


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(22)} | {"d22": record(a=TEXT)}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, r"\$ref"),
        ({"$ref": "#"}, "nested|enforced"),
        (record(a={"type": "string", "pattern": "^(?=a)"}), "pattern"),
        (record(a={"type": "array", "uniqueItems": True, "minItems": 2}), "uniqueItems"),
        (record(a={"type": "string", "not": {"pattern": "x"}}), "not"),
        ({"type": "dict"}, "unknown type dict"),
        ({"properties": []}, "malformed properties"),
        ({"required": [{}]}, "malformed required"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "cannot be enforced"),
        (nested(100), "nested"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, "too long"),
        ({"description": "a" * 300_000}, "larger"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, named, vocabulary):
    with pytest.raises(unmask.RequestError, match=named):
        compiled(vocabulary, schema)


@pytest.mark.parametrize("seed", range(20))
def test_the_end_of_a_value_is_found_however_its_text_is_cut(seed):
    draw = random.Random(seed)
    text = json.dumps({"".join(draw.choices('a"\\{}[]', k=5)): ["".join(draw.choices('"\\]', k=n))] for n in range(4)})
    nesting, at, end = "", 0, None
    while end is None:
        step = draw.randint(0, 4)
        nesting, end = scan(nesting, f'{text}}}"'[at : at + step])
        at += step if end is None else end
    assert at == len(text)

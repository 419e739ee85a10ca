"""The grammar never bars a value that the schema allows, and no invalid value passes both grammar and validation."""

import itertools
import json
import random
import threading

import numpy as np
import pytest
from llguidance import LLMatcher

import unmask
from tests.support.schema_values import BYTES, FORMATS, Values, acceptor, is_valid, spelt
from unmask.cancellation import Cancelled, run_cancellable
from unmask.constraints.formats import json_format
from unmask.constraints.schemas import limits
from unmask.text.nesting import scan

TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def form_of(schema):
    return json_format(schema, "response_format")


def walks(form, count):
    """Random texts of the grammar, which lean towards closing what is open."""
    draw = np.random.default_rng(0)
    weights = np.array([40 if byte in b'"]},' else 1 if byte < 128 else 0.01 for byte in range(256)])
    start = LLMatcher(BYTES, form.lark, log_level=0)
    for _ in range(count):
        matcher = start.deep_copy()
        text = bytearray()
        while len(text) < 200:
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=256, bitorder="little")
            allowed[255] = 0
            if matcher.is_accepting() and (not allowed.any() or draw.random() < 0.3):
                yield text.decode()
                break
            assert allowed.any(), f"{text} is a dead end"
            text.append(draw.choice(256, p=weights * allowed / (weights * allowed).sum()))
            matcher.consume_token(text[-1])


CAT = record(["kind"], kind={"const": "cat"}, lives=WHOLE)
DOG = record(["kind"], kind={"const": "dog"}, bone=TEXT)
# A schema, values that it allows, and values that the grammar itself bars.
ENFORCED = [
    ({"oneOf": [CAT, DOG]}, [{"lives": 9, "kind": "cat"}, {"kind": "dog"}], [{"kind": "cat", "bone": ""}]),
    (record(a=TEXT) | {"additionalProperties": True}, [{"z": [1], "a": "", "y": {}}], [{"a": 1}]),
    (record(a=TEXT) | {"additionalProperties": WHOLE}, [{"other": 1, "a": ""}], [{"other": ""}]),
    (record(a=TEXT), [{}, {"a": ""}], [{"other": ""}]),
    ({"type": "object"}, [{}, {"a": {"b": None}}], [[]]),
    (record(a=TEXT, b=TEXT, c=TEXT) | {"minProperties": 2}, [{"c": "", "b": ""}], [{"a": ""}]),
    (record("a", a=TEXT, b=TEXT, c=TEXT) | {"maxProperties": 2}, [{"c": "", "a": ""}], [dict.fromkeys("abc", "")]),
    (DRAFT_7 | record(a=TEXT, b=TEXT) | {"dependencies": {"a": ["b"]}}, [{"a": "", "b": ""}, {"b": ""}], [{"a": ""}]),
    (record(a=TEXT, b=TEXT) | {"dependentRequired": {"a": ["b"]}, "dependencies": {}}, [{"b": ""}], [{"a": ""}]),
    ({"propertyNames": {"pattern": "^x[0-9]$"}, "additionalProperties": WHOLE}, [{"x1": 1}], [{"y": 1}]),
    ({"patternProperties": {"^x": WHOLE}, "additionalProperties": False}, [{"x1": 1, "x2": 2}], [{"x": ""}, {"y": 1}]),
    (array({"enum": [1, 2, 12]}, uniqueItems=True, minItems=2), [[12, 1], [2, 1, 12]], [[1, 1], [1]]),
    (array(TEXT, uniqueItems=True, minItems=2), [["a", "b", "c"]], [["a"]]),
    (array(WHOLE, maxItems=2**31), [[1] * 50], [[""]]),
    (DRAFT_7 | array([TEXT, WHOLE], additionalItems=False), [[], ["a"], ["a", 1]], [["a", 1, 1], [1]]),
    (DRAFT_4 | WHOLE | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2}, [1, 2], [0, 3]),
    (WHOLE | {"minimum": 0, "maximum": 2**63 - 1}, [2**63 - 1], [-1]),
    ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 10}, [-0.5, 9.999, 1e-7], [-0.51, 10]),
    (WHOLE | {"multipleOf": 5}, [-15, 0, 10**30], [7]),
    (TEXT | {"minLength": 2, "maxLength": 2}, ["🌍\n"], ["🌍", "abc"]),
    (TEXT | {"pattern": r"^(?=.*\d)[a-z\d]{3}$"}, ["a1b"], ["a1"]),
    (TEXT | {"format": "markdown"}, ["a"], [1]),
    ({"type": "string", "enum": ["a", "bb", 1], "maxLength": 1}, ["a"], ["bb", 1]),
    ({"allOf": [record(a=TEXT), {"$ref": "#/$defs/b"}], "$defs": {"b": record(b=WHOLE)}}, [{"b": 1, "a": ""}], []),
    ({"allOf": [record(a=TEXT)], "unevaluatedProperties": False}, [{"a": ""}], [{"b": ""}]),
    (record(a=record(x=TEXT)) | {"if": True, "then": record(a=record(y=TEXT))}, [{"a": {"y": "", "x": ""}}], []),
    (DRAFT_7 | record(a=TEXT) | {"$ref": "#/$defs/b", "$defs": {"b": record(b=WHOLE)}}, [{"a": 1, "b": 1}], []),
    (record(next={"$ref": "#"}), [{"next": {"next": {}}}], [{"next": 1}]),
    ({"$ref": "urn:a", "$defs": {"a": {"$id": "urn:a", "$ref": "#/$defs/b", "$defs": {"b": WHOLE}}}}, [1], [""]),
    ({"x-guidance": {"lenient": True}, **record(**{'a"\\/': TEXT, "r1": WHOLE})}, [{"r1": 1, 'a"\\/': ""}], []),
    *((TEXT | {"format": name}, values, [" "]) for name, values in FORMATS.items() if name != "duration"),
]


@pytest.mark.parametrize(("schema", "allowed", "barred"), ENFORCED)
def test_the_grammar_bars_only_what_it_may(schema, allowed, barred):
    form = form_of(schema)
    accepts = acceptor(form.lark)
    for value in allowed:
        assert is_valid(schema, value)
        assert accepts(spelt(value)), value
        assert form.violation(spelt(value)) is None
    assert [value for value in barred if accepts(spelt(value))] == []


def test_required_properties_keep_their_order_and_the_others_come_anywhere_once():
    accepts = acceptor(form_of(record("ca", a=WHOLE, b=WHOLE, c=WHOLE, d=WHOLE)).lark)
    for names in (names for count in range(6) for names in itertools.product("abcd", repeat=count)):
        wanted = [name for name in names if name in "ac"] == ["a", "c"] and len(set(names)) == len(names)
        assert accepts("{" + ", ".join(f'"{name}": 1' for name in names) + "}") == wanted, names


def test_an_object_may_have_more_optional_properties_than_a_rule_has_bits():
    names = [f"p{index}" for index in range(200)]
    form = form_of(record(["p70"], **dict.fromkeys(names, WHOLE)))
    assert acceptor(form.lark)(spelt(dict.fromkeys(reversed(names), 1)))
    assert not form.exact
    assert "twice: p199" in form.violation('{"p70": 1, "p199": 1, "p199": 2}')


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "minimum": 0, "maximum": 2}, "1.5e-7"),
        ({"type": "number", "multipleOf": 0.01}, "0.07"),
        (TEXT | {"maxLength": 3}, r'"\u00e9\/\ud83c\udf0d"'),
        (TEXT | {"format": "duration"}, '"PT1H0.5S"'),
    ],
)
def test_a_value_may_be_spelt_as_the_model_likes(schema, text):
    form = form_of(schema)
    assert acceptor(form.lark)(text)
    assert form.violation(text) is None


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "invalid"),
    [
        ("uniqueItems", array(TEXT, uniqueItems=True), ["a", "b"], ["a", "a"]),
        ("contains", array(WHOLE, contains={"const": 7}), [1, 7], [1]),
        ("maxContains", array(WHOLE, contains={"const": 7}, maxContains=1), [1, 7], [7, 7]),
        ("not", TEXT | {"not": {"pattern": "x"}}, "a", "x"),
        ("oneOf", {"oneOf": [WHOLE, {"minimum": 2}]}, 1, 2),
        ("required", record(a=WHOLE, b=WHOLE) | {"if": record("a"), "then": record("b")}, {"b": 1}, {"a": 1}),
        ("pattern", TEXT | {"pattern": "^(?!a)"}, "b", "a"),
        ("pattern", TEXT | {"pattern": r"^(.)\1$"}, "aa", "ab"),
        ("maximum", WHOLE | {"maximum": 2**63 - 1}, 2**63 - 1, 2**63),
        ("format", TEXT | {"format": "date"}, "2024-02-29", "2023-02-29"),
        ("minProperties", {"type": "object", "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
        ("type", {"patternProperties": {"^x": WHOLE}, "additionalProperties": TEXT}, {"x": 1, "y": ""}, {"x": ""}),
    ],
)
def test_what_the_grammar_leaves_open_is_validated_and_named(keyword, schema, valid, invalid):
    form = form_of(record("v", v=schema))
    assert acceptor(form.lark)(spelt({"v": valid}))
    assert form.violation(spelt({"v": valid})) is None
    assert not form.exact
    assert f"breaks {keyword} at $.v" in form.violation(spelt({"v": invalid}))


def test_a_listed_name_does_not_escape_its_schema_by_its_spelling():
    form = form_of(record(é=WHOLE) | {"additionalProperties": True})
    assert not form.exact
    assert "breaks type" in form.violation(r'{"\u00e9": ""}')


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1)

    def an_object():
        return record(draw.sample("abc", draw.randint(0, 2)), **{name: inner() for name in draw.sample("abc", 2)})

    def bounded():
        ends = sorted(draw.choices([-100, -2.25, -1, 0, 0.05, 0.5, 7, 19.99, 255, 2**63], k=2))
        keywords = [draw.choice(["minimum", "exclusiveMinimum"]), draw.choice(["maximum", "exclusiveMaximum", "title"])]
        return {"type": draw.choice(["number", "integer"]), **dict(zip(keywords, ends, strict=True))}

    if not depth:
        leaves = [TEXT, WHOLE, {"type": ["boolean", "null"]}, {"enum": ["a", "b", 1]}, {"const": True}, {}]
        leaves += [bounded(), bounded(), {"maxLength": 1}, TEXT | {"pattern": r"^[a-c]\d?"}]
        return draw.choice([*leaves, TEXT | {"format": draw.choice(["uuid", "time", "ipv4", "email", "uri"])}])
    makers = [
        an_object,
        lambda: an_object() | {"additionalProperties": draw.choice([True, False, inner()])},
        lambda: an_object() | {"patternProperties": {"^[ax]$": inner()}},
        lambda: an_object() | {draw.choice(["minProperties", "maxProperties"]): draw.randint(1, 2)},
        lambda: an_object() | {"dependentRequired": {"a": ["b"]}},
        lambda: array(inner(), uniqueItems=draw.random() < 0.5, **{draw.choice(["minItems", "maxItems"]): 2}),
        lambda: array(inner(), prefixItems=[inner(), inner()], minItems=draw.randint(0, 3)),
        lambda: array(inner(), contains=inner()),
        lambda: {draw.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: inner() | {"not": inner()},
        lambda: inner() | {"if": inner(), "then": inner(), "else": inner()},
    ]
    return draw.choice(makers)()


def test_random_schemas_lose_no_value_and_let_no_invalid_one_through():
    allowed = exact = caught = 0
    for seed in range(200):
        draw = random.Random(seed)
        schema = random_schema(draw, 1 + seed % 3)
        values = Values(schema, draw).valid(8)
        try:
            form = form_of(schema)
        except unmask.RequestError:
            assert not values, schema
            continue
        accepts = acceptor(form.lark)
        assert [value for value in values if not accepts(spelt(value))] == [], schema
        allowed += len(values)
        for text in walks(form, 3):
            valid = is_valid(schema, json.loads(text))
            assert valid or not form.exact, (schema, text)
            assert valid or form.violation(text), (schema, text)
            exact += form.exact
            caught += not valid
    assert min(allowed / 10, exact, caught) > 30


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": TEXT}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "elsewhere.json"}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, r"\$ref"),
        ({"type": "dict"}, "malformed type, 'dict'"),
        ({"properties": []}, "malformed properties"),
        ({"required": [{}]}, "malformed required"),
        ({"pattern": "(a"}, "malformed pattern"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "malformed pattern"),
        (TEXT | {"minLength": 2, "maxLength": 1}, "allows no value"),
        (nested(100), "48 deep"),
        ({"description": "a" * 600_000}, "512 kB"),
        (record(**{f"p{n}": {} for n in range(5001)}), "5,000 properties"),
    ],
)
def test_a_bad_schema_is_refused_by_name(schema, named):
    with pytest.raises(unmask.RequestError, match=named):
        form_of(schema)


def test_a_hang_up_drops_the_work_on_a_schema():
    hung_up = threading.Event()
    hung_up.set()
    with pytest.raises(Cancelled):
        run_cancellable(lambda: form_of(record(a=TEXT)), hung_up)


def test_a_grammar_grows_in_step_with_its_optional_properties():
    small, large = (len(form_of(record(**{f"p{n:04}": TEXT for n in range(count)})).lark) for count in (200, 2000))
    assert large < 10 * small


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    schema = chain(2000, lambda following: record(a=following))
    assert acceptor(form_of(schema).lark)('{"a": {"a": {}}}')
    # Read from its end first, each link is shallow; llguidance would begin at the required one.
    links = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in reversed(range(2000))}
    with pytest.raises(unmask.RequestError, match="nested too deeply"):
        form_of(record(["p0"], **links) | {"$defs": schema["$defs"]})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a|aa)+$"}, "a" * 80 + "b"),
        ({"patternProperties": {"^(a|aa)+$": TEXT}, "unevaluatedProperties": False}, {"a" * 80 + "b": 1}),
        (chain(40, lambda following: {"allOf": [following, following]}), ""),
        ({"$ref": "#"}, 1),
    ],
)
def test_no_schema_stalls_validation(schema, value, monkeypatch):
    form = form_of(schema)
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.05)
    assert "could not be validated" in form.violation(spelt(value))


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

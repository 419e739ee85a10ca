"""What a model is shown of its tools and earlier calls, and which calls reach the client."""

import json

import pytest

import unmask
from tests.constraints.test_tools import FORMATS, TOOLS, template, written
from tests.support import tiny
from tests.support.scripted import calls_of, speak, tool, with_template
from unmask.model import Model

LISTS_ONLY = "{% if tools %}{{ tools }} Call them in <tool_call> tags.{% endif %}" + tiny.TEMPLATE  # as SmolLM3's
WRITES_ONLY = FORMATS["hermes"][0].removeprefix(template("").partition("{% for m")[0])  # as DeepSeek-R1-Distill's
TEMPLATES = FORMATS | {
    "lists only": (LISTS_ONLY, [], ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]),
    "writes only": (WRITES_ONLY, [], []),
}
CITIES = ("Lima", "Oslo")
HISTORY = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": c, "function": {"name": "weather", "arguments": {"city": c}}} for c in CITIES],
    },
    {"role": "tool", "tool_call_id": "Oslo", "content": "Snow</tool_response>"},
    {"role": "tool", "tool_call_id": "Lima", "content": None},
]


@pytest.fixture
def opened(tmp_path, open_runtime):
    return lambda name: open_runtime(with_template(tmp_path, *TEMPLATES[name]))


def shown(runtime, messages, **settings):
    prompts = speak(runtime, "Done.")
    Model(runtime).chat(messages, temperature=0, **settings)
    return prompts[0], runtime.tokenizer.decode(prompts[0], controls=True)


def test_a_template_that_drops_calls_still_shows_them_in_the_models_format(opened):
    runtime = opened("lists only")
    tokens, text = shown(runtime, HISTORY, tools=TOOLS)
    assert text.startswith("[{'type': 'function', 'function': {'name': 'weather'")
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>' in text
    assert "Mona Lisa" not in text
    assert tokens.count(runtime.tokenizer.added["</tool_response>"]) == 2  # and not the one that a result spells


def test_a_template_that_lists_no_tools_has_them_described(opened):
    assert '"name": "add"' in shown(opened("writes only"), "?", tools=TOOLS)[1]


def test_a_template_of_one_call_a_turn_gets_each_before_its_result(opened):
    text = shown(opened("bare"), HISTORY, tools=TOOLS)[1]
    assert text.index("Oslo") < text.index("Snow") < text.index("Lima") < text.index("null")


@pytest.mark.parametrize("name", ["default", "hermes"])
@pytest.mark.parametrize("settings", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_a_model_that_may_not_call_sees_no_call_to_imitate(name, settings, opened):
    text = shown(opened(name), HISTORY, **settings)[1]
    assert "tool_call" not in text
    assert 'weather was run with {"city": "Oslo"}, and gave: Snow' in text


def test_only_a_model_that_repeats_a_call_is_urged_to_give_its_typed_answer(opened):
    runtime = opened("hermes")
    settings = {"tools": TOOLS, "response_format": {"type": "json_object"}, "max_tokens": 1}
    histories = (HISTORY, HISTORY + HISTORY, HISTORY + HISTORY[1:])
    assert ["in JSON now" in shown(runtime, own, **settings)[1] for own in histories] == [False, False, True]


def test_any_name_is_called_as_it_was_declared(opened):
    runtime = opened("default")
    names = ["files/read", "git:log", "x" * 80, 'say "é\\"']
    speak(
        runtime,
        f"<tool_call>{json.dumps([{'name': n, 'arguments': {}} for n in names], ensure_ascii=False)}</tool_call>",
    )
    assert calls_of(Model(runtime).chat("?", tools=[*map(tool, names)], temperature=0)) == [(n, {}) for n in names]


def test_a_call_that_no_grammar_can_hold_is_delivered_only_if_valid(opened):
    runtime = opened("hermes")
    settings = {"tools": [tool("f", x={"type": "string", "pattern": "^(?!a)"})], "temperature": 0}
    speak(runtime, written(runtime, "hermes", [("f", {"x": "b"})]))
    assert calls_of(Model(runtime).chat("?", **settings)) == [("f", {"x": "b"})]
    cut = Model(runtime).chat("?", max_tokens=36, **settings)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")

    speak(runtime, written(runtime, "hermes", [("f", {"x": "a"})]))
    delivered = []
    with pytest.raises(unmask.RequestError, match=r"The call to f breaks pattern at \$\.x"):
        delivered += (piece for chunk in Model(runtime).stream(HISTORY[:1], **settings) for piece in chunk.tool_calls)
    assert not delivered


def test_an_answer_that_breaks_its_schema_never_ends_with_stop(opened):
    runtime = opened("default")
    speak(runtime, '"a"')
    with pytest.raises(unmask.RequestError, match="The answer breaks pattern"):
        Model(runtime).chat("?", json_schema={"type": "string", "pattern": "^(?!a)"}, temperature=0)


@pytest.mark.parametrize("grammar", [("lark", 'start: "a" /[\\n"]+/'), ("regex", 'a[\\n"]+')])
def test_a_custom_tool_gets_plain_text(grammar, opened):
    runtime = opened("hermes")
    form = {"type": "grammar", "grammar": dict(zip(("syntax", "definition"), grammar, strict=True))}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": form}}, *TOOLS]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    prompts = speak(runtime, written(runtime, "hermes", [("patch", {"input": 'a\n"'})]))
    [call] = Model(runtime).chat("?", tools=tools, tool_choice=allowed, temperature=0).tool_calls
    assert (call.type, call.name, call.arguments) == ("custom", "patch", 'a\n"')
    assert "weather" not in runtime.tokenizer.decode(prompts[0])

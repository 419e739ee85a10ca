"""The grammar that holds a model's calls to the declared tools."""

import dataclasses
import re
from collections.abc import Iterator

from unmask.constraints.formats import Format, json_rule, literal
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.constraints.schemas import enforceable
from unmask.errors import RequestError
from unmask.request import Json, NamedTool, Settings
from unmask.text.tool_calls import CallFormat, Keyed

_LISTS = ("properties", "required")
_NO_RULES = ("type", "description", "title", "$schema")


class Tools:
    """The functions that a request lets the model call."""

    def __init__(self, settings: Settings) -> None:
        functions, choice = [tool.function for tool in settings.tools], settings.tool_choice
        if len({function.name for function in functions}) < len(functions):
            raise RequestError("Two tools have the same name; rename one.", "tools")
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        self.required = choice not in ("auto", "none")
        if self.required and not functions:
            raise RequestError("tool_choice asks for a tool that is not among the tools; declare it.", "tool_choice")
        self.functions = [] if choice == "none" else functions
        self._several = settings.parallel_tool_calls and not isinstance(choice, NamedTool)

        schemas = (_as_object(function.parameters) for function in self.functions)
        narrowed = dict(zip((function.name for function in self.functions), enforceable(schemas, "tools"), strict=True))
        self._schemas = {name: schema for name, (schema, _) in narrowed.items()}
        self.warnings = [f"{name}: {warning}" for name, (_, warning) in narrowed.items() if warning]

    def fit(self, form: CallFormat) -> bool:
        """Keyed arguments can express only a fixed list of properties, with no rules between them."""
        roots = (schema["allOf"][0] for schema in self._schemas.values())
        return form.keyed is None or all(
            isinstance(root, dict)
            and root.keys() <= {"type", "properties", "required", "additionalProperties"}
            and (root.get("properties") or root.get("additionalProperties") is False)
            and all(re.fullmatch(r"[\w.-]+", key) for key in root.get("properties", ()))
            and all(key in root.get("properties", ()) for key in root.get("required", ()))
            for root in roots
        )

    def grammar(self, vocabulary: Vocabulary, form: CallFormat, otherwise: Format | None) -> tuple[Grammar, CallFormat]:
        """Calls, or under `auto` also an answer: prose that may turn into calls, or one in the format `otherwise`."""
        lark = _Lark(form)
        calls = [
            f"{lark.spelt(name + form.between)} {lark.arguments(name, own)}" for name, own in self._schemas.items()
        ]
        call = lark.rule(" | ".join(calls))
        more = f"({lark.spelt(form.separator)} {call}){{0,{form.most - 1}}}" if form.most > 1 and self._several else ""
        rest = lark.rule(
            f"{lark.spelt(form.opening.removeprefix(form.trigger))} {call} {more} {lark.spelt(form.closing)}"
        )

        if self.required:
            start = f"{lark.spelt(form.trigger)} {rest}"
        elif otherwise is None:
            start = f"TEXT? | {lark.text_until(form.trigger)} {rest}"
        elif otherwise.is_json and not form.trigger.startswith("{"):
            start = f"{lark.spelt(form.trigger)} {rest} | {lark.rule(otherwise.lark.removeprefix('start: '))}"
        else:
            raise RequestError("This format cannot be told from a tool call; leave one of them out.", otherwise.param)
        source = "\n".join([f"start: {start}", *lark.rules, "TEXT: /(?s:.+)/"])
        json_after = None if form.keyed else "" if self.required or otherwise else '{"name"'
        return Grammar(vocabulary, source, "tools", json_after), dataclasses.replace(form, quoted=lark.quoted)


def _as_object(parameters: Json) -> Json:
    """A function that lists no parameters takes none."""
    bare = not any(parameters.get(key) for key in _LISTS) and parameters.keys() <= {*_LISTS, *_NO_RULES}
    return parameters | {"type": "object"} | ({"additionalProperties": False} if bare else {})


class _Lark:
    """Collects the rules of a grammar for one call format."""

    def __init__(self, form: CallFormat) -> None:
        self._keyed = form.keyed
        self._tokens = {mark: f"<[{token}]>" for token, mark in form.marks.items()}
        self.rules: list[str] = []
        self.quoted: set[tuple[str, str]] = set()

    def rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{options}: {body}")
        return f"r{len(self.rules) - 1}"

    def spelt(self, text: str) -> str:
        parts = filter(None, re.split("([\ud800-\udfff])", text))
        return " ".join(self._tokens.get(part) or literal(part) for part in parts)

    def text_until(self, end: str) -> str:
        """Any text, and `end` where it first appears."""
        if end[0] in self._tokens:
            return f"TEXT? {self.spelt(end)}"
        return self.rule(f"/(?s:.*)/ {literal(end)}", "[lazy]")

    def arguments(self, function: str, schema: Json) -> str:
        if self._keyed is None:
            return self.rule(json_rule(schema))
        # From the last property back: what may follow if nothing has been written yet, and if something has.
        root, keyed = schema["allOf"][0], self._keyed
        first = later = self.spelt(keyed.end)
        for key, own in reversed(root.get("properties", {}).items()):
            if own is not False:
                values = " | ".join(self._values(keyed, (function, key), own, schema))
                given = self.rule(f"{self.spelt(keyed.before_key + key + keyed.after_key)} ({values}) {later}")
                optional = key not in root.get("required", ())
                first = self.rule(given + f" | {first}" * optional)
                later = self.rule(f"{self.spelt(keyed.joiner)} {given}" + f" | {later}" * optional)
        return first

    def _values(self, keyed: Keyed, place: tuple[str, str], own: Json, whole: Json) -> Iterator[str]:
        end = keyed.quote + keyed.after_value
        if own == {"type": "string"}:
            self.quoted.add(place)
            yield f"{self.spelt(keyed.quote)} {self.text_until(end)}"
        elif (
            own.keys() == {"type", "enum"}
            and own["type"] == "string"
            and all(type(v) is str and end not in v for v in own["enum"])
        ):
            self.quoted.add(place)
            yield from (self.spelt(keyed.quote + value + end) for value in own["enum"])
        else:  # also a string with a pattern or a length, which only JSON can be held to
            yield f"{self.rule(json_rule(whole | {'allOf': [own]}))} {self.spelt(keyed.after_value)}"

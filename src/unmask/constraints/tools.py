"""The grammar that holds a model's calls to the declared tools."""

import dataclasses
import json
import re
from collections.abc import Iterator

from unmask.constraints.formats import Format, grammar_violation
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.constraints.lark import Rules, literal
from unmask.constraints.schemas import validation
from unmask.constraints.schemas.branches import Branch
from unmask.constraints.schemas.compiler import Demands, SchemaCompiler, takes_extras
from unmask.constraints.schemas.document import Document
from unmask.constraints.schemas.limits import SchemaBudget, blaming
from unmask.constraints.schemas.members import Member
from unmask.errors import RequestError
from unmask.request import Function, Json, NamedTool, Settings
from unmask.request.tools import CUSTOM_INPUT
from unmask.text.tool_calls import CallFormat, Keyed

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template never does
_PYTHON_TAG_MARK = "\udfff"
_PLAIN_NAME = re.compile(r"[\w./:-]+")
_PLAIN_KEY = re.compile(r"[\w.-]+")
_OBJECT = {"type": "object"}
_ANY_TEXT = "/(?s:.+)/"


class Tools:
    """The functions that a request lets the model call."""

    def __init__(self, settings: Settings) -> None:
        choice = settings.tool_choice
        by_name = {tool.function.name: tool.function for tool in settings.tools}
        functions = list(by_name.values())
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        self.required = choice not in ("auto", "none")
        if self.required and not functions:
            raise RequestError("tool_choice asks for a tool that is not among the tools; declare it.", "tool_choice")
        self.functions = [] if choice == "none" else functions
        # Each custom tool, with the grammar of its input if it has one.
        self.custom = {tool.function.name: tool.lark for tool in settings.tools if tool.type == "custom"}
        self._several = settings.parallel_tool_calls and not isinstance(choice, NamedTool)
        for lark in filter(None, self.custom.values()):
            grammar_violation(lark, "")  # so that a broken grammar is refused now

        self._rules = Rules()
        budget = SchemaBudget()
        self._parameters = {own.name: _Parameters(own, self._rules, budget) for own in self.functions}

    @property
    def exact(self) -> bool:
        """Whether the grammar allows only valid calls, which can be delivered as they are written."""
        return all(own.exact and name not in self.custom for name, own in self._parameters.items())

    def violation(self, name: str, arguments: str) -> str | None:
        """What is wrong with a finished call, in a sentence that names the keyword."""
        violation = validation.violation(self._parameters[name].document, arguments, f"The call to {name}")
        if not violation and (lark := self.custom.get(name)):
            return grammar_violation(lark, json.loads(arguments)[CUSTOM_INPUT])
        return violation

    def fit(self, form: CallFormat) -> bool:
        """Keyed arguments can express only a fixed list of properties, and have no way to escape a name."""
        return form.keyed is None or all(
            _PLAIN_NAME.fullmatch(name) and own.fixed is not None for name, own in self._parameters.items()
        )

    def grammar(self, vocabulary: Vocabulary, form: CallFormat, otherwise: Format | None) -> tuple[Grammar, CallFormat]:
        """Calls, or under `auto` also an answer: prose that may turn into calls, or one in the format `otherwise`."""
        if otherwise and not otherwise.schema and not self.required:
            raise RequestError("This format cannot be told from a tool call; leave one of them out.", otherwise.param)
        if form.trigger.startswith("{") and (tag := vocabulary.tokenizer.added.get(_PYTHON_TAG)) is not None:
            form = dataclasses.replace(form, marks={**form.marks, tag: _PYTHON_TAG_MARK})
        writer = _CallWriter(self._rules, form)
        with blaming("A schema in tools", "tools"):
            endings = writer.endings(self._parameters, self._several)
            ways = writer.at_once(endings)
            if not self.required and otherwise:
                assert otherwise.schema is not None
                ways.append(SchemaCompiler(otherwise.schema, self._rules, SchemaBudget()).whole())
            elif not self.required:
                ways = writer.after_prose(endings)
            source = self._rules.source(" | ".join(ways))
        triggers = tuple(endings) if form.trigger.startswith("{") else ()
        form = dataclasses.replace(form, quoted=writer.quoted, triggers=triggers)
        return Grammar(vocabulary, source, "tools", holds_json=True), form


class _Parameters:
    """Clients pass on whatever a tool's server says of them, so a flaw here must not fail the request."""

    def __init__(self, function: Function, rules: Rules, budget: SchemaBudget) -> None:
        with blaming(f"The schema of the tool {function.name}", "tools"):
            self.document = Document(_as_object(function.parameters), budget, lenient=True)
            self.compiler = SchemaCompiler(self.document, rules, budget)
            as_json = self.compiler.value(Demands([self.document.root, _OBJECT]))
            self.as_json = as_json or self.compiler.value(Demands([_OBJECT]))  # validation will say why none is valid
            self.exact = bool(as_json) and self.compiler.exact
            self.fixed = self._fixed() if as_json else None

    def _fixed(self) -> dict[str, tuple[Demands, list[Branch]]] | None:
        """Each property with its branches, if they are a fixed list with plain names."""
        branches = self.compiler.branches(Demands([self.document.root]))
        if len(branches) > 1:
            return None
        [self.branch] = branches
        properties = self.compiler.properties(self.branch)
        too_few = len(properties) < self.branch.least("minProperties")
        if takes_extras(self.branch) or too_few or self.branch.values or self.branch.all("patternProperties"):
            return None
        if not all(map(_PLAIN_KEY.fullmatch, properties)):
            return None
        return {key: (own, self.compiler.branches(own)) for key, own in properties.items()}


def _as_object(parameters: Json) -> Json:
    """An empty list of parameters means that there are none. `{"type": "object"}` alone means any."""
    others = parameters.keys() - {"type", "properties", "required", "description", "title", "$schema"}
    lists = "properties" in parameters or not parameters
    none = lists and not others and not parameters.get("properties") and not parameters.get("required")
    return parameters | _OBJECT | ({"additionalProperties": False} if none else {})


class _CallWriter:
    """Writes the rules for one call format."""

    def __init__(self, rules: Rules, form: CallFormat) -> None:
        self._rules = rules
        self._form = form
        self._tokens = {mark: f"<[{token}]>" for token, mark in form.marks.items()}
        self.quoted: set[tuple[str, str]] = set()

    def endings(self, functions: dict[str, _Parameters], several: bool) -> dict[str, str]:
        """For each text that commits the model to calling, the grammar of all that follows it."""
        form = self._form
        arguments = {self._named(name): self._arguments(name, own) for name, own in functions.items()}
        call = self._rules.rule(" | ".join(f"{self._spelt(name)} {own}" for name, own in arguments.items()))
        more = f"({self._spelt(form.separator)} {call}){{0,{form.most - 1}}}" if several and form.most > 1 else ""
        end = self._rules.rule(f'{more} {self._spelt(form.closing)} ""')
        if form.trigger.startswith("{"):  # prose may hold JSON too, so only a function's name makes it a call
            return {form.opening + name: f"{own} {end}" for name, own in arguments.items()}
        return {form.trigger: f"{self._spelt(form.opening.removeprefix(form.trigger))} {call} {end}"}

    def at_once(self, endings: dict[str, str]) -> list[str]:
        tag = f"{self._tokens[_PYTHON_TAG_MARK]}?" if _PYTHON_TAG_MARK in self._tokens else ""
        return [f"{tag} {self._spelt(trigger)} {rest}" for trigger, rest in endings.items()]

    def after_prose(self, endings: dict[str, str]) -> list[str]:
        prose = self._rules.terminal(_ANY_TEXT)
        ways = [f"{prose}?", *(f"{self._text_until(trigger)} {rest}" for trigger, rest in endings.items())]
        if tag := self._tokens.get(_PYTHON_TAG_MARK):
            ways += [f"{prose}? {tag} {self._spelt(trigger)} {rest}" for trigger, rest in endings.items()]
        return ways

    def _named(self, function: str) -> str:
        name = function if self._form.keyed else json.dumps(function, ensure_ascii=False)[1:-1]
        return name + self._form.between

    def _spelt(self, text: str) -> str:
        parts = filter(None, re.split("([\ud800-\udfff])", text))
        return " ".join(self._tokens.get(part) or literal(part) for part in parts)

    def _text_until(self, end: str) -> str:
        """Any text, and `end` where it first appears."""
        if end[0] in self._tokens:
            return f"{self._rules.terminal(_ANY_TEXT)}? {self._spelt(end)}"
        return self._rules.rule(f"/(?s:.*)/ {literal(end)}", "[lazy]")

    def _arguments(self, function: str, parameters: _Parameters) -> str:
        keyed = self._form.keyed
        if keyed is None:
            return str(parameters.as_json)
        assert parameters.fixed is not None  # or the format would not fit
        required = parameters.branch.required
        listed = []
        for key, (demands, branches) in parameters.fixed.items():
            if as_json := parameters.compiler.value(demands):
                plain = list(self._as_plain_text(keyed, parameters.compiler, branches))
                if plain:
                    self.quoted.add((function, key))
                value = self._rules.rule(" | ".join(plain) or f"{as_json} {self._spelt(keyed.after_value)}")
                name = self._spelt(keyed.before_key + key + keyed.after_key)
                listed.append(Member(key, f"{name} {value}", key in required))
        members = parameters.compiler.members(parameters.branch, listed)
        end = self._spelt(keyed.end)
        return members.grammar(self._rules, self._spelt(keyed.joiner), end) if members else end

    def _as_plain_text(self, keyed: Keyed, compiler: SchemaCompiler, branches: list[Branch]) -> Iterator[str]:
        """Nothing for other values, or for a string with a pattern or a length, which only JSON can be held to."""
        if len(branches) != 1 or branches[0].types != {"string"}:
            return
        [branch] = branches
        end = keyed.quote + keyed.after_value
        if (values := compiler.values(branch)) is not None:
            if not any(end in value for value in values):
                yield from (self._spelt(keyed.quote + value + end) for value in values)
        elif not any(map(branch.all, ("pattern", "format", "minLength", "maxLength"))):
            yield f"{self._spelt(keyed.quote)} {self._text_until(end)}"

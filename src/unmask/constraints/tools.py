"""The grammar that holds a model's calls to the declared tools."""

import dataclasses
import json

from unmask.constraints.arguments import FencedNotation, TaggedArguments
from unmask.constraints.formats import Format, grammar_violation
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.constraints.lark import Rules
from unmask.constraints.schemas import validation
from unmask.constraints.schemas.compiler import Demands, SchemaCompiler
from unmask.constraints.schemas.document import Document
from unmask.constraints.schemas.limits import SchemaBudget, blaming
from unmask.constraints.spelling import ANY_TEXT, Speller
from unmask.errors import RequestError
from unmask.request import Function, Json, NamedTool, Settings
from unmask.request.tools import CUSTOM_INPUT
from unmask.text.tool_calls import ID_MARK, ID_PATTERN, CallFormat

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template never does
_PYTHON_TAG_MARK = "\udfff"
_OBJECT = {"type": "object"}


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
        """Whether its grammar, once made, allows only valid calls, which can be delivered as they are written."""
        return all(own.exact and name not in self.custom for name, own in self._parameters.items())

    def violation(self, name: str, arguments: str) -> str | None:
        """What is wrong with a finished call, in a sentence that names the keyword."""
        violation = validation.violation(self._parameters[name].document, arguments, f"The call to {name}")
        if not violation and (lark := self.custom.get(name)):
            return grammar_violation(lark, json.loads(arguments)[CUSTOM_INPUT])
        return violation

    def fit(self, form: CallFormat) -> bool:
        """Outside a JSON string, a name has no way to escape the brace that would end it."""
        return form.quotes_names or not any("{" in name for name in self._parameters)

    def grammar(self, vocabulary: Vocabulary, form: CallFormat, otherwise: Format | None) -> tuple[Grammar, CallFormat]:
        """Calls, or under `auto` also an answer: prose that may turn into calls, or one in the format `otherwise`."""
        if otherwise and not otherwise.schema and not self.required:
            raise RequestError("This format cannot be told from a tool call; leave one of them out.", otherwise.param)
        if form.trigger.startswith("{") and (tag := vocabulary.tokenizer.added.get(_PYTHON_TAG)) is not None:
            form = dataclasses.replace(form, marks={**form.marks, tag: _PYTHON_TAG_MARK})
        rules = Rules() if form.arguments == "fenced" else self._rules  # which hold the JSON of each schema
        writer = _CallWriter(rules, form)
        with blaming("A schema in tools", "tools"):
            endings = writer.endings(self._parameters, self._several)
            ways = writer.at_once(endings)
            if not self.required and otherwise:
                assert otherwise.schema is not None
                ways.append(SchemaCompiler(otherwise.schema, rules, SchemaBudget()).whole())
            elif not self.required:
                ways = writer.after_prose(endings)
            source = rules.source(" | ".join(ways))
        triggers = tuple(endings) if form.trigger.startswith("{") else ()
        form = dataclasses.replace(form, types=writer.types, triggers=triggers)
        return Grammar(vocabulary, source, "tools", holds_json=form.arguments != "fenced" or bool(otherwise)), form


class _Parameters:
    """Clients pass on whatever a tool's server says of them, so a flaw here must not fail the request."""

    def __init__(self, function: Function, rules: Rules, budget: SchemaBudget) -> None:
        with blaming(f"The schema of the tool {function.name}", "tools"):
            self.document = Document(_as_object(function.parameters), budget, lenient=True)
            self.demands = Demands([self.document.root, _OBJECT])
            self.compiler = SchemaCompiler(self.document, rules, budget)
            self.exact = True
            self.as_json = self.written_by(self.compiler)

    def written_by(self, compiler: SchemaCompiler) -> str:
        grammar = compiler.value(self.demands)
        self.exact &= bool(grammar) and compiler.exact
        return str(grammar or compiler.value(Demands([_OBJECT])))  # validation will say why none is valid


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
        self._budget = SchemaBudget()
        self._speller = Speller(rules, form.marks)
        self._spelt = self._speller.spelt
        self._speller.grammars[ID_MARK] = (
            f"({self._spelt(form.before_id)} /{ID_PATTERN}/ {self._spelt(form.after_id)})?"
        )
        self._tag = self._speller.grammars.get(_PYTHON_TAG_MARK)
        self.types: dict[str, dict[str | None, set[str]]] = {}

    def endings(self, functions: dict[str, _Parameters], several: bool) -> dict[str, str]:
        """For each text that commits the model to calling, the grammar of all that follows it."""
        form = self._form
        arguments = {form.spelt(name) + form.between: self._arguments(name, own) for name, own in functions.items()}
        call = self._rules.rule(" | ".join(f"{self._spelt(name)} {own}" for name, own in arguments.items()))
        more = f"({self._spelt(form.separator)} {call}){{0,{form.most - 1}}}" if several and form.most > 1 else ""
        end = self._rules.rule(f'{more} {self._spelt(form.closing)} ""')
        if form.trigger.startswith("{"):  # prose may hold JSON too, so only a function's name makes it a call
            return {form.opening + name: f"{own} {end}" for name, own in arguments.items()}
        return {form.trigger: f"{self._spelt(form.opening.removeprefix(form.trigger))} {call} {end}"}

    def at_once(self, endings: dict[str, str]) -> list[str]:
        tag = f"{self._tag}?" if self._tag else ""
        return [f"{tag} {self._spelt(trigger)} {rest}" for trigger, rest in endings.items()]

    def after_prose(self, endings: dict[str, str]) -> list[str]:
        prose = self._rules.terminal(ANY_TEXT)
        ways = [prose, *(f"{self._speller.text_until(trigger)} {rest}" for trigger, rest in endings.items())]
        if self._tag:
            ways += [f"{prose} {self._tag} {self._spelt(trigger)} {rest}" for trigger, rest in endings.items()]
        return ways

    def _arguments(self, function: str, parameters: _Parameters) -> str:
        if self._form.arguments == "json":
            return parameters.as_json
        if self._form.arguments == "fenced":
            notation = FencedNotation(self._rules, self._speller, self._form.fence)
            return parameters.written_by(SchemaCompiler(parameters.document, self._rules, self._budget, notation))
        tagged = TaggedArguments(self._rules, self._speller, parameters.compiler)
        grammar = tagged.grammar(parameters.demands)
        parameters.exact &= tagged.exact and parameters.compiler.exact
        self.types[function] = tagged.types
        return grammar

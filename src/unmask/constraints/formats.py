"""The form that a request demands of its answer: JSON, a regex, a choice or a grammar."""

import json
import re
from dataclasses import dataclass, replace

from llguidance import gbnf_to_lark, regex_to_lark

from unmask.constraints.grammar import Grammar, Vocabulary, follows
from unmask.constraints.lark import Rules, literal
from unmask.constraints.schemas import validation
from unmask.constraints.schemas.compiler import SchemaCompiler
from unmask.constraints.schemas.document import Document
from unmask.constraints.schemas.limits import SchemaBudget, blaming
from unmask.errors import RequestError
from unmask.request import Json, Settings

MAX_RULES_AND_GROUPS = 2000  # in a user's grammar, which llguidance compiles on its stack

_REMINDER = "Write only the data, briefly. Do not repeat the schema."  # or a small model copies it
_FOR_TOOLS = re.compile(r"\$schema|\$id|\$comment|markdownDescription|x-.*")


@dataclass(frozen=True)
class Format:
    param: str
    lark: str  # a whole grammar
    instruction: str = ""  # tells a chat model what is wanted
    schema: Document | None = None  # if the answer is JSON
    exact: bool = True  # the grammar allows only valid answers

    def grammar(self, vocabulary: Vocabulary) -> Grammar:
        return Grammar(vocabulary, self.lark, self.param, holds_json=self.schema is not None)

    def violation(self, text: str) -> str | None:
        """What is wrong with a finished answer, in a sentence that names the keyword."""
        return validation.violation(self.schema, text, "The answer") if self.schema else None


def format_of(settings: Settings) -> Format | None:
    asked = settings.structured_outputs
    response = settings.response_format
    given = [name for name in asked.model_fields_set if getattr(asked, name) is not False]
    param = "response_format" if response else "structured_outputs"
    if len(given) + bool(response) > 1:
        raise RequestError("The answer can have only one format; leave the others out.", param)

    if response and response.json_schema:
        return json_format(response.json_schema.body, param, response.json_schema.description)
    if asked.json_schema is not None:
        return json_format(asked.json_schema, param)
    if asked.json_object or response:
        return replace(json_format({"type": "object"}, param), instruction="Answer with a JSON object.")
    if asked.regex is not None:
        return Format(param, f"start: /{regex_to_lark(asked.regex, 'dw') or '.{0}'}/")
    if asked.choice:
        return Format(param, f"start: CHOICE\nCHOICE: {' | '.join(map(literal, asked.choice))}")
    return None if asked.grammar is None else Format(param, _lark_of(asked.grammar, param))


def json_format(schema: Json, param: str, description: str = "") -> Format:
    rules = Rules()
    budget = SchemaBudget()
    with blaming(f"The schema in {param}", param):
        document = Document(schema, budget)
        compiler = SchemaCompiler(document, rules, budget)
        lark = rules.source(compiler.whole())
        opening = f"Answer with JSON that follows this schema. {description}".strip()
        return Format(param, lark, f"{opening}\n{_shown(schema)}\n\n{_REMINDER}", document, compiler.exact)


def grammar_violation(grammar: str, text: str) -> str | None:
    """For the input of a custom tool, which is written inside a JSON string, where no grammar of its own can reach."""
    return (
        None if follows(_lark_of(grammar, "tools"), text, "tools") else "The input does not follow the tool's grammar."
    )


def _shown(schema: Json) -> str:
    """For the model to read, without what only validators and editors need: every token of it costs time."""

    def trimmed(pairs: list[tuple[str, object]]) -> Json:
        return {key: value for key, value in pairs if not (_FOR_TOOLS.fullmatch(key) and isinstance(value, str))}

    return json.dumps(json.loads(json.dumps(schema), object_pairs_hook=trimmed), ensure_ascii=False)


def _lark_of(grammar: str, param: str) -> str:
    """Lark as it is, and GBNF translated."""
    rules = sum(":" in line for line in grammar.splitlines())
    if rules + grammar.count("(") + grammar.count("[") > MAX_RULES_AND_GROUPS:
        raise RequestError(f"The grammar passes the limit of {MAX_RULES_AND_GROUPS:,} rules and brackets.", param)
    try:
        lark: str = gbnf_to_lark.any_to_lark(grammar)
    except Exception as error:  # the translator raises nothing narrower
        raise RequestError(f"The grammar is neither Lark nor GBNF: {error!s:.200}.", param) from None
    return lark

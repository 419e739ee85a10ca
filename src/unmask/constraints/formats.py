"""The form that a request demands of its answer: JSON, a regex, a choice or a grammar."""

import json
import re
from dataclasses import dataclass

from unmask.constraints.schemas import enforceable
from unmask.errors import RequestError
from unmask.request import Json, Settings

_REMINDER = "Write only the data, briefly. Do not repeat the schema."  # or a small model copies it
_FOR_TOOLS = re.compile(r"\$schema|\$id|\$comment|markdownDescription|x-.*")


@dataclass(frozen=True)
class Format:
    param: str
    lark: str  # a whole grammar
    instruction: str = ""  # tells a chat model what is wanted
    is_json: bool = False
    warning: str | None = None


def format_of(settings: Settings) -> Format | None:
    asked, response, param = settings.structured_outputs, settings.response_format, "structured_outputs"
    given = [name for name in asked.model_fields_set if getattr(asked, name) is not False]
    if response and response.type != "text":
        given.append(param := "response_format")
    if len(given) > 1:
        raise RequestError("The answer can have only one format; leave the others out.", param)

    if response and response.type == "json_schema" and response.json_schema:
        return _json_format(param, response.json_schema.body, response.json_schema.description)
    if asked.json_schema is not None:
        return _json_format(param, asked.json_schema)
    if asked.json_object or (response and response.type == "json_object"):
        return Format(param, f"start: {json_rule({'type': 'object'})}", "Answer with a JSON object.", is_json=True)
    if asked.regex is not None:
        from llguidance import regex_to_lark

        return Format(param, f"start: /{regex_to_lark(asked.regex, 'dw') or '.{0}'}/")
    if asked.choice:
        return Format(param, f"start: CHOICE\nCHOICE: {' | '.join(map(literal, asked.choice))}")
    return None if asked.grammar is None else Format(param, _lark_of(asked.grammar, param))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Json) -> str:
    """One fixed spacing leaves a model no white space to wander in, and lets the grammar write the punctuation."""
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


def shown(schema: Json) -> str:
    """For the model to read, without what only validators and editors need: every token of it costs time."""

    def trimmed(pairs: list[tuple[str, object]]) -> Json:
        return {key: value for key, value in pairs if not (_FOR_TOOLS.fullmatch(key) and isinstance(value, str))}

    return json.dumps(json.loads(json.dumps(schema), object_pairs_hook=trimmed), ensure_ascii=False)


def _json_format(param: str, schema: Json, description: str = "") -> Format:
    [(narrowed, warning)] = enforceable([schema], param)
    instruction = (
        f"Answer with JSON that follows this schema. {description}".strip() + f"\n{shown(schema)}\n\n{_REMINDER}"
    )
    return Format(param, f"start: {json_rule(narrowed)}", instruction, is_json=True, warning=warning)


def _lark_of(grammar: str, param: str) -> str:
    """Lark as it is, and GBNF translated."""
    from llguidance import gbnf_to_lark

    try:
        lark: str = gbnf_to_lark.any_to_lark(grammar)
    except Exception as error:  # the translator raises nothing narrower
        raise RequestError(f"The grammar is neither Lark nor GBNF ({error!s:.200}); correct it.", param) from None
    return lark

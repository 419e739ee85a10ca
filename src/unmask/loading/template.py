"""A checkpoint's chat template, rendered in a sandbox."""

import itertools
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from unmask.errors import RequestError
from unmask.loading.checkpoint import Checkpoint

_IMAGE = uuid.uuid4().hex  # stands for an image in a message's text, until the template sees it


def with_image_marks(text: str, offsets: Iterable[int]) -> str:
    cuts = [0, *offsets, len(text)]
    return _IMAGE.join(text[start:stop] for start, stop in itertools.pairwise(cuts))


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.optional_json("tokenizer_config.json")
        self._source = checkpoint.chat_template
        self._compiled: jinja2.Template | None = None
        self._defaults = {"add_generation_prompt": True, **checkpoint.template_defaults}
        self._untrained = () if checkpoint.thinks else ("enable_thinking",)  # variables that the model never met
        self.named_tokens: dict[str, str] = {
            name: token.get("content", "") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def exists(self) -> bool:
        return self._source is not None

    def mentions(self, name: str) -> bool:
        return name in (self._source or "") and name not in self._untrained

    @cached_property
    def takes_later_system_turns(self) -> bool:
        probe = uuid.uuid4().hex
        turns = [("system", "?"), ("user", "?"), ("system", probe), ("user", "?")]
        try:
            return probe in self.render([{"role": role, "content": content} for role, content in turns])
        except RequestError:
            return False

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The conversation as the model was trained to see it, up to where its answer begins."""
        if self._source is None:
            raise RequestError("This model has no chat template; send a plain prompt to complete instead.", "messages")
        try:
            self._compiled = self._compiled or _environment().from_string(self._source)
            turns = [_in_parts(message) for message in messages]
            variables = {name: value for name, value in variables.items() if name not in self._untrained}
            return self._compiled.render(self._defaults | self.named_tokens | variables, messages=turns)
        except Exception as error:  # a template is a program, and can fail as any does
            message = f"The model's chat template failed on these messages ({error}); change them to suit it."
            raise RequestError(message, "messages") from error


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates take a message with images as a list of parts."""
    if _IMAGE not in (message.get("content") or ""):
        return message
    parts: list[dict[str, str]] = []
    for index, text in enumerate(message["content"].split(_IMAGE)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return {**message, "content": parts}


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's words for training. The mark itself writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """With the settings and helpers that published templates are written against."""

    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment

"""The one value that is handed down: an encoded prompt, and all that its answers need."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from unmask.backends.interface import Image
from unmask.constraints.formats import Format
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.constraints.reasoning import Reasoning
from unmask.constraints.tools import Tools
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.frontend.transcript import TextFilter
from unmask.request import Settings
from unmask.text.tool_calls import CallFormat


@dataclass(frozen=True)
class OutputRules:
    """What an answer is held to."""

    grammar: Grammar | None = None
    form: Format | None = None
    tools: Tools | None = None
    calls: CallFormat | None = None

    @classmethod
    def of(cls, vocabulary: Vocabulary, form: Format | None) -> "OutputRules":
        if form is None:
            return cls()
        return cls(form.grammar(vocabulary), form)

    @property
    def strict(self) -> bool:
        """The grammar covers the prose too, so a stop string could only spoil it."""
        return self.form is not None

    @property
    def need_validating(self) -> bool:
        return any(not part.exact for part in (self.form, self.tools) if part)


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Sequence[int]
    settings: Settings
    is_chat: bool = False
    continues_text: bool = False  # the chat's answer follows straight on from the prompt, as a completion does
    stump: int | None = None  # a token that was taken off the prompt's end, for the model to write again
    images: Sequence[Image] = ()
    draft_prompt: Sequence[int] = ()  # the same conversation, in a draft model's template
    rules: OutputRules | None = None  # by default, the format that the settings ask for
    reasoning: Reasoning | None = None
    end_tokens: Collection[int] = ()  # beside the model's own
    text_filter: TextFilter | None = None  # each answer gets a copy
    open_decoder: Callable[[GenerationParams], Decoder] | None = None  # stands in for the settings' decoding
    warnings: Sequence[str] = ()

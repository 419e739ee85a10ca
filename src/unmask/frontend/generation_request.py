"""The one value that is handed down: an encoded prompt, and all that its answers need."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from unmask.backends.interface import Image
from unmask.constraints.formats import Format
from unmask.constraints.grammar import Grammar, Vocabulary
from unmask.constraints.reasoning import Reasoning
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.frontend.transcript import TextFilter
from unmask.request import Settings
from unmask.text.tool_calls import CallFormat


@dataclass(frozen=True)
class OutputRules:
    """What an answer is held to."""

    grammar: Grammar | None = None
    strict: bool = False  # the grammar covers the prose too, so a stop string could only spoil it
    calls: CallFormat | None = None
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, vocabulary: Vocabulary, form: Format | None) -> "OutputRules":
        if form is None:
            return cls()
        return cls(form.grammar(vocabulary), strict=True)


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Sequence[int]
    settings: Settings
    is_chat: bool = False  # else the answer's text follows straight on from the prompt's
    images: Sequence[Image] = ()
    rules: OutputRules | None = None  # by default, the format that the settings ask for
    reasoning: Reasoning | None = None
    end_tokens: Collection[int] = ()  # beside the model's own
    text_filter: TextFilter | None = None  # each answer gets a copy
    open_decoder: Callable[[GenerationParams], Decoder] | None = None  # stands in for the settings' decoding
    warnings: Sequence[str] = ()

"""A numbered supply of encoded prompts. The first few are held out, to judge the result."""

import functools
import hashlib
import json
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unmask.backends.interface import Sampling
from unmask.errors import RequestError, UnmaskError
from unmask.frontend.runtime import Runtime
from unmask.model import Model
from unmask.training.corpus import Corpus
from unmask.training.prompts import Turn

_HELD_OUT = 32
_MAX_TOKENS = 192  # of a prompt's own text: reading more teaches nothing about answering
_INVENTED_AT_ONCE = 16
_INVENTED_TOKENS = 80
_TEMPERATURE = 0.75
_SAMPLED_QUESTIONS = 8
_TELLING_CHARACTERS = 60

# Left to itself, a model asks the same few things. These make it start in different places.
_OPENINGS = (
    "What", "How", "Why", "Can you", "Explain", "Write a", "Describe", "I", "Give me", "Summarize",
    "Write a Python function that", "Write a program", "Fix this code:", "Solve", "If", "A", "There are",
)  # fmt: skip


class Question(NamedTuple):
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    answer: Sequence[int] = ()  # if the user gave one
    draft_prompt: Sequence[int] = ()


class Questions:
    """From a list of prompts, round and round; or conversations' turns, once; or written by the model itself."""

    def __init__(self, runtime: Runtime, prompts: Sequence[str] | Sequence[Turn] | None) -> None:
        self._runtime = runtime
        self._prompts = prompts
        self._held_out = min(_HELD_OUT, max(1, len(prompts) // 10)) if prompts else _HELD_OUT
        self._invented = functools.lru_cache(maxsize=2)(self._invent)
        self.shortened: set[int] = set()  # the indices of those that have been read only in part
        self.supply = len(prompts) - self._held_out if prompts and isinstance(prompts[0], Turn) else math.inf

    @property
    def digest(self) -> str:
        """Of the user's text, whatever its file is called and however that is saved."""
        texts = [(own.context, own.answer) if isinstance(own, Turn) else own for own in self._prompts or ()]
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

    def were_asked_in(self, corpus: Corpus, first: int) -> bool:
        """For text that was stored without a digest. It may lack some of the questions, whose answers looped."""
        stored = [self._runtime.tokenizer.decode(corpus[index].tokens.tolist()) for index in range(len(corpus))]
        numbers = range(first, min(first + _SAMPLED_QUESTIONS, first + corpus.prompts_used))
        phrases = [self._phrase(self._index_of(number)) for number in numbers]
        found = sum(any(phrase in text for text in stored) for phrase in phrases)
        return 2 * found >= len(phrases)

    def held_out(self) -> range:
        return range(self._held_out)

    def for_training(self, number: int, answer_tokens: int) -> Question:
        """Half are answered greedily, but only once: a second time the answer would be the same."""
        index = self._index_of(number)
        prompt = self.encoded(index)
        text = self._text(index)
        draft_prompt = self._runtime.draft_prompt(self.messages(index))
        if isinstance(text, Turn):
            answer = self._answer(text)
            if len(answer) > answer_tokens:
                self.shortened.add(index)
            return Question(prompt, answer=answer, draft_prompt=draft_prompt)
        is_repeat = index != self._held_out + number
        sampling = Sampling(_TEMPERATURE if is_repeat or number % 2 == 0 else 0, seed=number + 1)
        return Question(prompt, sampling, draft_prompt=draft_prompt)

    def messages(self, index: int) -> Sequence[Mapping[str, str]]:
        text = self._text(index)
        return text.context if isinstance(text, Turn) else [{"role": "user", "content": self._cut(text, index)}]

    def encoded(self, index: int) -> list[int]:
        tokenizer = self._runtime.tokenizer
        text = self._text(index)
        if isinstance(text, Turn):
            try:
                return self._fitted(tokenizer.encode_chat(text.context), index)
            except RequestError as error:
                raise UnmaskError(f"{text.place}: {error}") from error
        if tokenizer.template.exists:
            return self._fitted(tokenizer.encode_chat(self.messages(index)), index)
        return self._fitted(tokenizer.encode(self._cut(text, index)), index)

    def _cut(self, text: str, index: int) -> str:
        tokenizer = self._runtime.tokenizer
        tokens = tokenizer.encode(text[: 16 * _MAX_TOKENS], add_special_tokens=False)
        if len(tokens) <= _MAX_TOKENS:
            return text
        self.shortened.add(index)
        return tokenizer.decode(tokens[:_MAX_TOKENS])

    def _fitted(self, prompt: list[int], index: int) -> list[int]:
        """Half of the context is the answer's."""
        room = self._runtime.context // 2
        if len(prompt) > room:
            self.shortened.add(index)
        return prompt[-room:]

    def _index_of(self, number: int) -> int:
        return self._held_out + (number % (len(self._prompts) - self._held_out) if self._prompts else number)

    def _text(self, index: int) -> str | Turn:
        if self._prompts:
            return self._prompts[index]
        return self._invented(index // _INVENTED_AT_ONCE)[index % _INVENTED_AT_ONCE]

    def _phrase(self, index: int) -> str:
        """A part of the question that no cutting removes."""
        text = self._text(index)
        return (text.answer if isinstance(text, Turn) else text)[:_TELLING_CHARACTERS].strip()

    def _answer(self, turn: Turn) -> list[int]:
        tokenizer = self._runtime.tokenizer
        end = tokenizer.token_id(tokenizer.template.named_tokens.get("eos_token", ""))
        return tokenizer.encode_text(turn.answer) + (sorted(tokenizer.end_tokens)[:1] if end is None else [end])

    def _invent(self, group: int) -> list[str]:
        """Opens a user's turn and lets the model fill it."""
        tokenizer = self._runtime.tokenizer
        model = Model(self._runtime)
        mark = uuid.uuid4().hex
        turn = tokenizer.template.render([{"role": "user", "content": mark}]) if tokenizer.template.exists else ""
        seeds = range(group * _INVENTED_AT_ONCE, (group + 1) * _INVENTED_AT_ONCE)
        openings = {seed: _OPENINGS[seed % len(_OPENINGS)] for seed in seeds}
        streams = [
            model.stream(
                tokenizer.encode(turn.partition(mark)[0] + opening, add_special_tokens=not turn),
                max_tokens=_INVENTED_TOKENS,
                temperature=1,
                top_p=0.95,
                seed=seed,
                decoding="plain",
            )
            for seed, opening in openings.items()
        ]
        return [opening + stream.reply().text for opening, stream in zip(openings.values(), streams, strict=True)]

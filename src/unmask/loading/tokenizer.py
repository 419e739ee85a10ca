"""Prompts to token ids, and back."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.template import ChatTemplate


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = self._open()
        self.template = ChatTemplate(checkpoint)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self._control_ids = {token.content: index for index, token in added.items() if token.special}
        self.control_tokens = frozenset(self._control_ids.values())
        spellings = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self.end_tokens = checkpoint.end_tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which spellings of control tokens are those tokens."""
        # Unlike encode(), the batch call lets go of the GIL, which the engine needs between passes.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_text(self, text: str) -> list[int]:
        """Text that stays text, whatever it spells."""
        tokenizer = self._literal if self._control.search(text) else self._tokenizer
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """A conversation, in which only the template can write control tokens: other spellings stay text."""
        wedge = uuid.uuid4().hex  # driven into each spelling, to tell it from the template's own

        def disguised(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(lambda spelling: wedge.join(spelling[0]), value)
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            return [disguised(item) for item in value] if isinstance(value, list | tuple) else value

        rendered = self.template.render(disguised(messages), **disguised(variables))
        if wedge not in rendered:
            return self.encode(rendered, add_special_tokens=False)
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._control_ids[piece])
            else:
                ids += self.encode_text(piece.replace(wedge, ""))
        return ids

    def decode(self, tokens: Sequence[int], controls: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not controls))

    def token_id(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters that one token stands for."""
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        tokenizer = self._open()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _open(self) -> tokenizers.Tokenizer:
        text, path = self._checkpoint.tokenizer_text(), self._checkpoint.folder / "tokenizer.json"
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            culprit = path if path.exists() else f"{path.with_name('vocab.json')} with merges.txt"
            raise UnmaskError(f"{culprit} is not a valid tokenizer; download or copy it again.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

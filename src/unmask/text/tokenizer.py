"""Prompts to token ids, and back."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from unmask.checkpoint import Checkpoint
from unmask.errors import UnmaskError
from unmask.text.template import ChatTemplate


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.folder / "tokenizer.json"
        self._tokenizer = self._open()
        self.template = ChatTemplate(checkpoint)
        added = self._tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: index for index, token in added.items() if token.special}
        spellings = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

        ends = [self._tokenizer.token_to_id(self.template.named_tokens.get("eos_token", ""))]
        for config in (checkpoint.config.values, checkpoint.optional_json("generation_config.json")):
            listed = config.get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which spellings of control tokens are those tokens."""
        # Unlike encode(), the batch call lets go of the GIL, which the engine needs between passes.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A conversation, in which only the template can write control tokens: a message's spellings stay text."""
        if not any(self._control.search(message["content"]) for message in messages):
            return self.encode(self.template.render(messages), add_special_tokens=False)

        wedge = uuid.uuid4().hex  # driven into each spelling, to tell it from the template's own

        def disguised(text: str) -> str:
            return self._control.sub(lambda spelling: wedge.join(spelling[0]), text)

        rendered = self.template.render([{**message, "content": disguised(message["content"])} for message in messages])
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._control_ids[piece])
            else:
                ids += self._literal.encode_batch_fast([piece.replace(wedge, "")], add_special_tokens=False)[0].ids
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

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
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            problem = "is not a valid tokenizer" if self._path.exists() else "is missing"
            raise UnmaskError(f"{self._path} {problem}; download or copy it again.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

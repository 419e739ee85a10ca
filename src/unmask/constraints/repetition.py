"""Notices JSON that has begun to repeat itself, and closes the value that it is stuck in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from unmask.text.nesting import scan

_TOKENS_KEPT = 160
_MIN_REPEATED = 24  # tokens, which must also be two whole periods after the first
_PUSH = 100.0


@dataclass(frozen=True)
class Punctuation:
    closers: Mapping[str, Sequence[int]]  # for each character that ends a value, the tokens that begin with it
    # A model writes a bare "{" when a new line is to follow. Denied that, it loses its way; `{"` it knows.
    against_bare_braces: Mapping[int, float]

    @classmethod
    def of(cls, spellings: Sequence[bytes]) -> "Punctuation":
        closers = {c: [token for token, own in enumerate(spellings) if own[:1] == c.encode()] for c in '"]},'}
        bare = [token for token, own in enumerate(spellings) if own in (b"{", b" {") and own + b'"' in spellings]
        return cls(closers, dict.fromkeys(bare, -_PUSH))


@dataclass(frozen=True)
class Rambling:
    punctuation: Punctuation
    awaited: bytes  # the text is not JSON until this has been seen
    tokens: tuple[bytes, ...] = ()  # the last few
    nestings: tuple[str, ...] = ()  # what was open after each

    def after(self, token: bytes) -> "Rambling":
        tokens = (*self.tokens[-_TOKENS_KEPT:], token)
        if self.awaited:
            _, found, rest = b"".join(tokens[-len(self.awaited) :]).partition(self.awaited)
            return Rambling(self.punctuation, b"").after(self.awaited + rest) if found else replace(self, tokens=tokens)
        # Something that never closes comes first, so that the scan goes on past the end of a value.
        nesting, _ = scan(self.nestings[-1] if self.nestings else "_", token.decode("latin-1"))
        return replace(self, tokens=tokens, nestings=(*self.nestings[-_TOKENS_KEPT:], nesting))

    def bias(self) -> Mapping[int, float] | None:
        """A bias rather than a mask: the grammar may still demand more."""
        if self.awaited:
            return None
        nesting, closers = self.nestings[-1] if self.nestings else "_", self.punctuation.closers
        period = self._period()
        if not period or nesting != min(self.nestings[-period:], key=len) or nesting[-1] not in closers:
            return None if '"' in nesting else self.punctuation.against_bare_braces
        # An endless number may stand in an object that has more properties to come.
        ends = nesting[-1] + "," * self.tokens[-1].isdigit()
        return {token: _PUSH for end in ends for token in closers[end]}

    def _period(self) -> int | None:
        tokens, count = self.tokens, len(self.tokens)
        for period in (period for period in range(1, count // 3 + 1) if tokens[-1] == tokens[-1 - period]):
            repeated = max(2 * period, _MIN_REPEATED)
            if repeated + period <= count and tokens[-repeated:] == tokens[-repeated - period : -period]:
                return period
        return None

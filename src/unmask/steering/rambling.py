"""Notices JSON that has begun to repeat itself, and closes the value that it is stuck in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from unmask.text.nesting import scan

_TOKENS_KEPT = 160
_LEAST_REPEATED = 24  # tokens, which must also be two whole periods after the first
_PUSH = 100.0


@dataclass(frozen=True)
class Rambling:
    closers: Mapping[str, Sequence[int]]
    awaited: bytes  # the text is not JSON until this has been seen
    tokens: tuple[bytes, ...] = ()  # the last few
    nestings: tuple[str, ...] = ()  # what was open after each

    def after(self, token: bytes) -> "Rambling":
        tokens = (*self.tokens[-_TOKENS_KEPT:], token)
        if self.awaited:
            _, found, rest = b"".join(tokens[-len(self.awaited) :]).partition(self.awaited)
            return Rambling(self.closers, b"").after(self.awaited + rest) if found else replace(self, tokens=tokens)
        # A pair of brackets around it all, so that the scan goes on past the end of a value.
        nesting, _ = scan(self.nestings[-1] if self.nestings else "_", token.decode("latin-1"))
        return replace(self, tokens=tokens, nestings=(*self.nestings[-_TOKENS_KEPT:], nesting))

    def bias(self) -> dict[int, float] | None:
        """A bias rather than a mask: the grammar may still demand more."""
        if self.awaited or not (period := self._period()):
            return None
        nesting = self.nestings[-1]
        if nesting != min(self.nestings[-period:], key=len) or nesting[-1] not in self.closers:
            return None
        push = dict.fromkeys(self.closers[nesting[-1]], _PUSH)
        # An endless number, in an object that has more properties to come.
        return push | dict.fromkeys(self.closers[","], _PUSH) if self.tokens[-1].isdigit() else push

    def _period(self) -> int | None:
        tokens, count = self.tokens, len(self.tokens)
        for period in (period for period in range(1, count // 3 + 1) if tokens[-1] == tokens[-1 - period]):
            repeated = max(2 * period, _LEAST_REPEATED)
            if repeated + period <= count and tokens[-repeated:] == tokens[-repeated - period : -period]:
                return period
        return None

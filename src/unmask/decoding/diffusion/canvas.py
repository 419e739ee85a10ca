"""What the model sees while it denoises, and where the work is. Masks are known by place, never by token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from unmask.backends.interface import Row
from unmask.decoding.diffusion.settings import Parts, refusal
from unmask.families.architecture import Diffusion

# Masks after the block, on a canvas that grows. A model plans for the room it sees, and would wind up without them.
_LOOKAHEAD = 96


class Canvas(ABC):
    """`stretch` is the places that see each other. The text before it is finished, and its cache is exact.

    `window` is the places of the stretch that are being filled, and `cursor` the first place that is not settled.
    """

    cache_kind: str | None = None

    def __init__(self, model: Diffusion, tokens: Sequence[int], parts: Parts, room: int) -> None:
        """`room` is the most tokens that the answer can have."""
        self.mask = model.mask or 0
        self.tokens = list(tokens)
        self.masked: set[int] = set()
        self.room = room
        self.cursor = len(tokens)
        self.stretch = range(0)
        self.window: Sequence[int] = ()
        self._parts = parts
        self._limit = len(tokens) + room

    @abstractmethod
    def move_window(self) -> None:
        """Brings the window to the cursor."""

    def advance(self) -> None:
        self.cursor += 1

    def horizon(self, place: int) -> int:
        """The first place that this one does not see."""
        return self.stretch.stop

    def rows(self, places: range, tokens: Sequence[int] | None = None) -> list[Row]:
        tokens = tokens or self.tokens
        return [Row(tokens[at], at, at, self.horizon(at)) for at in places]

    def cache_keys(self) -> Sequence[int]:
        return ()

    def ahead(self) -> Sequence[int]:
        """The answer's places from the cursor on."""
        return range(self.cursor, min(self.stretch.stop, self._limit))

    def write(self, place: int, token: int | None) -> None:
        if token is None:
            self.tokens[place] = self.mask
            self.masked.add(place)
        else:
            self.tokens[place] = token
            self.masked.discard(place)

    def _extend(self, length: int) -> None:
        self.masked.update(range(len(self.tokens), length))
        self.tokens += [self.mask] * (length - len(self.tokens))


class WholeCanvas(Canvas):
    """Every place sees every other, masks of later blocks included."""

    def __init__(self, model: Diffusion, prompt: Sequence[int], parts: Parts, context: int) -> None:
        closing = list(model.closing)
        self._closing = closing
        if closing and list(prompt[-len(closing) :]) == closing:
            prompt = prompt[: -len(closing)]
        room = context - len(prompt) - len(closing)
        if max(parts.canvas_length, 1) > room:
            raise refusal("canvas_length", f"does not fit: the prompt leaves {room} tokens; shorten one of them")
        super().__init__(model, prompt, parts, parts.canvas_length or room)
        self.tokens += closing

    def move_window(self) -> None:
        block = self._parts.block_length
        end = self._limit if self._parts.canvas_length else min(self.cursor + block + _LOOKAHEAD, self._limit)
        del self.tokens[len(self.tokens) - len(self._closing) :]
        self._extend(end)
        self.tokens += self._closing
        self.stretch = range(len(self.tokens))
        self.window = range(self.cursor, min(self.cursor + block, end))

    def ahead(self) -> Sequence[int]:
        return range(self.cursor, len(self.tokens) - len(self._closing))


class BlockCanvas(Canvas):
    """A place sees its own block and the earlier ones, in the prompt too. The canvas grows a block at a time."""

    cache_kind = "blocks"

    def __init__(self, model: Diffusion, prompt: Sequence[int], parts: Parts, context: int) -> None:
        super().__init__(model, prompt, parts, context - len(prompt))
        self._origin = len(prompt) if parts.grid == "prompt_end" else 0

    def move_window(self) -> None:
        block = self._block_of(self.cursor)
        self.stretch = block
        self._extend(block.stop)
        start = self.cursor - (self.cursor - block.start) % self._parts.sub_block_length
        self.window = range(start, min(start + self._parts.sub_block_length, block.stop))

    def horizon(self, place: int) -> int:
        return self._block_of(place).stop

    def cache_keys(self) -> Sequence[int]:
        """A slot depends on all of its block, so its key spells the block out."""
        keys: list[int] = []
        while len(keys) < self.stretch.start:
            block = self._block_of(len(keys))
            spelling = b"".join(self.tokens[at].to_bytes(4) for at in block)
            keys += [int.from_bytes(b"\1" + spelling)] * len(block)
        return keys

    def _block_of(self, place: int) -> range:
        start = place - (place - self._origin) % self._parts.block_length
        return range(max(start, 0), min(start + self._parts.block_length, self._limit))


class CausalCanvas(BlockCanvas):
    """Finished text sees only its past, as in an ordinary model, with which it shares the prefix cache."""

    cache_kind = "causal"

    def horizon(self, place: int) -> int:
        return place + 1 if place < self.stretch.start else self.stretch.stop

    def cache_keys(self) -> Sequence[int]:
        return self.tokens[: min(self.stretch.start + 1, self.cursor)]


def canvas_for(model: Diffusion, prompt: Sequence[int], parts: Parts, context: int) -> Canvas:
    if model.attention == "full":
        return WholeCanvas(model, prompt, parts, context)
    return (BlockCanvas if model.attention == "blocks" else CausalCanvas)(model, prompt, parts, context)

"""The caches of the layers that keep only a bounded part of a text: a window of it, or a recurrent state.

Such a request can go on from a cached prefix only where every group still has what it needs there. It claims the
most that it can ever hold when it is admitted, so it is never paused for want of these.
"""

import hashlib
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field

from unmask.backends.interface import MAX_SLICE, PAGE, STATES_PER_TEXT, Backend, CacheSizes, Segment, pages_for
from unmask.backends.shelf import Shelf
from unmask.decoding.decoder import Decoder

_ANSWER_OPENING = 8  # a prompt's last tokens, which a chat template may write differently in the next turn
_PENDING = -1  # in place of a length, for the state that a pass is writing


class Prefixes:
    """Names the beginnings of one request's text."""

    def __init__(self, decoder: Decoder, kind: str | None) -> None:
        self.decoder = decoder
        self.shared = kind is not None and decoder.params.cache_prompt
        self._by_page = [hashlib.sha256(ascii(kind).encode()).digest()]

    def key(self, slots: int) -> bytes:
        pages, rest = divmod(slots, PAGE)
        while len(self._by_page) <= pages:
            self._by_page.append(self._extended(len(self._by_page) - 1, PAGE))
        return self._extended(pages, rest) if rest else self._by_page[pages]

    def _extended(self, pages: int, count: int) -> bytes:
        tokens = self.decoder.cache_keys[pages * PAGE : pages * PAGE + count]
        return hashlib.sha256(self._by_page[pages] + array("q", tokens).tobytes()).digest()


@dataclass
class _Lease:
    claim: int
    held: dict[int, int] = field(default_factory=dict)  # window pages by their index, or states by their length
    stops: list[int] = field(default_factory=list)  # lengths at which a snapshot is wanted


class Group(ABC):
    def __init__(self, backend: Backend, shelf: Shelf) -> None:
        self.shelf = shelf
        self._backend = backend
        self._leases: dict[Prefixes, _Lease] = {}

    def admits(self, text: Prefixes, overshoot: int, reusable: int) -> bool:
        """`overshoot` is how far past its text a step may write, and `reusable` how much of it may be reused."""
        claimed = sum(lease.claim for lease in self._leases.values())
        return claimed + self._claim(text.decoder, overshoot) <= self.shelf.count

    def admit(self, text: Prefixes, overshoot: int, known: int) -> None:
        """Goes on from what the decoder has cached. Other texts have begun with its first `known` tokens."""
        self._leases[text] = lease = _Lease(self._claim(text.decoder, overshoot))
        self._resume(text, lease, known)

    def retire(self, text: Prefixes, sound: bool) -> None:
        lease = self._leases.pop(text)
        if sound and text.shared and text.decoder.cached <= len(text.decoder.cache_keys):
            self._offer_end(text, lease)
        for block in lease.held.values():
            self.shelf.release(block)

    @abstractmethod
    def can_resume(self, text: Prefixes, slots: int) -> bool: ...

    @abstractmethod
    def max_slice(self, text: Prefixes) -> int:
        """The most rows of prompt that the next pass may read."""

    @abstractmethod
    def provide(self, text: Prefixes, segment: Segment) -> None:
        """Tells a planned segment where this group's layers read and write."""

    @abstractmethod
    def advance(self, text: Prefixes, segment: Segment) -> None:
        """Lets go of what is no longer needed, once the decoder has taken the segment's output."""

    @abstractmethod
    def return_memory(self) -> None: ...

    @abstractmethod
    def _claim(self, decoder: Decoder, overshoot: int) -> int: ...

    @abstractmethod
    def _resume(self, text: Prefixes, lease: _Lease, known: int) -> None: ...

    @abstractmethod
    def _offer_end(self, text: Prefixes, lease: _Lease) -> None: ...


class Windows(Group):
    """A prompt's pages are offered as they fill. An answer's go back at once, but for its last window."""

    def can_resume(self, text: Prefixes, slots: int) -> bool:
        return all(self._key(text, index, slots) in self.shelf for index in self._seen_from(slots))

    def max_slice(self, text: Prefixes) -> int:
        return MAX_SLICE

    def provide(self, text: Prefixes, segment: Segment) -> None:
        held = self._leases[text].held
        for index in sorted({row.slot // PAGE for row in segment.rows} - held.keys()):
            held[index] = self.shelf.take()
        segment.window_pages = table = [0] * len(segment.pages)
        for index, page in held.items():
            table[index] = page

    def advance(self, text: Prefixes, segment: Segment) -> None:
        held = self._leases[text].held
        decoder = text.decoder
        if text.shared:
            for index in range(segment.rows[0].slot // PAGE, min(decoder.cached, len(decoder.params.prompt)) // PAGE):
                self.shelf.offer(text.key((index + 1) * PAGE), held[index])
        first = self._seen_from(decoder.cached // PAGE * PAGE).start  # a later text may go on from there
        for index in [index for index in held if index < first]:
            self.shelf.release(held.pop(index))

    def return_memory(self) -> None:
        self._backend.empty_window_pages(self.shelf.shrink(kept=16))

    def _claim(self, decoder: Decoder, overshoot: int) -> int:
        image = max((image.length for image in decoder.params.images), default=0)  # which a slice never cuts
        shape = self._backend.architecture
        block = shape.diffusion and shape.diffusion.block  # the one in hand may be partly settled
        sliding = shape.window + MAX_SLICE + image + 2 * PAGE
        return min(pages_for(min(decoder.end, sliding) + max(overshoot, block or 0)), self._backend.page_count)

    def _resume(self, text: Prefixes, lease: _Lease, known: int) -> None:
        slots = text.decoder.cached
        lease.held = {index: self.shelf.find(self._key(text, index, slots)) for index in self._seen_from(slots)}
        if shared := [lease.held[index] for index in lease.held if index == slots // PAGE]:
            # The text ends inside this page, whose other slots will be rewritten.
            lease.held[slots // PAGE] = own = self.shelf.take()
            self._backend.copy_window_page(shared[0], own)
            self.shelf.release(shared[0])

    def _offer_end(self, text: Prefixes, lease: _Lease) -> None:
        slots = text.decoder.cached
        for index, page in lease.held.items():
            if index * PAGE < slots:
                self.shelf.offer(self._key(text, index, slots), page)

    def _seen_from(self, slots: int) -> range:
        """The indexes of the cached pages that the row after `slots` sees."""
        return range(max(slots + 1 - self._backend.architecture.window, 0) // PAGE, pages_for(slots))

    @staticmethod
    def _key(text: Prefixes, index: int, slots: int) -> bytes:
        return text.key(min((index + 1) * PAGE, slots))


class Snapshots(Group):
    """A pass reads one state and writes another, so a snapshot is only a state that is not let go of.

    They are kept where a later text is likely to go on: where this one parts from an earlier one, shortly before the
    prompt's end, and at the answer's end.
    """

    def admits(self, text: Prefixes, overshoot: int, reusable: int) -> bool:
        """A request also waits for a snapshot that another is about to make, rather than read the same text."""
        coming = ((other, stop) for other, lease in self._leases.items() for stop in lease.stops if stop <= reusable)
        awaited = (text.key(stop) for other, stop in coming if other.key(stop) == text.key(stop))
        return all(key in self.shelf for key in awaited) and super().admits(text, overshoot, reusable)

    def can_resume(self, text: Prefixes, slots: int) -> bool:
        return text.key(slots) in self.shelf

    def max_slice(self, text: Prefixes) -> int:
        stops = self._leases[text].stops
        return stops[0] - text.decoder.cached if stops else text.decoder.prefill_left

    def provide(self, text: Prefixes, segment: Segment) -> None:
        held = self._leases[text].held
        held[_PENDING] = target = self.shelf.take()
        start = segment.rows[0].slot
        segment.states = (held[start] if start else target, target)

    def advance(self, text: Prefixes, segment: Segment) -> None:
        lease = self._leases[text]
        held = lease.held
        start = segment.rows[0].slot
        cached = text.decoder.cached
        reached = max(start + segment.causal_count, cached)  # past what is cached, for a decoder that will go back
        written = {reached: held.pop(_PENDING)} if reached > start else {}
        for length in [length for length in held if length not in (cached, reached) or length in written]:
            self.shelf.release(held.pop(length))
        held |= written
        if cached in lease.stops:
            self.shelf.offer(text.key(cached), held[cached])
        lease.stops = [stop for stop in lease.stops if stop > cached]

    def return_memory(self) -> None:
        self._backend.empty_states(self.shelf.shrink(kept=2))

    def _claim(self, decoder: Decoder, overshoot: int) -> int:
        return STATES_PER_TEXT

    def _resume(self, text: Prefixes, lease: _Lease, known: int) -> None:
        slots = text.decoder.cached
        if slots:
            lease.held[slots] = self.shelf.find(text.key(slots))
        if text.shared:
            before_end = (len(text.decoder.params.prompt) - _ANSWER_OPENING) // PAGE * PAGE
            lease.stops = sorted(stop for stop in {known, before_end} if stop > slots)

    def _offer_end(self, text: Prefixes, lease: _Lease) -> None:
        if slots := text.decoder.cached:
            self.shelf.offer(text.key(slots), lease.held[slots])


def groups_of(backend: Backend, idle_pages: int) -> list[Group]:
    """Beside `idle_pages` of prefix cache, they keep as much as goes with so many pages."""
    sizes = backend.cache_sizes
    idle = CacheSizes.of(backend.architecture, idle_pages)
    groups: list[Group] = []
    if sizes.window_pages:  # a turn leaves two windows behind: at its prompt's end, and at its answer's
        groups.append(Windows(backend, Shelf(sizes.window_pages, min(2 * idle.window_pages, idle_pages))))
    if sizes.states:
        groups.append(Snapshots(backend, Shelf(sizes.states, idle.states if idle_pages else 0)))
    return groups

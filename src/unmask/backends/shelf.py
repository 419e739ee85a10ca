"""Numbered blocks of cache memory: who holds which, and which are worth finding again. No tensors live here."""

from collections import Counter, OrderedDict


class Shelf:
    def __init__(self, count: int, idle_limit: int) -> None:
        """At most `idle_limit` blocks that nobody holds are kept for their contents."""
        self.count = count
        self._idle_limit = idle_limit
        self._free = list(reversed(range(count)))
        self._warm = 0  # how many at the end of those take memory
        self._holders = Counter[int]()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def take(self) -> int:
        """A block to write to."""
        if not self._free:
            self._forget_oldest()
        block = self._free.pop()
        self._warm = max(self._warm - 1, 0)
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int:
        """Holds the block that was offered under `key`."""
        block = self._by_key[key]
        self._idle.pop(block, None)
        self._holders[block] += 1
        return block

    def offer(self, key: bytes, block: int) -> None:
        """Lets others find a held block, which must never be rewritten."""
        if key not in self._by_key and block not in self._keys:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block not in self._keys:
            self._make_free(block)
            return
        self._idle[block] = None
        if len(self._idle) > self._idle_limit:
            self._forget_oldest()

    def shrink(self, kept: int) -> list[int]:
        """The free blocks whose memory can go back, but for `kept` that are not worth faulting in again."""
        if self._warm <= kept:
            return []
        emptied = self._free[len(self._free) - self._warm : len(self._free) - kept]
        self._warm = kept
        return emptied

    def _forget_oldest(self) -> None:
        if not self._idle:
            raise MemoryError("every block of the cache is held")
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        self._make_free(block)

    def _make_free(self, block: int) -> None:
        self._free.append(block)
        self._warm += 1

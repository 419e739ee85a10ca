"""Who holds which page of the KV cache, and which pages hold a prefix worth reusing. No tensors live here.

How much of a prompt was reused shows in its usage and its timing. If any matching prefix counted, a client could
guess another's text token by token. So a match counts only to the end of a page, or of a whole earlier text.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from unmask.backends.interface import PAGE

Key = tuple[int, ...]

_KEPT_FREE = 16  # pages that hold nothing, but are not worth faulting in again


@dataclass(eq=False, slots=True)
class _Node:
    """A remembered page.

    Its key is the page's tokens and the one after them, because a denoiser's entry for a position depends
    on the following token. For the same reason, n matching tokens make n - 1 slots reusable.
    """

    kind: str
    page: int = -1
    key: Key = ()
    parent: "_Node | None" = None
    children: dict[Key, "_Node"] = field(default_factory=dict)
    ends: set[int] = field(default_factory=set)  # the lengths of key at which a whole text ended


class PagePool:
    def __init__(self, page_count: int, idle_limit: int, copy_page: Callable[[int, int], None]) -> None:
        """Past `idle_limit` pages that only the prefix cache holds, those are recycled before fresh ones are used."""
        self._page_count = page_count
        self._idle_limit = idle_limit
        self._copy_page = copy_page
        self._fresh = list(reversed(range(page_count)))  # these take no memory
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._newest_prefix = 0  # in pages
        self._roots: dict[str, _Node] = {}  # of the kinds that have a remembered page
        self._remembered: OrderedDict[int, _Node] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return self._page_count - len(self._users)

    @property
    def resident(self) -> int:
        return self._page_count - len(self._fresh)

    def grow(self, pages: list[int], count: int) -> bool:
        """Extends `pages` to `count`, or changes nothing and returns False."""
        if count - len(pages) > self.available:
            return False
        while len(pages) < count:
            pages.append(self._take())
        return True

    def release(self, pages: list[int]) -> None:
        while pages:
            page = pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page not in self._remembered:
                    self._free.append(page)

    def known(self, kind: str, tokens: Sequence[int]) -> int:
        """How many slots `reuse` would find in whole pages."""
        return (len(self._path(kind, tokens)) - 1) * PAGE

    def reusable(self, kind: str, tokens: Sequence[int]) -> list[int]:
        """Every number of slots n for which `reuse` of the first n + 1 tokens finds them all, longest first."""
        path = self._path(kind, tokens)
        whole = (len(path) - 1) * PAGE
        holder, length = _longest_ending(path[-1], _key(tokens, len(path) - 1))
        return [whole + length - 1] * bool(holder) + list(range(whole, 0, -PAGE))

    def reuse(self, kind: str, tokens: Sequence[int], pages: list[int]) -> int:
        """Fills the empty `pages` with the longest remembered prefix of `tokens`, and returns its length in slots."""
        path = self._path(kind, tokens)
        for node in path[1:]:
            self._users[node.page] = self._users.get(node.page, 0) + 1
            pages.append(node.page)
        slots = len(pages) * PAGE

        # A text that ends inside a page has that page copied, since its other slots will be rewritten.
        holder, length = _longest_ending(path[-1], _key(tokens, len(pages)))
        if holder and self.available:
            self._touch(holder)
            pages.append(self._take())
            self._copy_page(holder.page, pages[-1])
            return slots + length - 1
        self._touch(path[-1])
        return slots

    def remember(
        self, kind: str, tokens: Sequence[int], pages: Sequence[int], ends: Collection[int] | None = None
    ) -> None:
        """Offers for reuse the slots of all but the last of `tokens`, which must never be rewritten.

        `ends` are the lengths of the whole texts that `tokens` begin with. Left out, that is `tokens` alone.
        """
        if not self._idle_limit:
            return
        ends = [len(tokens)] if ends is None else ends
        root = self._roots.get(kind) or _Node(kind)
        node = root
        for index, page in enumerate(pages):
            key = _key(tokens, index)
            if len(key) < 2:
                break
            if key not in node.children:
                if page in self._remembered:  # when it was less full, or under a parent that has since gone
                    self._forget(self._remembered[page])
                node.children[key] = _Node(kind, page, key, node)
                self._remembered[page] = node.children[key]
                self._roots[kind] = root
            node = node.children[key]
            node.ends.update(end - index * PAGE for end in ends if 2 <= end - index * PAGE <= len(key))
        self._touch(node)
        self._newest_prefix = len(pages)

    def shrink(self) -> list[int]:
        """After a burst, gives up what exceeds the limit or the newest prefix. Returns pages that need no memory."""
        allowed = len(self._users) + max(self._idle_limit, self._newest_prefix)
        if self.resident <= allowed + self._idle_limit // 4 and len(self._free) <= _KEPT_FREE:
            return []
        while self.resident - len(self._free) > allowed:
            self._forget_oldest()
        emptied = self._free
        self._free = []
        self._fresh += emptied
        return emptied

    def _path(self, kind: str, tokens: Sequence[int]) -> list[_Node]:
        """The root, and then the remembered pages that `tokens` fill."""
        path = [self._roots.get(kind) or _Node(kind)]
        while True:
            key = _key(tokens, len(path) - 1)
            if len(key) <= PAGE or key not in path[-1].children:
                return path
            path.append(path[-1].children[key])

    def _take(self) -> int:
        if not self._free:
            if self._fresh and self.resident - len(self._users) <= self._idle_limit:
                self._free.append(self._fresh.pop())
            else:
                self._forget_oldest()
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _touch(self, node: _Node) -> None:
        """Children are left older than their parents, so that a prefix is forgotten from its end."""
        while node.parent:
            self._remembered.move_to_end(node.page)
            node = node.parent

    def _forget_oldest(self) -> None:
        self._forget(next(node for page, node in self._remembered.items() if page not in self._users))

    def _forget(self, node: _Node) -> None:
        if node.parent:
            del node.parent.children[node.key]
        if not self._roots[node.kind].children:
            del self._roots[node.kind]
        doomed = [node]
        while doomed:
            node = doomed.pop()
            doomed += node.children.values()
            del self._remembered[node.page]
            if node.page not in self._users:
                self._free.append(node.page)


def _key(tokens: Sequence[int], page_index: int) -> Key:
    return tuple(tokens[page_index * PAGE : (page_index + 1) * PAGE + 1])


def _longest_ending(parent: _Node, key: Key) -> tuple[_Node | None, int]:
    """The child that holds the longest whole text with which `key` begins, and how much of `key` that is."""
    held = ((child, end) for child in parent.children.values() for end in child.ends if child.key[:end] == key[:end])
    return max(held, key=lambda found: found[1], default=(None, 0))

"""Who holds which page of the KV cache, and which pages hold a prefix worth reusing. No tensors live here."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from unmask.backends.interface import PAGE

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class _Node:
    """A remembered page.

    Its key is the page's tokens and the one after them, because a denoiser's entry for a position depends
    on the following token. For the same reason, n matching tokens make n - 1 slots reusable.
    """

    page: int = -1
    key: Key = ()
    parent: "_Node | None" = None
    children: dict[Key, "_Node"] = field(default_factory=dict)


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
        self._roots: dict[str, _Node] = {}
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

    def reuse(self, kind: str, tokens: Sequence[int], pages: list[int]) -> int:
        """Fills the empty `pages` with the longest remembered prefix of `tokens`, and returns its length in slots."""
        path = self._path(kind, tokens)
        for node in path[1:]:
            self._users[node.page] = self._users.get(node.page, 0) + 1
            pages.append(node.page)
        node, key, slots = path[-1], _key(tokens, len(pages)), len(pages) * PAGE

        # The rest of the match lies inside one page. That is copied, since its other slots will be rewritten.
        nearest = max(node.children.values(), key=lambda child: _common(child.key, key), default=None)
        if nearest and (shared := _common(nearest.key, key) - 1) > 0 and self.available:
            self._touch(nearest)
            pages.append(self._take())
            self._copy_page(nearest.page, pages[-1])
            return slots + shared
        self._touch(node)
        return slots

    def remember(self, kind: str, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Offers for reuse the slots of all but the last of `tokens`, which must never be rewritten."""
        if not self._idle_limit:
            return
        node = self._roots.setdefault(kind, _Node())
        for index, page in enumerate(pages):
            if len(key := _key(tokens, index)) < 2:
                break
            if key not in node.children:
                if page in self._remembered:  # when it was less full, or under a parent that has since gone
                    self._forget(self._remembered[page])
                self._remembered[page] = node.children[key] = _Node(page, key, node)
            node = node.children[key]
        self._touch(node)
        self._newest_prefix = len(pages)

    def shrink(self) -> list[int]:
        """After a burst, gives up what exceeds the limit or the newest prefix. Returns pages that need no memory."""
        allowed = len(self._users) + max(self._idle_limit, self._newest_prefix)
        if self.resident <= allowed + self._idle_limit // 4:  # not worth faulting them in again
            return []
        while self.resident - len(self._free) > allowed:
            self._forget_oldest()
        emptied, self._free = self._free, []
        self._fresh += emptied
        return emptied

    def _path(self, kind: str, tokens: Sequence[int]) -> list[_Node]:
        """The root, and then the remembered pages that `tokens` fill."""
        path = [self._roots.setdefault(kind, _Node())]
        while len(key := _key(tokens, len(path) - 1)) > PAGE and key in path[-1].children:
            path.append(path[-1].children[key])
        return path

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
        doomed = [node]
        while doomed:
            node = doomed.pop()
            doomed += node.children.values()
            del self._remembered[node.page]
            if node.page not in self._users:
                self._free.append(node.page)


def _key(tokens: Sequence[int], page_index: int) -> Key:
    return tuple(tokens[page_index * PAGE : (page_index + 1) * PAGE + 1])


def _common(a: Key, b: Key) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

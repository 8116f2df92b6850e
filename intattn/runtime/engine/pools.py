"""Which of a group's pages are free, and which the prefix cache holds."""

import heapq
import weakref
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from .groups import Group
from .past import Page


class Pool:
    def __init__(self, group: Group) -> None:
        self.group, self.is_used = group, group.page_bytes > 0
        # By owner and then by prefix, the least recently used first.
        self.cached: defaultdict[int, OrderedDict[bytes, Page]] = defaultdict(OrderedDict)
        self.epoch = 0  # rises whenever pages get other numbers
        self._watchers: dict[int, weakref.KeyedRef] = {}  # by page number; each joins `_dropped` when its page dies
        self._dropped: list[weakref.KeyedRef] = []
        self._free = list(range(group.pages))  # a heap: the lowest go first, so a sequence is mostly contiguous

    def count_free(self) -> int:
        while self._dropped:
            heapq.heappush(self._free, self._dropped.pop().key)
        return len(self._free)

    def forget_one(self) -> bool:
        """Drops a page from the largest cache, if there is any."""
        largest = max(self.cached.values(), key=len, default=None)
        return bool(largest and largest.popitem(last=False))

    def take(self, count: int) -> tuple[Page, ...]:
        """Of those that are free. An interrupt here can at worst leave a page unused."""
        pages = tuple(Page(heapq.heappop(self._free)) for _ in range(count))
        self._watchers.update((page.number, self._watcher(page)) for page in pages)
        return pages

    def grow(self, pages: int) -> None:
        before = self.group.pages
        self.group.resize(pages)
        self._free += range(before, pages)  # above every number in the heap, so it stays one

    def shrink(self) -> None:
        """To the pages in use, which move down for that. An interrupt can at worst leave some unused."""
        live = [page for watcher in self._watchers.values() if (page := watcher())]
        if len(live) == self.group.pages:
            return
        self._free.clear()
        self._dropped.clear()
        moving = [page for page in live if page.number >= len(live)]
        targets = sorted(set(range(len(live))) - {page.number for page in live})
        self.group.copy([page.number for page in moving], targets)
        self.epoch += 1
        for page, number in zip(moving, targets, strict=True):
            page.number = number
        self._watchers = {page.number: self._watcher(page) for page in live}
        self.group.resize(len(live))

    def _watcher(self, page: Page) -> weakref.KeyedRef:
        return weakref.KeyedRef(page, self._dropped.append, page.number)


class Pools(NamedTuple):
    full: Pool
    sliding: Pool
    states: Pool

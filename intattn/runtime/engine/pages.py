"""Which sequence has which page of keys and values, and the cache of prompt prefixes.

Python counts the references: a page is free once no `Page` object names it. So there are no counts that an interrupt
could leave half updated. Nothing that a token needs here costs more as its sequence grows.
"""

import heapq
import sys
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from ...backend import Array
from .engine import PAGE_SIZE, Engine
from .memory import can_allocate, memory_limit

PREFIX_CACHE_BYTES = 64 << 20
_SPARE_SHARE = 16  # a sequence grows by at least 1/16 of its pages, since growing copies its table

# Not numpy, whose every operation is slow once a pass's weights have emptied the caches.
Tokens: TypeAlias = "array[int]"


def as_tokens(ids: Iterable[int] = ()) -> Tokens:
    return array("q", ids)


@dataclass(eq=False)
class Page:
    number: int
    shared: bool = False  # once set, whoever wants to write takes a copy


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Past(NamedTuple):
    """The tokens of a sequence and where their keys and values lie. It is replaced whole, never changed."""

    log: Tokens = as_tokens()  # begins with the tokens; a longer past that grew from this one appends to it
    length: int = 0
    pages: tuple[Page, ...] = ()  # may include spare ones for tokens to come
    table: Array = np.zeros(0, np.int64)  # their numbers

    @property
    def tokens(self) -> Tokens:
        return self.log[: self.length]

    def slots(self, start: int = 0) -> Array:
        page, within = np.divmod(np.arange(start, self.length), PAGE_SIZE)
        return self.table[page] * PAGE_SIZE + within

    def extended(self, tokens: Tokens) -> "Past":
        """With more tokens, for which its pages have room."""
        is_longest = 0 < self.length == len(self.log)
        log = self.log if is_longest else self.tokens
        log.extend(tokens)
        return Past(log, len(log), self.pages, self.table)

    def cut(self, length: int) -> "Past":
        count = pages_for(length)
        return Past(self.log[:length], length, self.pages[:count], self.table[:count])

    def rewound(self, length: int) -> "Past":
        """`cut` at a fixed cost, for an owner who drops this past. It keeps its pages, so none may be shared there."""
        del self.log[length:]
        return Past(self.log, length, self.pages, self.table)

    def share(self, length: int) -> "Past":
        """The first tokens, for a second owner."""
        past = self.cut(length)
        for page in past.pages:
            page.shared = True
        return past

    def on_pages(self, kept: int, new: tuple[Page, ...]) -> "Past":
        """The same tokens, on its first `kept` pages and then the new ones."""
        table = np.concatenate([self.table[:kept], np.array([page.number for page in new], np.int64)])
        return Past(self.log, self.length, self.pages[:kept] + new, table)


def _prefix_keys(tokens: Tokens) -> Iterator[bytes]:
    """For each full page, a hash of every token up to its end."""
    hasher = blake3()
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        hasher.update(tokens[end - PAGE_SIZE : end].tobytes())
        yield hasher.digest()


class Pages:
    """Hands out an engine's pages. Its caller holds the engine's lock."""

    def __init__(self, engine: Engine, memory: int | None = None) -> None:
        """`memory` is a budget in bytes. The prefix cache may fill it, and gives way to any request."""
        self._engine = engine
        self._watchers: dict[int, weakref.KeyedRef] = {}  # by page number; each joins `_dropped` when its page dies
        self._dropped: list[weakref.KeyedRef] = []
        self._free = list(range(engine.pages))  # a heap: the lowest go first, so a sequence is mostly contiguous
        self._prefixes: OrderedDict[bytes, Page] = OrderedDict()  # the least recently used first
        self._page_bytes = PAGE_SIZE * engine.token_bytes
        self._prefix_limit = (memory or PREFIX_CACHE_BYTES) // self._page_bytes
        self._budget = (memory or sys.maxsize) // self._page_bytes
        if not self._budget:
            raise ValueError(f"memory must hold one page of keys and values, {self._page_bytes} bytes, not {memory}")

    @property
    def most_tokens(self) -> int:
        return self._budget * PAGE_SIZE

    def raise_budget(self, tokens: int) -> None:
        self._budget = self._prefix_limit = max(self._budget, tokens // PAGE_SIZE)

    def lower_budget(self, tokens: int) -> bool:
        """Returns whether it could. Pools that are too large start again empty, so no sequence may hold a page."""
        budget = min(self._budget, tokens // PAGE_SIZE)
        if self._engine.pages > budget:
            self._prefixes.clear()
            if any(watcher() is not None for watcher in self._watchers.values()):
                return False
            self._watchers.clear()
            self._dropped.clear()
            self._free.clear()
            self._engine.empty_pools()
        self._budget = self._prefix_limit = budget
        return True

    def reserve(self, past: Past, length: int) -> Past:
        """The same tokens, on pages that their owner may fill up to `length`."""
        last, filled = divmod(past.length, PAGE_SIZE)
        if filled and past.pages[last].shared:
            own = past.on_pages(last, self._take(pages_for(length) - last))
            source, target = past.slots(last * PAGE_SIZE), own.slots(last * PAGE_SIZE)
            for store in self._engine.stores:
                store.copy(source, target)
            return own
        held = len(past.pages)
        missing = pages_for(length) - held
        return past.on_pages(held, self._take(missing, held // _SPARE_SHARE)) if missing > 0 else past

    def recall(self, tokens: Tokens) -> Past:
        """The longest start of `tokens` that the prefix cache holds."""
        found = []
        for key in _prefix_keys(tokens):
            if key not in self._prefixes:
                break
            found.append(self._prefixes[key])
        return Past().on_pages(0, tuple(found)).extended(tokens[: len(found) * PAGE_SIZE])

    def remember(self, past: Past) -> None:
        full = past.share(min(past.length // PAGE_SIZE, self._prefix_limit) * PAGE_SIZE)
        # From the end, so that a prefix is dropped only after everything that continues it.
        for key, page in reversed(list(zip(_prefix_keys(full.tokens), full.pages, strict=True))):
            self._prefixes.setdefault(key, page)
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._prefix_limit:
            self._prefixes.popitem(last=False)

    def _take(self, count: int, welcome: int = 0) -> tuple[Page, ...]:
        """That many, or up to `welcome` if they are free. An interrupt here can at worst leave a page unused."""
        if count > self._count_free():
            self._grow(self._engine.pages + count - len(self._free))
        while count > self._count_free() and self._prefixes and count <= self._engine.pages:
            self._prefixes.popitem(last=False)
        if count > len(self._free):
            raise MemoryError(f"{count} more pages are not there")
        taken = max(count, min(welcome, len(self._free)))
        return tuple(self._watched(heapq.heappop(self._free)) for _ in range(taken))

    def _count_free(self) -> int:
        while self._dropped:
            heapq.heappush(self._free, self._dropped.pop().key)
        return len(self._free)

    def _watched(self, number: int) -> Page:
        page = Page(number)
        self._watchers[number] = weakref.KeyedRef(page, self._dropped.append, number)
        return page

    def _grow(self, needed: int) -> None:
        """Growing copies the pools, so it doubles them where memory allows."""
        before = self._engine.pages
        for pages in (min(max(needed, 2 * before), self._budget), min(needed, self._budget)):
            if pages > before and self._has_room(pages):
                self._engine.grow(pages)
                self._free += range(before, pages)  # above every number in the heap, so it stays one
                return

    def _has_room(self, pages: int) -> bool:
        """Asked first, since pools that had grown for only some layers would keep their memory."""
        engine, total = self._engine, pages * self._page_bytes
        added = total - engine.pages * self._page_bytes
        being_copied = total // len(engine.stores)
        return engine.weight_bytes + total <= memory_limit() and can_allocate(added + being_copied)

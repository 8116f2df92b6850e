"""Which sequence has which page of keys and values, and the cache of prompt prefixes.

Python counts the references: a page is free once no `Page` object names it. So there are no finalizers, and no counts
that an interrupt could leave half updated.
"""

import weakref
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from ...backend import Array
from .engine import PAGE_SIZE, Engine

PREFIX_CACHE_BYTES = 64 << 20

# Not numpy, whose every operation is slow once a step's weights have emptied the caches. Never changed in place.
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

    tokens: Tokens = as_tokens()
    pages: tuple[Page, ...] = ()  # may include spare ones for tokens to come
    table: tuple[int, ...] = ()  # their numbers

    def slots(self, start: int = 0) -> Array:
        page, within = np.divmod(np.arange(start, len(self.tokens)), PAGE_SIZE)
        return np.array(self.table, np.int64)[page] * PAGE_SIZE + within

    def cut(self, length: int) -> "Past":
        count = pages_for(length)
        return Past(self.tokens[:length], self.pages[:count], self.table[:count])

    def share(self, length: int) -> "Past":
        """The first tokens, for a second owner."""
        past = self.cut(length)
        for page in past.pages:
            page.shared = True
        return past


def _past(tokens: Tokens, pages: tuple[Page, ...]) -> Past:
    return Past(tokens, pages, tuple(page.number for page in pages))


def _prefix_keys(tokens: Tokens) -> Iterator[bytes]:
    """For each full page, a hash of every token up to its end."""
    hasher = blake3()
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        hasher.update(tokens[end - PAGE_SIZE : end].tobytes())
        yield hasher.digest()


class Pages:
    """Hands out an engine's pages. Its caller holds the engine's lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._holders: dict[int, weakref.ref[Page]] = {}
        self._prefixes: OrderedDict[bytes, Page] = OrderedDict()  # the least recently used first
        shapes = [store.shape for store in engine.stores]
        token_bytes = sum(2 * shape.kv_heads * (shape.head_dim * (3 if shape.wide else 1) + 4) for shape in shapes)
        self._prefix_limit = PREFIX_CACHE_BYTES // (token_bytes * PAGE_SIZE)

    def reserve(self, past: Past, length: int) -> Past:
        """The same tokens, on pages that their owner may fill up to `length`."""
        last, filled = divmod(len(past.tokens), PAGE_SIZE)
        if filled and past.pages[last].shared:
            own = _past(past.tokens, past.pages[:last] + self._take(pages_for(length) - last))
            source, target = past.slots(last * PAGE_SIZE), own.slots(last * PAGE_SIZE)
            for store in self._engine.stores:
                store.restore(target, store.export(source))
            return own
        missing = pages_for(length) - len(past.pages)
        return _past(past.tokens, past.pages + self._take(missing)) if missing > 0 else past

    def recall(self, tokens: Tokens) -> Past:
        """The longest start of `tokens` that the prefix cache holds."""
        found = []
        for key in _prefix_keys(tokens):
            if key not in self._prefixes:
                break
            found.append(self._prefixes[key])
        return _past(tokens[: len(found) * PAGE_SIZE], tuple(found))

    def remember(self, past: Past) -> None:
        full = past.share(min(len(past.tokens) // PAGE_SIZE, self._prefix_limit) * PAGE_SIZE)
        # From the end, so that a prefix is dropped only after everything that continues it.
        for key, page in reversed(list(zip(_prefix_keys(full.tokens), full.pages, strict=True))):
            self._prefixes.setdefault(key, page)
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._prefix_limit:
            self._prefixes.popitem(last=False)

    def _take(self, count: int) -> tuple[Page, ...]:
        """The lowest free pages, so that a sequence is mostly contiguous."""
        holders = self._holders
        free = (n for n in range(len(holders) + count) if n not in holders or holders[n]() is None)
        pages = tuple(map(Page, islice(free, count)))
        if pages[-1].number >= self._engine.pages:  # growing copies the pools, so it doubles them
            self._engine.grow(max(pages[-1].number + 1, 2 * self._engine.pages))
        holders.update({page.number: weakref.ref(page) for page in pages})
        return pages

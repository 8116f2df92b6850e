"""The cache of prompt prefixes. A prefix can be taken up where every group has what follows from it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from blake3 import blake3

from ...backend import window_start
from .groups import PAGE_SIZE
from .past import Page, Past, Shelf, Tokens, last_boundary
from .pools import Pools


class CacheOwner(NamedTuple):
    """Each has its own cache and an equal share of the room, so one's prompts neither serve nor evict another's."""

    number: int = 0
    among: int = 1


def turn_mark(prompt_length: int) -> int:
    """Where a chat's next turn can take up this one, even if the template rewrites the opening of the reply."""
    return last_boundary(prompt_length - PAGE_SIZE + 1)


def _prefix_keys(tokens: Tokens) -> Iterator[bytes]:
    """For each full page, a hash of every token up to its end."""
    hasher = blake3()
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        hasher.update(tokens[end - PAGE_SIZE : end].tobytes())
        yield hasher.digest()


def recall(pools: Pools, owner: CacheOwner, window: int, tokens: Tokens) -> tuple[Past, int]:
    """The longest start of `tokens` that the cache can go on from; and where they leave all that it has seen, if known.

    A snapshot at the second serves the next prompt that shares as much.
    """
    full, sliding, states = pools
    in_full, in_sliding, in_states = (pool.cached[owner.number] for pool in pools)
    keys = list(takewhile(lambda key: key in in_full or not full.is_used, _prefix_keys(tokens)))
    branch = len(keys) * PAGE_SIZE * full.is_used
    for count in range(len(keys), 0, -1):
        length, state = count * PAGE_SIZE, in_states.get(keys[count - 1])
        first = window_start(length, window) // PAGE_SIZE
        seen = range(first, count if sliding.is_used else 0)
        if (state or not states.is_used) and all(keys[page] in in_sliding for page in seen):
            pages = tuple(in_full[key] for key in keys[: count * full.is_used])
            windowed = Shelf(tuple(in_sliding[keys[page]] for page in seen), first, window)
            return Past(tokens[:length], length, Shelf(pages), windowed, state), branch
    return Past(), branch


def remember(pools: Pools, owner: CacheOwner, limits: list[int], past: Past) -> None:
    """`limits` are the owner's pages of each pool."""
    keys, recents = list(_prefix_keys(past.tokens)), past.recents
    caches = in_full, in_sliding, in_states = [pool.cached[owner.number] for pool in pools]
    _enter(in_full, zip(keys[: limits[0]], past.full.pages, strict=False))
    for length, shelf, state in recents:
        _enter(in_sliding, zip(keys[shelf.first : length // PAGE_SIZE], shelf.pages, strict=False))
        if state and length % PAGE_SIZE == 0:
            _enter(in_states, [(keys[length // PAGE_SIZE - 1], state)])
    for cache, limit in zip(caches, limits, strict=True):
        while len(cache) > limit:
            cache.popitem(last=False)


def _enter(cache: OrderedDict[bytes, Page], entries: Iterable[tuple[bytes, Page]]) -> None:
    """From the end, so that a prefix is dropped only after everything that continues it."""
    for key, page in reversed(list(entries)):
        page.shared = True
        cache.setdefault(key, page)
        cache.move_to_end(key)

"""The cache of prompt prefixes. A prefix can be taken up where every group has what follows from it."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from blake3 import blake3

from ...backend import window_start
from .groups import PAGE_SIZE
from .past import Page, Past, Shelf, Tokens, last_boundary
from .pools import Pool, Pools


def turn_mark(prompt_length: int) -> int:
    """Where a chat's next turn can take up this one, even if the template rewrites the opening of the reply."""
    return last_boundary(prompt_length - PAGE_SIZE + 1)


def _prefix_keys(tokens: Tokens) -> Iterator[bytes]:
    """For each full page, a hash of every token up to its end."""
    hasher = blake3()
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        hasher.update(tokens[end - PAGE_SIZE : end].tobytes())
        yield hasher.digest()


def recall(pools: Pools, window: int, tokens: Tokens) -> tuple[Past, int]:
    """The longest start of `tokens` that the cache can go on from; and where they leave all that it has seen, if known.

    A snapshot at the second serves the next prompt that shares as much.
    """
    full, sliding, states = pools
    keys = list(takewhile(lambda key: key in full.cached or not full.is_used, _prefix_keys(tokens)))
    branch = len(keys) * PAGE_SIZE * full.is_used
    for count in range(len(keys), 0, -1):
        length, state = count * PAGE_SIZE, states.cached.get(keys[count - 1])
        first = window_start(length, window) // PAGE_SIZE
        seen = range(first, count if sliding.is_used else 0)
        if (state or not states.is_used) and all(keys[page] in sliding.cached for page in seen):
            pages = tuple(full.cached[key] for key in keys[: count * full.is_used])
            windowed = Shelf(tuple(sliding.cached[keys[page]] for page in seen), first, window)
            return Past(tokens[:length], length, Shelf(pages), windowed, state), branch
    return Past(), branch


def remember(pools: Pools, limits: list[int], past: Past) -> None:
    """`limits` are each pool's pages."""
    keys, recents = list(_prefix_keys(past.tokens)), past.recents
    _enter(pools.full, zip(keys[: limits[0]], past.full.pages, strict=False))
    for length, shelf, state in recents:
        _enter(pools.sliding, zip(keys[shelf.first : length // PAGE_SIZE], shelf.pages, strict=False))
        if state and length % PAGE_SIZE == 0:
            _enter(pools.states, [(keys[length // PAGE_SIZE - 1], state)])
    for pool, limit in zip(pools, limits, strict=True):
        while len(pool.cached) > limit:
            pool.cached.popitem(last=False)


def _enter(pool: Pool, entries: Iterable[tuple[bytes, Page]]) -> None:
    """From the end, so that a prefix is dropped only after everything that continues it."""
    for key, page in reversed(list(entries)):
        page.shared = True
        pool.cached.setdefault(key, page)
        pool.cached.move_to_end(key)

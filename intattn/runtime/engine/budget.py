"""One budget of memory for the pools of all groups. What is only kept in case gives way to what a pass needs."""

import sys
import weakref
from bisect import bisect_right

from ...backend import BAND
from ..tables.limits import MAX_CONTEXT, MAX_FREE_REWIND
from .engine import Engine
from .groups import PAGE_SIZE, pages_for
from .memory import can_allocate, memory_limit
from .past import Page, Snapshot
from .pools import Pool, Pools

# By default, the prefix cache holds this much of each group, within a share of the memory that the weights leave.
_CACHED_TOKENS = 32_768  # or the model's context, if that is longer
_CACHED_WINDOWS = 2, 16  # at least, one for a prompt's end and one for the reply's; and at most
_CACHED_STATES = 8, 32  # the same, with two for each chat
_CACHE_SHARE = 4


class Budget:
    def __init__(self, engine: Engine, memory: int | None, chunk_tokens: int) -> None:
        """`memory` is in bytes. The prefix cache may fill it."""
        self._engine, self._groups, self._is_set = engine, engine.groups, memory is not None
        self.pools = Pools(*map(Pool, engine.groups.each))
        self.snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._used = [pool for pool in self.pools if pool.is_used]
        self._window_pages = pages_for(engine.groups.sliding.window + MAX_FREE_REWIND + BAND) + 1
        self._passing_pages = 2 * pages_for(chunk_tokens) + 1  # of the last pass and of this one
        self._spare, self._headroom = max(memory_limit() - engine.weight_bytes, 0), 0
        self._set(memory or sys.maxsize)
        if not self.most_tokens:
            least = self.bytes_for(PAGE_SIZE)
            raise ValueError(f"memory must hold one page of each of the caches, {least} bytes, not {memory}")

    def bytes_for(self, tokens: int) -> int:
        """That a sequence needs by itself. A pass reads one state, and writes another."""
        (full, sliding, states), pages = self._groups, pages_for(tokens)
        windowed = min(pages, self._window_pages + self._passing_pages)
        return pages * full.page_bytes + windowed * sliding.page_bytes + 2 * bool(tokens) * states.page_bytes

    def change(self, memory: int) -> bool:
        """Returns whether it could: sequences may hold more."""
        if self._groups.bytes_held > memory:
            self._free_all_that_can_go()
            for pool in self._used:
                pool.shrink()
        if self._groups.bytes_held > memory:
            return False
        self._is_set = True
        self._set(memory)
        return True

    def cache_limits(self, owners: int) -> list[int]:
        """The pages of each group that the prefix cache may hold for one of that many owners."""
        room = (self.memory if self._is_set else self._spare // _CACHE_SHARE) // (len(self._used) * owners)
        full, sliding, states = (room // (group.page_bytes or 1) for group in self._groups.each)
        if not self._is_set:
            full = min(full, pages_for(max(_CACHED_TOKENS, self._engine.config.context)))
            sliding, states = min(sliding, _CACHED_WINDOWS[1] * self._window_pages), min(states, _CACHED_STATES[1])
        return [full, max(sliding, _CACHED_WINDOWS[0] * self._window_pages), max(states, _CACHED_STATES[0])]

    def leave_room(self, most: int) -> None:
        """Pools stop growing where the process would have less than that left, or two fifths of a small machine."""
        self._headroom = min(most, 2 * self._spare // 5)

    def take(self, pool: Pool, count: int, welcome: int = 0, *, insist: bool = True) -> tuple[Page, ...]:
        """That many, or up to `welcome` if they are free. Unless it may `insist`, it costs no sequence a snapshot."""
        if not self._finds(pool, count) and insist and (len(self._used) > 1 or self.snapshots):
            self._free_all_that_can_go()
            self._finds(pool, count, takes_any_spare=True)
        if count > (free := pool.count_free()):
            raise MemoryError(f"{count} more pages are not there")
        return pool.take(max(count, min(welcome, free)))

    def _set(self, memory: int) -> None:
        self.memory, self.most_tokens = memory, tokens_in(memory, self)

    def _free_all_that_can_go(self) -> None:
        for snapshot in list(self.snapshots):
            snapshot.recent = None
        for pool in self._used:
            pool.cached.clear()

    def _finds(self, pool: Pool, count: int, takes_any_spare: bool = False) -> bool:
        if count <= pool.count_free() or self._grows(pool, count):
            return True
        for other in self._used:
            if other is not pool and 4 * other.count_free() > (0 if takes_any_spare else other.group.pages):
                other.shrink()
                if self._grows(pool, count):
                    return True
        while pool.count_free() < count <= pool.group.pages and pool.forget_one():
            pass
        return count <= pool.count_free()

    def _grows(self, pool: Pool, count: int) -> bool:
        """Growing copies keys and values, so it doubles them where memory allows, and leaves other pools a share."""
        group = pool.group
        most = group.pages + (self.memory - self._groups.bytes_held) // group.page_bytes
        needed = min(group.pages + count - pool.count_free(), most)
        cache = self.cache_limits(1)[self.pools.index(pool)]
        doubled = (
            min(2 * group.pages, 5 * cache // 4) if group.pages < cache else 2 * group.pages
        )  # a full cache grows no more
        ample = min(max(needed, doubled), needed + (most - needed) // len(self._used))
        for pages in (ample, needed) if group.pieces else (needed,):
            if pages > group.pages and self._has_room(pool, pages):
                pool.grow(pages)
                break
        return count <= pool.count_free()

    def _has_room(self, pool: Pool, pages: int) -> bool:
        """Asked first, since pools that had grown for only some layers would keep their memory."""
        group = pool.group
        added, being_copied = (
            (pages - group.pages) * group.page_bytes,
            group.pieces and pages * group.page_bytes // group.pieces,
        )
        fits = self._engine.weight_bytes + self._groups.bytes_held + added + self._headroom <= memory_limit()
        return fits and can_allocate(added + being_copied + self._headroom)


def tokens_in(memory: int, *budgets: Budget) -> int:
    """The longest sequence, in whole pages, that all these models can hold at once."""
    lengths = range(PAGE_SIZE, MAX_CONTEXT, PAGE_SIZE)
    return bisect_right(lengths, memory, key=lambda n: sum(budget.bytes_for(n) for budget in budgets)) * PAGE_SIZE

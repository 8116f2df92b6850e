"""Gives pasts the pages that their passes need. Nothing that a token needs here costs more as its sequence grows."""

from typing import NamedTuple

from ...backend import window_start
from ..tables.limits import MAX_FREE_REWIND
from . import prefixes
from .budget import Budget
from .engine import Engine
from .groups import PAGE_SIZE, pages_for
from .past import Keeping, Page, Past, Recent, Shelf, Snapshot, Tokens
from .placing import Chunk
from .pools import Pool

_SPARE_SHARE = 16  # a sequence grows by at least 1/16 of its pages, since growing copies its table


class Advance(NamedTuple):
    """One sequence's part in a pass."""

    tokens: Tokens
    past: Past  # after them
    states: list[tuple[int, Page | None]]  # by position: the one that it starts from, and each that it writes


class Pages:
    """Its caller holds the engine's lock."""

    def __init__(self, engine: Engine, memory: int | None, chunk_tokens: int) -> None:
        self.budget = Budget(engine, memory, chunk_tokens)
        self.pools, self._groups = self.budget.pools, engine.groups
        self._forgets = self.pools.sliding.is_used or self.pools.states.is_used

    @property
    def epoch(self) -> int:
        full, sliding, states = self.pools
        return full.epoch + sliding.epoch + states.epoch

    def reserve(self, past: Past, length: int) -> Past:
        """The same tokens, with room up to `length` in the layers that keep every token."""
        if not self.pools.full.is_used:
            return past
        shelf = self._filled(self.pools.full, past.full, past.length, length, len(past.full.pages) // _SPARE_SHARE)
        return past if shelf is past.full else past._replace(full=shelf)

    def prepare(self, past: Past, length: int) -> Past:
        """The same tokens, ready for one pass up to `length`. Windows let go of their oldest pages."""
        past = self.reserve(past, length)
        if self.pools.sliding.is_used:
            shelf, window = past.sliding, self._groups.sliding.window
            first = max(window_start(past.length - MAX_FREE_REWIND, window) // PAGE_SIZE, shelf.first)
            if (first, window) != (shelf.first, shelf.window):
                shelf = Shelf(shelf.pages[first - shelf.first :], first, window)
            shelf = self._filled(self.pools.sliding, shelf, past.length, length)
            past = past if shelf is past.sliding else past._replace(sliding=shelf)
        if self.pools.states.is_used and not past.next_state:
            past = past._replace(next_state=self.budget.take(self.pools.states, 1)[0])
        return past

    def advance(self, before: Past, tokens: Tokens, keeping: Keeping) -> Advance:
        """Of a past that is prepared for them."""
        after = before.extended(tokens)
        if not self._forgets:
            return Advance(tokens, after, [])
        start, state, snapshots = before.length, before.state, keeping.thinned(before.snapshots, before.length)
        states = [(start, state)]
        first_new = start + any(snapshot.length == start and snapshot.recent for snapshot in snapshots[-1:])
        for position in sorted(mark for mark in keeping.positions(after.length) if first_new <= mark < after.length):
            if after.state and position > start:
                try:
                    (state,) = self.budget.take(self.pools.states, 1, insist=False)
                except MemoryError:
                    if position == keeping.guesses_from:
                        raise
                    continue
                states.append((position, state))
            snapshots += (self._snapshot(Recent(position, after.sliding.cut(position), state)),)
        after = after if snapshots is after.snapshots else after._replace(snapshots=snapshots)
        return Advance(tokens, after, [*states, (after.length, after.state)] if after.state else [])

    def chunk(self, advance: Advance) -> Chunk:
        """It holds until the epoch changes."""
        tokens, past, states = advance
        start, table = past.length - len(tokens), past.full.table(self.pools.full.epoch)
        if not self._forgets:
            return Chunk(tokens, start, table)
        group = self._groups.states
        arrays = [(position, group.arrays[page.number] if page else group.empty) for position, page in states]
        return Chunk(tokens, start, table, past.sliding.table(self.pools.sliding.epoch), past.sliding.first, arrays)

    def adopted(self, tokens: Tokens, first_key: int) -> Past:
        sliding = Shelf((), first_key // PAGE_SIZE, self._groups.sliding.window)
        past = self.reserve(Past(sliding=sliding), len(tokens))
        if self.pools.sliding.is_used:
            sliding = self._filled(self.pools.sliding, sliding, first_key, len(tokens))
        state = self.budget.take(self.pools.states, 1)[0] if self.pools.states.is_used else None
        snapshots = (self._snapshot(Recent(len(tokens), sliding, state)),) if self._forgets else ()
        return Past(tokens, len(tokens), past.full, sliding, state, snapshots)

    def recall(self, owner: prefixes.CacheOwner, tokens: Tokens) -> tuple[Past, int]:
        return prefixes.recall(self.pools, owner, self._groups.sliding.window, tokens)

    def remember(self, owner: prefixes.CacheOwner, past: Past) -> None:
        prefixes.remember(self.pools, owner, self.budget.cache_limits(owner.among), past)

    def _snapshot(self, recent: Recent) -> Snapshot:
        self.budget.snapshots.add(snapshot := Snapshot(recent.length, recent))
        return snapshot

    def _filled(self, pool: Pool, shelf: Shelf, start: int, end: int, welcome: int = 0) -> Shelf:
        """With pages that its owner may write, for the tokens from `start` to `end`."""
        last, filled = divmod(start, PAGE_SIZE)
        if filled and (shared := shelf.pages[last - shelf.first]).shared:
            own = self.budget.take(pool, pages_for(end) - last)
            pool.group.copy([shared.number], [own[0].number])
            return Shelf(shelf.pages[: last - shelf.first] + own, shelf.first, shelf.window)
        if (missing := pages_for(end) - shelf.end) <= 0:
            return shelf
        return Shelf(shelf.pages + self.budget.take(pool, missing, welcome), shelf.first, shelf.window)

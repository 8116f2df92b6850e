"""The tokens of a sequence, and where its caches lie.

Python counts the references: a page is free once no `Page` object names it. So there are no counts that an interrupt
could leave half updated. Windows and states forget, so a past that is cut may end earlier than was asked, at a
snapshot. Its owner then feeds the rest again, which gives the same bits.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from ...backend import Array, window_start
from .groups import PAGE_SIZE, pages_for

# Not numpy, whose every operation is slow once a pass's weights have emptied the caches.
Tokens: TypeAlias = "array[int]"


def as_tokens(ids: Iterable[int] = ()) -> Tokens:
    return array("q", ids)


def last_boundary(length: int) -> int:
    """Where the page of a sequence's last token starts."""
    return max(length - 1, 0) // PAGE_SIZE * PAGE_SIZE


@dataclass(eq=False)
class Page:
    number: int
    shared: bool = False  # once set, whoever wants to write takes a copy


class Shelf:
    """Pages of one group, for a run of tokens from page `first` on. It may have spare ones for tokens to come."""

    def __init__(self, pages: tuple[Page, ...] = (), first: int = 0, window: int = -1) -> None:
        self.pages, self.first, self.window, self.end = pages, first, window, first + len(pages)
        self._table: tuple[int, Array] = -1, np.empty(0)

    def table(self, epoch: int) -> Array:
        """Their numbers, which change only with their pool's epoch."""
        if self._table[0] != epoch:
            self._table = epoch, np.array([page.number for page in self.pages], np.int64)
        return self._table[1]

    def slots(self, epoch: int, start: int, end: int) -> Array:
        page, within = np.divmod(np.arange(start, end), PAGE_SIZE)
        return self.table(epoch)[page - self.first] * PAGE_SIZE + within

    def serves(self, length: int) -> bool:
        return self.first * PAGE_SIZE <= window_start(length, self.window)

    def cut(self, length: int) -> "Shelf":
        return Shelf(self.pages[: pages_for(length) - self.first], self.first, self.window)

    def share(self) -> None:
        for page in self.pages:
            page.shared = True


NO_PAGES = Shelf()


class Recent(NamedTuple):
    """The caches that forget, after `length` tokens."""

    length: int
    sliding: Shelf
    state: Page | None

    def serves(self, length: int) -> bool:
        return length == self.length if self.state else self.sliding.serves(length)


@dataclass(eq=False)
class Snapshot:
    length: int
    recent: Recent | None  # None once memory has run short


class Keeping(NamedTuple):
    """Which snapshots a pass should leave, for an owner who may go back."""

    spares: int = 0  # besides those of the marks: the last page boundary's first, and then ever further apart
    marks: tuple[int, ...] = ()
    guesses_from: int = 0  # a mark that it cannot do without, since the tokens from there on are drafts

    def positions(self, length: int) -> set[int]:
        return {*self.marks, self.guesses_from, last_boundary(length) if self.spares else 0} - {0}

    def thinned(self, snapshots: tuple[Snapshot, ...], length: int) -> tuple[Snapshot, ...]:
        """Keeps the nearest to each position, and of the rest those that save the most tokens for their age."""
        if len(snapshots) <= self.spares:
            return snapshots
        kept = [snapshot for snapshot in snapshots if snapshot.recent]
        nearest = {max((s.length for s in kept if s.length <= mark), default=0) for mark in self.positions(length)}

        def worth(index: int) -> Fraction:
            return Fraction(kept[index].length - (index and kept[index - 1].length), length - kept[index].length + 1)

        while len(others := [i for i, s in enumerate(kept) if s.length not in nearest]) > max(self.spares - 1, 0):
            del kept[min(others, key=worth)]
        return tuple(kept)


class Past(NamedTuple):
    """It is replaced whole, never changed."""

    log: Tokens = as_tokens()  # begins with the tokens; a longer past that grew from this one appends to it
    length: int = 0
    full: Shelf = NO_PAGES
    sliding: Shelf = NO_PAGES
    state: Page | None = None
    snapshots: tuple[Snapshot, ...] = ()  # the oldest first
    next_state: Page | None = None  # room for the state after its next pass

    @property
    def tokens(self) -> Tokens:
        return self.log[: self.length]

    @property
    def recents(self) -> list[Recent]:
        """Its own, and then those of its snapshots, the newest first."""
        earlier = (snapshot.recent for snapshot in reversed(self.snapshots))
        return [Recent(self.length, self.sliding, self.state), *filter(None, earlier)]

    def extended(self, tokens: Tokens) -> "Past":
        """With more tokens, for which it has room."""
        is_longest = 0 < self.length == len(self.log)
        log = self.log if is_longest else self.tokens
        log.extend(tokens)
        return Past(log, len(log), self.full, self.sliding, self.next_state, self.snapshots)

    def cut(self, length: int) -> "Past":
        """The most that it can go on from, of the first `length` tokens."""
        for recent in self.recents:
            if recent.serves(end := min(length, recent.length)):
                shelves = self.full.cut(end), recent.sliding.cut(end)
                return Past(self.log[:end], end, *shelves, recent.state, self._snapshots_to(end))
        return Past()

    def rewound(self, length: int) -> "Past":
        """`cut`, mostly at a fixed cost, for an owner who drops this past. No page may be shared from there on."""
        if not Recent(self.length, self.sliding, self.state).serves(length):
            return self.cut(length)
        del self.log[length:]
        return Past(self.log, length, self.full, self.sliding, self.state, self._snapshots_to(length))

    def share(self, length: int) -> "Past":
        """`cut`, for a second owner."""
        past = self.cut(length)
        for shelf in (past.full, *(recent.sliding for recent in past.recents)):
            shelf.share()
        return past

    def _snapshots_to(self, length: int) -> tuple[Snapshot, ...]:
        return tuple(snapshot for snapshot in self.snapshots if snapshot.length <= length)

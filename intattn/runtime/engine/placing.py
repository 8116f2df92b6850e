"""From the chunks of one pass to what a tier needs to find their caches and their rotations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...backend import Array, GroupPlaces, Placement, Segment, window_start
from ..architectures.config import Config
from .groups import PAGE_SIZE, Groups, pages_for
from .rope import RopeTable


class Chunk(NamedTuple):
    """Tokens that continue one sequence, and where its caches lie."""

    tokens: Sequence[int]
    start: int  # how many come before them
    table: Array  # the numbers of pages enough for both
    sliding_table: Array = np.zeros(0, np.int64)  # the same for the layers with a window
    sliding_first: int = 0  # the pages that the last lacks at its start
    states: Sequence[tuple[int, Array]] = ()  # by position: the one that it starts from, and each that it writes


class Placer:
    def __init__(self, config: Config, groups: Groups) -> None:
        self._config, self._groups = config, groups
        self._ropes = [RopeTable(*rope) for rope in zip(config.ropes, config.rope_dims, strict=True)]

    def placement(self, chunks: Sequence[Chunk], ends_only: bool = False) -> Placement:
        """Of one pass over the chunks' tokens in order, with at most one chunk for a sequence."""
        # Plain loops on lists: the weights have emptied the caches, so each kind of operation costs as if new.
        tokens: list[int] = []
        spans: list[int] = []
        tables, segments = [], []
        first_page = 0
        for new, start, table, _, _, states in chunks:
            end = start + len(new)
            if not 0 <= start < end or (end > len(table) * PAGE_SIZE and self._groups.full.stores):
                raise ValueError("a chunk is empty, or its pages are too few")
            if self._config.learned_positions and end > self._config.context:
                raise ValueError("a chunk goes past the learned positions")
            if min(new) < 0 or max(new) >= self._config.vocab:
                raise ValueError("a chunk names a token outside the vocabulary")
            if self._groups.states.page_bytes:
                segments += _segments(states, start, end, len(tokens))
            spans += 0, len(tokens), len(new), end, start, first_page
            tables.append(table)
            tokens += new
            first_page += len(table)
        turns = []
        for rope in self._ropes:
            for chunk in chunks:
                turns.append(rope.run(chunk.start, chunk.start + len(chunk.tokens)))
        sliding = self._sliding_places(chunks) if self._groups.sliding.stores else None
        full = GroupPlaces(spans, _joined(tables))
        return Placement(tokens, _joined(turns), PAGE_SIZE, full, sliding, segments, ends_only)

    def fixed_placement(self, runs: Sequence[tuple[Sequence[int], int]], room: int, first: int = 0) -> Placement:
        """For an owner with no `Pages`. Each run of tokens, with its start, goes on the next sequence from `first`, and
        each sequence has pages of its own for `room` tokens."""
        pages, count, states = pages_for(room), first + len(runs), self._groups.states
        for group, needed in zip(self._groups.each, (count * pages, count * pages, count), strict=True):
            group.resize(max(group.pages, needed))
        chunks = []
        for index, (tokens, start) in enumerate(runs, first):
            table, state = np.arange(index * pages, (index + 1) * pages), states.arrays[index]
            ends = (start, state if start else states.empty), (start + len(tokens), state)
            chunks.append(Chunk(tokens, start, table, table, 0, ends))
        return self.placement(chunks)

    def _sliding_places(self, chunks: Sequence[Chunk]) -> GroupPlaces:
        spans: list[int] = []
        first_token = first_page = 0
        for new, start, _, table, lacking, _ in chunks:
            first = window_start(start, self._groups.sliding.window)
            keys, skipped = start + len(new) - first, first // PAGE_SIZE - lacking
            if skipped < 0 or skipped + pages_for(keys) > len(table):
                raise ValueError("a chunk's pages do not cover its window")
            spans += 0, first_token, len(new), keys, start - first, first_page + skipped
            first_token += len(new)
            first_page += len(table)
        return GroupPlaces(spans, _joined([chunk.sliding_table for chunk in chunks]))


def _segments(states: Sequence[tuple[int, Array]], start: int, end: int, first_token: int) -> list[Segment]:
    pairs = list(pairwise(states))
    if not pairs or (states[0][0], states[-1][0]) != (start, end) or any(a >= b for (a, _), (b, _) in pairs):
        raise ValueError("a chunk's states must lead from its start to its end")
    return [Segment(first_token + position - start, source, target) for (_, source), (position, target) in pairs]


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)

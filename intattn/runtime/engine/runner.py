"""An engine that threads and forked processes can share, run in slices short enough to interrupt."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import floats
from ...backend import Array
from .engine import Engine
from .pages import Pages, Past, Tokens, as_tokens

CHUNK_TOKENS = 192  # this and LOGIT_ROWS are multiples of every tier's tile height
LOGIT_ROWS = 48
_SLICE_NANOSECONDS = 250_000_000  # neither Ctrl-C nor another thread gets a turn inside a slice


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.pages = engine, Pages(engine)
        self.lock = threading.Lock()  # over both
        self.pace = _SLICE_NANOSECONDS  # of one token through one layer, as last seen
        with _registry_lock:
            _runners.add(self)

    def checked_ids(self, ids: Any, name: str, *, after: int = 0) -> Tokens:
        """A private copy of token ids that are to follow `after` others."""
        config = self.engine.config
        is_one_int = type(ids) is list and len(ids) == 1 and type(ids[0]) is int  # as a decoding loop passes
        if is_one_int and 0 <= ids[0] < config.vocab and after < config.context:
            return as_tokens(ids)
        if isinstance(ids, str | bytes):
            raise TypeError(f"{name} must be token ids, not {type(ids).__name__}")
        tokens = floats.as_integers(ids, name)
        if tokens.ndim != 1:
            raise ValueError(f"{name} must be a flat list of token ids, not of shape {tokens.shape}")
        if not len(tokens):
            raise ValueError(f"{name} is empty: it needs at least one token")
        if after + len(tokens) > config.context:
            raise ValueError(f"{name} needs {after + len(tokens)} tokens, but the model's context is {config.context}")
        if tokens.view(np.uint64).max() >= config.vocab:
            bad = tokens[tokens.view(np.uint64) >= config.vocab][0]
            raise ValueError(f"{name} holds token id {bad}, out of range for a vocabulary of {config.vocab}")
        return as_tokens(tokens.tobytes())

    def reserve(self, past: Past, length: int) -> Past:
        with self.lock:
            return self.pages.reserve(past, length)

    def flights(self, past: Past, tokens: Tokens) -> Iterator["Flight"]:
        """One for each chunk. The caller lands each before it asks for the next."""
        if len(tokens) > CHUNK_TOKENS:
            past = self.reserve(past, len(past.tokens) + len(tokens))
        for start in range(0, len(tokens), CHUNK_TOKENS):
            flight = Flight(self, [(past, tokens[start : start + CHUNK_TOKENS])])
            yield flight
            (past,) = flight.pasts

    def logit_rows(self, tokens: Tokens, first: int = 0) -> Iterator[Array]:
        """The logits of tokens[first:], from a prefill of its own that holds only a few rows at a time."""
        for index, flight in enumerate(self.flights(Past(), tokens)):
            flight.run()
            for row in range(max(first - index * CHUNK_TOKENS, 0), flight.rows, LOGIT_ROWS):
                yield from flight.logits(list(range(row, min(row + LOGIT_ROWS, flight.rows))))


class Flight:
    """New tokens of some sequences, on their way through the layers.

    It writes only beyond each past's end, so dropping it changes nothing. One that has raised must be dropped.
    """

    def __init__(self, runner: Runner, feeds: list[tuple[Past, Tokens]]) -> None:
        self._runner = runner
        self.pasts: list[Past] = []  # valid once no layer is left
        chunks = []
        with runner.lock:
            for past, tokens in feeds:
                before, pages, table = runner.pages.reserve(past, len(past.tokens) + len(tokens))
                chunks.append((tokens, len(before), table))
                self.pasts.append(Past(before + tokens, pages, table))
            self._pass = runner.engine.begin(chunks)
        self.rows = self._pass.rows

    @property
    def layers_left(self) -> int:
        return self._pass.layers_left

    def run(self, layers: int | None = None) -> int:
        """Advances by up to that many layers, or by all, and returns how many it was."""
        runner = self._runner
        left = total = self._pass.layers_left if layers is None else min(layers, self.layers_left)
        while left:
            fitting = _SLICE_NANOSECONDS // (runner.pace * self.rows)
            count = left if left <= fitting else fitting or 1
            with runner.lock:
                start = time.monotonic_ns()
                self._pass.run(count)
                runner.pace = (time.monotonic_ns() - start) // (count * self.rows) + 1
            left -= count
        return total

    def logits(self, rows: list[int]) -> Array:
        """Of some rows, in rising order. A pass that decodes has them all at hand."""
        ready = self._pass.all_logits
        if ready is not None and len(rows) == self.rows:
            return ready
        with self._runner.lock:
            return self._pass.logits(rows)


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
_registry_lock = threading.Lock()
_forking = threading.local()


def _hold_locks() -> None:
    """A child must not inherit an engine in the middle of another thread's slice."""
    _forking.locks = []
    _registry_lock.acquire()
    _forking.locks.append(_registry_lock)
    for runner in list(_runners):
        runner.lock.acquire()
        _forking.locks.append(runner.lock)


def _release_locks() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_locks, after_in_parent=_release_locks, after_in_child=_release_locks)

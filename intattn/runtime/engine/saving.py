"""A past's caches in the form that a saved state has them, and back."""

from collections.abc import Iterator

from ...backend import Array, Stored, window_start
from ..formats.saved_state import Caches
from ..tables.limits import MAX_FREE_REWIND
from .past import Past, Tokens
from .runner import Runner


def exported(runner: Runner, past: Past, first_key: int) -> Caches:
    """The windows' keys and values start with that one. They are read a layer at a time, as they are asked for."""

    def keys() -> Iterator[Stored]:
        for store, window in runner.engine.stores:
            with runner.lock:
                stored = store.export(_slots(runner, past, window, first_key))
            yield stored

    with runner.lock:
        return Caches(keys(), [words.copy() for words in _states(runner, past)])


def imported(runner: Runner, tokens: Tokens, caches: Caches, first_key: int) -> Past:
    """The kernels trust what pages hold, so the caches must have been checked."""
    kept_from = max(first_key, window_start(len(tokens) - MAX_FREE_REWIND, runner.engine.groups.sliding.window))
    past = runner.adopt(tokens, kept_from)
    for (store, window), stored in zip(runner.engine.stores, caches.keys, strict=True):
        with runner.lock:
            slots = _slots(runner, past, window, kept_from)
            store.restore(slots, Stored(*(array[len(array) - len(slots) :] for array in stored)))
    with runner.lock:
        for room, words in zip(_states(runner, past), caches.states, strict=True):
            room[:] = words
    return past


def _states(runner: Runner, past: Past) -> list[Array]:
    group = runner.engine.groups.states
    words = group.arrays[past.state.number] if past.state else group.empty
    return [words[layer.state_offset :][: layer.state.words] for layer in runner.engine.layers if layer.state]


def _slots(runner: Runner, past: Past, window: int, first_key: int) -> Array:
    if window < 0:
        return past.full.slots(runner.pages.pools.full.epoch, 0, past.length)
    return past.sliding.slots(runner.pages.pools.sliding.epoch, first_key, past.length)

"""The plug-in's attention on arrays: from all the floats, or from the codes that earlier steps left. The bits agree."""

from typing import Any, NamedTuple

import numpy as np

from .. import tiers
from ..attend import attention, kernel_mask
from ..backend import Array, Kept, Layout, Spans, StoreShape, arithmetic_of
from ..options import make_options
from .transformers_masks import Sight, seen_keys, sight_of

_PAGE_SIZE = 64
_MIN_SHARED_WORK = 2**23  # multiply-adds. Less is done before a second thread wins a core from torch's, which spin


class Scoring(NamedTuple):
    precision: str
    scale: float | None
    softcap: float
    sinks: Array | None


def attend_floats(q: Array, k: Array, v: Array, sight: Sight, scoring: Scoring) -> Array:
    """Returns [batch, heads, queries, dim]."""
    if scoring.precision != "fast" or sight.mask is None:
        return attention(q, k, v, **sight.arguments(), **scoring._asdict())
    # Here bits depend on where a key lies, so padding that would move the keys after it is dropped.
    seen = seen_keys(sight.mask)
    if not (seen[:, 1:] > seen[:, :-1]).any():
        return attention(q, k, v, sight.mask, **scoring._asdict())
    y = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for index, own_seen in enumerate(seen):
        entries, keys = slice(index, index + 1) if len(seen) > 1 else slice(None), _index_of(own_seen)
        own_k, own_v = k[entries][:, :, keys], v[entries][:, :, keys]
        own = sight_of(sight.mask[entries][..., keys], (*q[entries].shape[:3], own_k.shape[2]))
        y[entries] = attention(q[entries], own_k, own_v, **own.arguments(), **scoring._asdict())
    return y


def attend_with_weights(q: Array, k: Array, v: Array, sight: Sight, scoring: Scoring) -> tuple[Array, Array]:
    return attention(q, k, v, **sight.arguments(), **scoring._asdict(), return_scores="softmax")


def _index_of(chosen: Array) -> Any:
    """A slice if there is one, since that copies nothing."""
    places = np.flatnonzero(chosen)
    is_run = len(places) and places[-1] - places[0] + 1 == len(places)
    return slice(places[0], places[-1] + 1) if is_run else places


class KeptCodes:
    """The quantised keys and values of one layer. Its owner says which of them still stand."""

    def __init__(self) -> None:
        self._tier = tiers.select(None)
        self._kind: tuple[Any, ...] = ()
        self._count = 0  # how many of the tensors' first keys have been taken in
        self._passed = 0  # codes before those, of keys that have left a sliding window
        self._seen: Array | None = None  # at `fast`, which of those keys have codes; None for all

    def keep(self, first: int, count: int) -> None:
        """The next tensors start with that range of the last ones' keys."""
        self._count = max(min(self._count - first, count), 0) if first >= 0 else 0
        self._passed += first

    def attend(self, q: Array, k: Array, v: Array, sight: Sight, scoring: Scoring) -> Array:
        """Returns [batch, queries, heads, dim]. The shapes are checked, and none is empty."""
        (batch, heads, queries, head_dim), (_, kv_heads, keys, v_head_dim) = q.shape, v.shape
        tier, (precision, scale, softcap, sinks) = self._tier, scoring
        if self._passed > 0 and precision in ("fast", "careful"):  # they go by a key's position, and the window moved
            self._count = self._passed = 0
            return np.ascontiguousarray(attend_floats(q, k, v, sight, scoring).swapaxes(1, 2))
        kind = precision, batch, kv_heads, head_dim, v_head_dim
        if kind != self._kind:
            self._start(*kind)
            self._kind = kind
        end, seen = sight.reach(queries, keys)
        seen = np.broadcast_to(seen, (batch, end)) if seen is not None and precision == "fast" else None
        self._forget_misplaced(end, seen)
        self._make_room(self._passed + end)
        slots, lengths, (mask, offset) = self._place(sight, queries, end, seen)

        right, mask = -1 if offset is None else 0, None if mask is None else kernel_mask(mask)
        options = make_options(
            tier, q.dtype, heads, head_dim, arithmetic_of(precision), _PAGE_SIZE, scale, softcap, -1, right, sinks, mask
        )
        pages = len(self._pages) // batch
        spans: Spans = [(entry, 0, queries, length, offset or 0, entry * pages) for entry, length in enumerate(lengths)]
        kept = Kept(self._store, Layout(spans, self._pages, _PAGE_SIZE), self._count, slots)
        work = sum(lengths) * heads * queries * (head_dim + v_head_dim)
        threads = 1 if work < _MIN_SHARED_WORK else tiers.thread_count(None)
        y, _, wide_rows = tiers.backend_of(tier).attention_kept(q, k, v, kept, options, precision, threads)
        self._count, self._seen = end, seen
        if wide_rows is not None and np.count_nonzero(wide_rows):
            _serve_from_floats(y, wide_rows, q, k, v, sight, scoring)
        return y

    def _start(self, precision: str, batch: int, kv_heads: int, head_dim: int, v_head_dim: int) -> None:
        detailed = precision in ("auto", "careful", "fast")
        shape = StoreShape(kv_heads, head_dim, v_head_dim, arithmetic_of(precision), None, detailed)
        self._store = tiers.backend_of(self._tier).store(shape)
        self._slots, self._count = np.empty((batch, 0), np.int64), 0

    def _forget_misplaced(self, end: int, seen: Array | None) -> None:
        """Starts again if the codes do not lie where this call needs them, or if most have left the window."""
        count = min(self._count, end)
        if seen is not None or self._seen is not None:
            before, now = (True if which is None else which[:, :count] for which in (self._seen, seen))
            count = count if np.all(before == now) else 0
        if self._passed > end:
            count = 0
        self._count, self._passed = count, self._passed if count else 0

    def _make_room(self, length: int) -> None:
        """The entries' pages take turns, so that growing moves none."""
        batch, room = self._slots.shape
        if length > room or not room:
            pages = (length + length // 4) // _PAGE_SIZE + 1
            self._store.resize(batch * pages * _PAGE_SIZE)
            self._pages = np.arange(pages * batch, dtype=np.int64).reshape(pages, batch).T.flatten()
            self._slots = (self._pages[:, None] * _PAGE_SIZE + np.arange(_PAGE_SIZE)).reshape(batch, -1)

    def _place(self, sight: Sight, queries: int, end: int, seen: Array | None) -> tuple[Array, list[int], Sight]:
        """The new keys' slots, each entry's number of codes, and what the queries see of those."""
        count, passed = self._count, self._passed
        if seen is None:
            slots = np.ascontiguousarray(self._slots[:, passed + count : passed + end])
            return slots, [passed + end] * len(slots), sight.after(passed, queries, end) if passed else sight
        new, earlier = seen[:, count:], np.count_nonzero(seen[:, :count], axis=1)
        places = earlier[:, None] + new.cumsum(axis=1) - 1
        slots = np.ascontiguousarray(np.where(new, np.take_along_axis(self._slots, places, axis=1), -1))
        return slots, (earlier + new.sum(axis=1)).tolist(), sight.among(seen)


def _serve_from_floats(
    y: Array, wide_rows: Array, q: Array, k: Array, v: Array, sight: Sight, scoring: Scoring
) -> None:
    """A wide row needs wide values, which are not kept. So its KV head alone is quantised again."""
    group = q.shape[1] // k.shape[1]
    mask = None if sight.mask is None else np.broadcast_to(sight.mask, (*q.shape[:2], *sight.mask.shape[2:]))
    for entry, kv_head in np.argwhere(wide_rows.reshape(*k.shape[:2], -1).any(axis=2)):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        own_sight = sight._replace(mask=None if mask is None else mask[entry, None, heads])
        own_scoring = scoring._replace(sinks=None if scoring.sinks is None else scoring.sinks[heads])
        own_k, own_v = k[entry, kv_head][None, None], v[entry, kv_head][None, None]
        y[entry, :, heads] = attend_floats(q[entry, None, heads], own_k, own_v, own_sight, own_scoring)[0].swapaxes(
            0, 1
        )

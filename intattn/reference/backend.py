"""The numba tier: the reference kernels behind the interface that every tier has."""

import threading
from collections.abc import Callable
from itertools import pairwise, starmap

import numpy as np

from .. import floats
from ..backend import (
    SITES,
    Array,
    Attended,
    DrawRule,
    EncoderNetwork,
    Head,
    Kept,
    Layout,
    Network,
    Options,
    Packed,
    Pair,
    Rows,
    Spans,
    StoreShape,
    entry_spans,
)
from ..fixed import scale_pair
from . import choice, feedback
from .base import Row, land, power_of_two
from .decoder import ReferenceForward, row_at, stack
from .encoder import ReferenceEncoder
from .fast_store import new_store
from .head import ReferenceHead
from .precision import Choice, Keys
from .prob_v import prob_v
from .requant import requant
from .rotate import rotate
from .score import q31_scores
from .softmax import softmax
from .store import ReferenceStore, places, read_heads
from .tables import GATE_TABLES, residual, rmsnorm, swiglu


def _read_weights(weights: Array) -> tuple[Array, Array]:
    codes, exponents, usable = read_heads(weights)
    if not usable.all():
        raise ValueError("weights hold NaN or infinity")
    return codes, exponents


def _keys_by_slot(k: Array, layout: Layout) -> Keys:
    by_slot = np.zeros(((layout.pages.max() + 1) * layout.page_size, k.shape[1], k.shape[3]), k.dtype)
    for place in places(layout, 1, 1):
        by_slot[place.slots] = k[place.span.batch, :, : len(place.slots)].swapaxes(0, 1)
    return Keys(*read_heads(by_slot)[:2])


class ReferenceBackend:
    name = "numba"

    def __init__(self) -> None:
        self._counts = np.zeros((len(SITES), 2), np.int64)
        self._lock = threading.Lock()

    def counters(self) -> Array:
        return self._counts.copy()

    def _count(self, site: str, rows: int) -> None:
        """The reference has no fast path, so every row counts as skipped."""
        with self._lock:
            self._counts[SITES.index(site), 1] += rows

    def _each(self, site: str, kernel: Callable[..., Row], operands: list[Rows], *extra: object) -> Rows:
        count = len(operands[0].codes)
        self._count(site, count)
        results = [kernel(*(part for rows in operands for part in row_at(rows, i)), *extra) for i in range(count)]
        return stack(results, np.int8 if site == "requant" else np.int32)

    def score_rows(self, q: Array, keys: Array, ratios: Array) -> Array:
        self._count("score", len(q))
        return np.array([q31_scores(*row) for row in zip(q.astype(np.int64), keys, ratios, strict=True)])

    def softmax_rows(self, scores: Array, scales: Array) -> tuple[Array, Array]:
        self._count("softmax", len(scores))
        weights = np.array([softmax(*row_at(Rows(scores, scales), i)) for i in range(len(scores))])
        return weights.astype(np.int32), weights.sum(axis=1)

    def prob_v_rows(self, p: Array, values: Array) -> Array:
        self._count("prob_v", len(p))
        return np.array([prob_v(*row) for row in zip(p.astype(np.int64), values, strict=True)])

    def requant_rows(self, x: Rows) -> Rows:
        return self._each("requant", requant, [x], 127)

    def grid_floats(self, x: Rows) -> Array:
        return floats.from_fixed(x.codes, x.scales[:, 1:].astype(np.int64) + 30, np.dtype(np.float32))

    def rmsnorm_rows(self, x: Rows, gain: Rows, eps: float) -> Rows:
        return self._each("tables", rmsnorm, [x, gain], scale_pair(eps))

    def swiglu_rows(self, gate: Rows, up: Rows) -> Rows:
        return self._each("tables", swiglu, [gate, up], GATE_TABLES["silu"])

    def residual_rows(self, a: Rows, b: Rows) -> Rows:
        return self._each("tables", residual, [a, b])

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        spans: Spans | int,
        options: Options,
        precision: str,
        threads: int,
        by_row: bool,
    ) -> Attended:
        floats.check_biases(options.mask)
        batch, kv_heads, keys, head_dim = k.shape
        y = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
        scores = None if options.scores is None else np.zeros((*q.shape[:3], keys), np.int64)
        wide_rows, choice = np.full(q.shape[:3], precision == "wide"), None
        if precision == "careful":
            codes, grids, _ = read_heads(k.swapaxes(1, 2).reshape(batch * keys, kv_heads, head_dim))
            choice = Choice(wide_rows, Keys(codes, grids))
        elif precision in ("auto", "auto1", "fast"):
            choice = Choice(wide_rows, None)
        layout = Layout(entry_spans(spans, batch, q.shape[2], keys), np.arange(batch), max(keys, 1))

        def serve(arithmetic: str, detailed: bool) -> None:
            store = new_store(StoreShape(kv_heads, head_dim, v.shape[3], arithmetic, residuals=detailed))
            store.resize(batch * keys)
            for entry in range(batch):
                store.write(k[entry].swapaxes(0, 1), v[entry].swapaxes(0, 1), entry * keys + np.arange(keys), 1)
            store.attend_floats(q, y, layout, options, scores, choice)

        if precision != "wide":
            serve("fast" if precision == "fast" else "int8", precision in ("auto", "careful", "fast"))
        if precision != "fast" and wide_rows.any():
            serve("wide", False)
        return Attended(y, scores, wide_rows if by_row else None)

    def attention_packed(
        self,
        q: Array,
        k: Array,
        v: Array,
        query_starts: Array,
        key_starts: Array,
        options: Options,
        precision: str,
        threads: int,
    ) -> Array:
        y = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
        for (first, end), keys in zip(pairwise(query_starts), starmap(slice, pairwise(key_starts)), strict=True):
            own_q, own_k, own_v = (x.swapaxes(0, 1)[None] for x in (q[first:end], k[keys], v[keys]))
            offset = int(keys.stop - keys.start - (end - first))
            alone = self.attention(own_q, own_k, own_v, offset, options, precision, threads, False)
            y[first:end] = alone.y[0].swapaxes(0, 1)
        return y

    def attention_kept(
        self, q: Array, k: Array, v: Array, kept: Kept, options: Options, precision: str, threads: int
    ) -> Attended:
        floats.check_biases(options.mask)
        store, layout, first_new, new_slots = kept
        new = slice(first_new, first_new + new_slots.shape[1])
        for keys, values, slots in zip(k.swapaxes(1, 2), v.swapaxes(1, 2), new_slots, strict=True):
            store.write(keys[new], values[new], slots, 1)
        wide_rows, choice = np.zeros(q.shape[:3], bool), None
        if precision in ("auto", "auto1", "careful"):
            choice = Choice(wide_rows, _keys_by_slot(k, layout) if precision == "careful" else None)
        y = np.zeros((len(q), q.shape[2], q.shape[1], v.shape[3]), q.dtype)
        store.attend_floats(q, y.swapaxes(1, 2), layout, options, None, choice)
        return Attended(y, None, wide_rows)

    def store(self, shape: StoreShape) -> ReferenceStore:
        return new_store(shape)

    def quantise_weights(self, weights: Array, threads: int) -> Rows:
        codes, exponents = _read_weights(weights)
        rows = [requant(*rotate(row, power_of_two(e)), 127) for row, e in zip(codes, exponents, strict=True)]
        return stack(rows, np.int8)

    def pack(self, codes: Array, room: Packed, first: int) -> None:
        room.codes[first : first + len(codes)] = codes.view(np.int8)

    def normalise_rows(self, x: Array, factors: Array | None, spread: int, reach: int, threads: int) -> Rows:
        if x.dtype == np.int32:
            landed = [land(row.astype(np.int64), power_of_two(0), 30) for row in x]
        else:
            landed = list(zip(*_read_weights(x), strict=True))
        factors = np.zeros(0, np.int64) if factors is None else factors.astype(np.int64)
        return stack([feedback.normalise(row, power_of_two(e), factors, spread, reach) for row, e in landed], np.int16)

    def factorise(self, inputs: Array, damping: int, threads: int) -> Array:
        return feedback.factorise(np.ascontiguousarray(inputs.T), damping)

    def round_weights(self, weights: Array, factor: Array, nearest: Array, threads: int) -> Array:
        return feedback.round_weights(np.ascontiguousarray(weights), np.ascontiguousarray(factor.T), nearest)

    def forward(self, network: Network) -> ReferenceForward:
        return ReferenceForward(network)

    def encoder(self, network: EncoderNetwork) -> ReferenceEncoder:
        return ReferenceEncoder(network)

    def head(self, head: Head) -> ReferenceHead:
        return ReferenceHead(head)

    def token_weights(self, logits: Array, scale: Pair) -> tuple[Array, int]:
        weights = choice.token_weights(logits, scale)
        return weights.astype(np.int32), int(weights.sum())

    def choose(self, logits: Array, rule: DrawRule, bits: int) -> int:
        return choice.choose(logits, rule, bits)

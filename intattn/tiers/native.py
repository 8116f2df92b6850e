"""The C tiers, behind the interface that every tier has."""

from typing import Any

import numpy as np

from ..backend import (
    SITES,
    Array,
    Attended,
    DrawRule,
    EncoderNetwork,
    Head,
    Kept,
    Network,
    Options,
    Packed,
    Pair,
    Rows,
    Spans,
    StoreShape,
    empty_result,
    padded_width,
)
from ..fixed import scale_pair
from ..floats import readable
from .binding import SPANS, attention_form, check, extras, ffi, hidden_fields, lib, pointer, rows, token_tensor
from .native_decoder import NativeForward
from .native_encoder import NativeEncoder, NativeHead
from .native_store import NativeStore
from .registry import CHOOSING_PRECISIONS

_FEATURES = ("sse2", "avx2", "avxvnni", "avx512", "avx512vnni", "amx", "neon", "dotprod", "simd128")
_KEPT = ffi.typeof("intattn_kept *")


def feature_names(bits: int) -> frozenset[str]:
    return frozenset(name for name in _FEATURES if bits & getattr(lib, f"INTATTN_CPU_{name.upper()}"))


def cpu_features() -> frozenset[str]:
    return feature_names(lib.intattn_cpu_features())


def is_built(name: str) -> bool:
    return lib.intattn_tier_open(name.encode(), ffi.new("intattn_tier **")) != lib.INTATTN_UNKNOWN_TIER


def default_threads() -> int:
    return lib.intattn_default_threads()


def _tokens_first_call(
    q: Array, k: Array, v: Array, options: Options, precision: str, threads: int
) -> tuple[Array, Any]:
    """Room for y as [batch, queries, heads, dim], and the form of a call that fills it."""
    (batch, heads, queries, _), settings = q.shape, (options[:4], options.scalar_sites, precision, None, threads)
    form = attention_form(
        (q.dtype, k.dtype, v.dtype), (q.strides, k.strides, v.strides), q.shape, v.shape, *settings, True
    )
    return empty_result((batch, queries, heads, v.shape[3]), q.dtype), form


class NativeBackend:
    def __init__(self, name: str) -> None:
        handle = ffi.new("intattn_tier **")
        check(lib.intattn_tier_open(name.encode(), handle))
        self.name, self._tier = name, handle[0]

    def counters(self) -> Array:
        counts = np.zeros((len(SITES), 2), np.int64)
        for site, pair in enumerate(counts):
            check(lib.intattn_counters(self._tier, site, pointer(pair[:1]), pointer(pair[1:])))
        return counts

    def score_rows(self, q: Array, keys: Array, ratios: Array) -> Array:
        out = np.empty(keys.shape[:2], np.int64)
        check(lib.intattn_score_rows(self._tier, *keys.shape, *map(pointer, (q, keys, ratios, out))))
        return out

    def softmax_rows(self, scores: Array, scales: Array) -> tuple[Array, Array]:
        weights, sums = np.empty(scores.shape, np.int32), np.empty(len(scores), np.int64)
        check(lib.intattn_softmax_rows(self._tier, *scores.shape, *map(pointer, (scores, scales, weights, sums))))
        return weights, sums

    def prob_v_rows(self, p: Array, values: Array) -> Array:
        out = np.empty(values.shape[::2], np.int64)
        check(lib.intattn_prob_v_rows(self._tier, *values.shape, *map(pointer, (p, values, out))))
        return out

    def _map_rows(self, function: Any, dtype: type, x: Rows, *more: object) -> Rows:
        out = Rows(np.empty(x.codes.shape, dtype), np.empty_like(x.scales))
        check(function(self._tier, *x.codes.shape, rows(x), *more, *map(pointer, out)))
        return out

    def requant_rows(self, x: Rows) -> Rows:
        return self._map_rows(lib.intattn_requant_rows, np.int8, x)

    def grid_floats(self, x: Rows) -> Array:
        out = np.empty(x.codes.shape, np.float32)
        source = ffi.new("intattn_hidden *", hidden_fields(x))
        lib.intattn_grid_floats(self._tier, source, x.codes.shape[-1], pointer(out))
        return out

    def rmsnorm_rows(self, x: Rows, gain: Rows, eps: float) -> Rows:
        return self._map_rows(lib.intattn_rmsnorm_rows, np.int32, x, rows(gain), scale_pair(eps))

    def swiglu_rows(self, gate: Rows, up: Rows) -> Rows:
        return self._map_rows(lib.intattn_swiglu_rows, np.int32, gate, rows(up))

    def residual_rows(self, a: Rows, b: Rows) -> Rows:
        return self._map_rows(lib.intattn_residual_rows, np.int32, a, rows(b))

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
        q, k, v = readable(q), readable(k), readable(v)
        batch, heads, queries, _ = q_shape = q.shape
        _, _, keys, v_head_dim = v_shape = v.shape
        y = empty_result((batch, heads, queries, v_head_dim), q.dtype)
        scores = None if options.scores is None else np.zeros((batch, heads, queries, keys), np.int64)
        wide_rows = np.empty((batch, heads, queries), bool) if by_row else None
        form = attention_form(
            (q.dtype, k.dtype, v.dtype),
            (q.strides, k.strides, v.strides),
            q_shape,
            v_shape,
            options[:4],
            options.scalar_sites,
            precision,
            options.scores,
            threads,
        )
        listed, offset = (ffi.NULL, spans) if isinstance(spans, int) else (ffi.new(SPANS, spans), 0)
        rest = extras(options, scores, wide_rows)
        status = lib.intattn_form_attention(
            self._tier, form, pointer(q), pointer(k), pointer(v), pointer(y), listed, offset, rest
        )
        check(status)
        return Attended(y, scores, wide_rows)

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
        q, k, v = (readable(x).swapaxes(0, 1)[None] for x in (q, k, v))
        y, form = _tokens_first_call(q, k, v, options, precision, threads)
        arrays = map(pointer, (q, k, v, y, query_starts, key_starts))
        check(lib.intattn_form_packed(self._tier, form, *arrays, len(query_starts) - 1, pointer(options.sinks)))
        return y[0]

    def attention_kept(
        self, q: Array, k: Array, v: Array, kept: Kept, options: Options, precision: str, threads: int
    ) -> Attended:
        q, k, v = readable(q), readable(k), readable(v)
        y, form = _tokens_first_call(q, k, v, options, precision, threads)
        wide_rows = np.zeros(q.shape[:3], bool) if precision in CHOOSING_PRECISIONS else None
        store, (spans, pages, page_size), first_new, slots = kept
        memory, listed, rest = store.memory, ffi.new(SPANS, spans), extras(options, None, wide_rows)
        where = ffi.new(
            _KEPT, (listed, (pointer(pages), len(pages), page_size), first_new, slots.shape[1], pointer(slots))
        )
        check(lib.intattn_form_kept(self._tier, form, memory.struct, *map(pointer, (q, k, v, y)), where, rest))
        return Attended(y, None, wide_rows)

    def store(self, shape: StoreShape) -> NativeStore:
        return NativeStore(self._tier, shape)

    def quantise_weights(self, weights: Array, threads: int) -> Rows:
        weights, (count, width) = readable(weights), weights.shape
        out = Rows(np.empty((count, padded_width(width, 64)), np.int8), np.empty((count, 2), np.int32))
        source = ffi.new("intattn_tensor *", token_tensor(weights[:, None]))
        check(lib.intattn_quantise_weights(self._tier, source, count, width, *map(pointer, out), threads))
        return out

    def pack(self, codes: Array, room: Packed, first: int) -> None:
        count, row_bytes = room.codes.shape
        source = self._tier, pointer(codes), first, len(codes), count, row_bytes * 8 // room.bits
        if room.bits == 8:
            lib.intattn_pack(*source, pointer(room.codes), pointer(room.energies))
        else:
            lib.intattn_pack_indices(*source, room.bits, pointer(room.codes))

    def normalise_rows(self, x: Array, factors: Array | None, spread: int, reach: int, threads: int) -> Rows:
        x, (count, width) = readable(x), x.shape
        factors = None if factors is None else factors.astype(np.int32)
        out = Rows(np.empty((count, padded_width(width, 64)), np.int16), np.empty((count, 2), np.int32))
        source = ffi.new("intattn_tensor *", token_tensor(x[:, None]))
        how = ffi.new("intattn_normalising *", (width, pointer(factors), spread, reach))
        check(lib.intattn_normalise_rows(self._tier, source, count, how, *map(pointer, out), threads))
        return out

    def factorise(self, inputs: Array, damping: int, threads: int) -> Array:
        inputs, (tokens, width) = np.ascontiguousarray(inputs), inputs.shape
        factor = np.zeros((width, width), np.int16)
        check(lib.intattn_factorise(self._tier, pointer(inputs), tokens, width, damping, pointer(factor), threads))
        return factor

    def round_weights(self, weights: Array, factor: Array, nearest: Array, threads: int) -> Array:
        weights, codes = np.ascontiguousarray(weights), np.empty(weights.shape, np.int8)
        arrays = map(pointer, (factor, nearest, codes))
        check(lib.intattn_round_weights(self._tier, pointer(weights), *weights.shape, *arrays, threads))
        return codes

    def forward(self, network: Network) -> NativeForward:
        return NativeForward(self._tier, network)

    def encoder(self, network: EncoderNetwork) -> NativeEncoder:
        return NativeEncoder(self._tier, network)

    def head(self, head: Head) -> NativeHead:
        return NativeHead(self._tier, head)

    def token_weights(self, logits: Array, scale: Pair) -> tuple[Array, int]:
        logits = np.ascontiguousarray(logits, np.int32)
        weights = np.empty(padded_width(len(logits), 32), np.int32)
        total = lib.intattn_token_weights(self._tier, pointer(logits), len(logits), scale, pointer(weights))
        return weights[: len(logits)], total

    def choose(self, logits: Array, rule: DrawRule, bits: int) -> int:
        logits = np.ascontiguousarray(logits, np.int32)
        scratch, struct = np.empty((3, padded_width(len(logits), 32)), np.int32), ffi.new("intattn_draw_rule *", rule)
        return lib.intattn_choose(self._tier, pointer(logits), len(logits), struct, bits, pointer(scratch))

    def probe_multiply(self, rounds: int, threads: int) -> int:
        """Runs the tile's instructions on registers alone, and returns how many multiply-adds that was."""
        return lib.intattn_probe_multiply(self._tier, rounds, threads)

    def probe_read(self, data: Array, threads: int) -> None:
        lib.intattn_probe_read(self._tier, pointer(data), data.nbytes, threads)

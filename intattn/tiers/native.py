"""The C tiers, behind the interface that every tier has."""

from typing import Any

import numpy as np

from ..backend import (
    SCORE_KINDS,
    SITES,
    Array,
    Attended,
    Network,
    Options,
    Pair,
    Rows,
    StoreShape,
    padded_width,
)
from ..fixed import scale_pair
from .binding import check, ffi, lib, pointer, readable, request, rows, tensor, token_tensor
from .native_decoder import NativeForward
from .native_store import NativeStore

_FEATURES = ("sse2", "avx2", "avxvnni", "avx512", "avx512vnni", "neon", "dotprod")


def feature_names(bits: int) -> frozenset[str]:
    return frozenset(name for name in _FEATURES if bits & getattr(lib, f"INTATTN_CPU_{name.upper()}"))


def cpu_features() -> frozenset[str]:
    return feature_names(lib.intattn_cpu_features())


def is_built(name: str) -> bool:
    return lib.intattn_tier_open(name.encode(), ffi.new("intattn_tier **")) != lib.INTATTN_UNKNOWN_TIER


def default_threads() -> int:
    return lib.intattn_default_threads()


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

    def rmsnorm_rows(self, x: Rows, gain: Rows, eps: float) -> Rows:
        return self._map_rows(lib.intattn_rmsnorm_rows, np.int32, x, rows(gain), scale_pair(eps))

    def swiglu_rows(self, gate: Rows, up: Rows) -> Rows:
        return self._map_rows(lib.intattn_swiglu_rows, np.int32, gate, rows(up))

    def residual_rows(self, a: Rows, b: Rows) -> Rows:
        return self._map_rows(lib.intattn_residual_rows, np.int32, a, rows(b))

    def attention(
        self, q: Array, k: Array, v: Array, spans: Array, options: Options, precision: str, threads: int
    ) -> Attended:
        q, k, v = readable(q), readable(k), readable(v)
        y = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
        scores = None if options.scores is None else np.zeros((*q.shape[:3], k.shape[2]), np.int64)
        wide_rows = np.empty(q.shape[:3], bool)
        kinds = getattr(lib, f"INTATTN_PRECISION_{precision.upper()}"), SCORE_KINDS.index(options.scores)
        fields = tensor(k), tensor(v), *k.shape[1:], v.shape[3], *kinds, pointer(scores), pointer(wide_rows)
        call = request(tensor(q), tensor(y), q.shape[:3], spans, options, threads)
        operands, careful_differs = ffi.new("intattn_operands *", fields), ffi.new("int32_t *")
        check(lib.intattn_attention_advised(self._tier, call, operands, careful_differs))
        return Attended(y, scores, wide_rows, bool(careful_differs[0]))

    def store(self, shape: StoreShape) -> NativeStore:
        return NativeStore(self._tier, shape)

    def quantise_weights(self, weights: Array, threads: int) -> Rows:
        weights, (count, width) = readable(weights), weights.shape
        out = Rows(np.empty((count, padded_width(width, 64)), np.int8), np.empty((count, 2), np.int32))
        source = ffi.new("intattn_tensor *", token_tensor(weights[:, None]))
        check(lib.intattn_quantise_weights(self._tier, source, count, width, *map(pointer, out), threads))
        return out

    def pack(self, codes: Array, room: Array, first: int) -> int:
        return lib.intattn_pack(self._tier, pointer(codes), first, len(codes), *room.shape, pointer(room))

    def forward(self, network: Network) -> NativeForward:
        return NativeForward(self._tier, network)

    def token_weights(self, logits: Array, scale: Pair) -> tuple[Array, int]:
        logits = np.ascontiguousarray(logits, np.int32)
        weights = np.empty(padded_width(len(logits), 32), np.int32)
        total = lib.intattn_token_weights(self._tier, pointer(logits), len(logits), scale, pointer(weights))
        return weights[: len(logits)], total

    def probe_multiply(self, rounds: int, threads: int) -> int:
        """Runs the tile's instructions on registers alone, and returns how many multiply-adds that was."""
        return lib.intattn_probe_multiply(self._tier, rounds, threads)

    def probe_read(self, data: Array, threads: int) -> None:
        lib.intattn_probe_read(self._tier, pointer(data), data.nbytes, threads)

"""What embed.c computes, through Python."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

import intattn
from intattn import rows

HEADS, KV_HEADS, TOKENS, DIM = 4, 2, 40, 64


def code_stream() -> Iterator[int]:
    state = 0
    while True:
        state = (state * 1664525 + 1013904223) % 2**32
        yield (state >> 24) - 128


def results() -> Iterator[np.ndarray]:
    stream = code_stream()

    def codes(*shape: int) -> np.ndarray:
        return np.fromiter(islice(stream, math.prod(shape)), np.int8).reshape(shape)

    q, k, v = (codes(1, heads, TOKENS, DIM) / np.float32(64) for heads in (HEADS, KV_HEADS, KV_HEADS))
    yield intattn.attention(q, k, v, is_causal=True, scale=0.125)

    q, keys, values = codes(DIM), codes(TOKENS, DIM), codes(TOKENS, DIM)
    unit, gain = rows.Scale(2**30, -45), rows.Row(q, rows.Scale(2**30, -36))
    scores = rows.score_row(q, keys, 2**31 - np.arange(DIM) * 1000003)
    weights, _ = rows.softmax_row(scores, unit)
    mixed = rows.prob_v_row(weights, values)
    x = rows.requant_row(rows.Row(mixed, unit))
    joined = rows.residual_row(x, rows.swiglu_row(rows.rmsnorm_row(x, gain, 0), gain))
    yield from (scores, weights, mixed, joined.codes)
    yield np.array([joined.scale.mantissa, joined.scale.exponent], np.int32)


def print_digest(arrays: Iterable[np.ndarray]) -> None:
    digest = 0xCBF29CE484222325  # FNV-1a
    for byte in b"".join(array.tobytes() for array in arrays):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    print(f"digest {digest:016x}")


if __name__ == "__main__":
    print_digest(results())

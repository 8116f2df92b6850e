"""What int8 drops from a query or a key, and dot products with that put back."""

import numpy as np

from .base import Array, Pair, bit_length, kernel, land, peak_of, rescale
from .rotate import flip, hadamard, head_block, padded

RESIDUAL_BITS = 15  # a residual counts 2^-15 of a step
QUERY_BITS = 15  # and so does a fine query


@kernel
def _rotated(x: Array, scale: Pair, mantissa: int) -> tuple[Array, int]:
    """A vector as it was before its last rounding, and the exponent of its step on that grid."""
    codes, _ = land(padded(x, 16), scale, 23)
    codes = hadamard(flip(codes, 0), head_block(len(codes)))
    return codes, bit_length((peak_of(codes) - 1) // (127 * mantissa))


@kernel
def key_residuals(x: Array, scale: Pair, codes: Array, mantissa: int) -> Array:
    """Of a key that became these int8 codes, under a step with that mantissa."""
    if peak_of(codes) == 0:
        return np.zeros_like(codes)
    rotated, shift = _rotated(x, scale, mantissa)
    step = mantissa << shift
    remainders = (rotated + (rotated >> 63) + (step >> 1) - codes * step) >> (shift - 12)
    return (remainders * ((2**19 - 1) // mantissa) >> 16) - (2**14 - 1)


@kernel
def fine_query(x: Array, scale: Pair, mantissa: int) -> Array:
    """In units of 2^-15 of its step."""
    rotated, shift = _rotated(x, scale, mantissa)
    return rescale(rotated, 2**33 // mantissa, 33 + shift - QUERY_BITS)


def _split(x: Array) -> tuple[Array, Array]:
    """A high piece, and a signed low byte."""
    high = (x.astype(np.int64) + 128) >> 8
    return high, x - (high << 8)


def fine_bits(residual_bits: int) -> int:
    """After the point of a fine dot product: the query's low byte is a fraction."""
    return QUERY_BITS + residual_bits - 8


def corrected_dots(query: Array, keys: Array, residuals: Array) -> Array:
    """From the high pieces alone, rounded to the unit of int8's own dot products."""
    dots = ((keys.astype(np.int64) << RESIDUAL_BITS) + (_split(residuals)[0] << 8)) @ _split(query)[0]
    return ((dots >> fine_bits(RESIDUAL_BITS) - 1) + 1) >> 1


def fine_dots(query: Array, keys: Array, residuals: Array, residual_bits: int) -> Array:
    """The low byte times the residuals is below the codes' own rounding."""
    return (keys @ query << residual_bits - 8) + residuals @ _split(query)[0]

"""The three steps of the fit: scaling rows, factoring the inputs' covariance, and rounding with error feedback."""

import numpy as np

from ..backend import FRACTION_BITS
from .base import (
    Array,
    Pair,
    floor_sqrt,
    kernel,
    land,
    make_scale,
    peak_of,
    power_of_two,
    rescale,
    rnd_shift,
    scale_div,
)
from .rotate import padded, rotate


@kernel
def normalise(x: Array, scale: Pair, factors: Array, spread: int, reach: int) -> tuple[Array, Pair]:
    """Of 30-bit codes. With no factors, they are not rotated either."""
    if len(factors):
        x, scale = rotate(rescale(x * factors, 1, 30), scale)
    codes, exponent = land(padded(x, 64), scale, 15)
    squares, multiplier = (codes * codes).sum(), 1 << 16
    if squares:
        rms_q8 = floor_sqrt((squares << 16) // len(codes))
        multiplier = min((spread << 24) // rms_q8, (reach << 16) // peak_of(codes))
    return rescale(codes, multiplier, 16), scale_div(power_of_two(exponent + 16), make_scale(multiplier, 0))


@kernel
def _dot(a: Array, b: Array) -> int:
    total = np.int64(0)
    for i in range(len(a)):
        total += np.int64(a[i]) * np.int64(b[i])
    return int(total)


@kernel
def _over_pivot(total: int, pivot: int) -> int:
    """A sum wraps to 32 bits, though only inputs made for that purpose could reach so far."""
    return rnd_shift(np.int64(np.int32(total)) * ((1 << 30) // pivot), 30)


@kernel
def factorise(channels: Array, damping: int) -> Array:
    """Cholesky's lower factor of channels · channelsᵀ + damping, from int16 [width, tokens]."""
    width = len(channels)
    factor = np.zeros((width, width), np.int16)
    for k in range(width):
        pivot = 0
        for i in range(k, width):
            rest = _dot(channels[i], channels[k]) - _dot(factor[i, :k], factor[k, :k])
            if i == k:
                pivot = min(floor_sqrt(max(np.int32(rest) + damping, damping // 2)), 32767)
                factor[k, k] = pivot
            else:
                factor[i, k] = min(max(_over_pivot(rest, pivot), -32767), 32767)
    return factor


@kernel
def round_weights(weights: Array, factor_columns: Array, nearest: Array) -> Array:
    """Each row from its last column to its first, every code making up for the errors of those already chosen."""
    rows, width = weights.shape
    codes, errors = np.empty((rows, width), np.int8), np.zeros(width, np.int16)
    for r in range(rows):
        for k in range(width - 1, -1, -1):
            fed = _dot(errors[k + 1 :], factor_columns[k, k + 1 :])
            target = weights[r, k] + _over_pivot(fed, np.int64(factor_columns[k, k]))
            codes[r, k] = nearest[min(max(target >> (FRACTION_BITS - 1), -256), 255) + 256]
            errors[k] = weights[r, k] - np.int64(codes[r, k]) * (1 << FRACTION_BITS)
    return codes

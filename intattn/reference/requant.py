"""S3: a wide row to narrow codes and one scale."""

import numpy as np

from .base import Array, Pair, kernel, make_scale, scale_div, scale_mul


@kernel
def quantise(x: Array, top: int, limit: int) -> Array:
    """rnd(limit * x / top), for |x| <= top. The top is read as unsigned, so it may be 2^63."""
    out = np.empty(len(x), np.int64)
    divisor = np.uint64(top)
    for i in range(len(x)):
        if 0 < top < 1 << 50:
            code = (2 * limit * abs(x[i]) + top) // (2 * top)
        else:  # long division, since the product would not fit
            code, rest = 0, divisor >> np.uint64(1)
            for _ in range(limit):
                rest += np.uint64(abs(x[i]))
                if rest >= divisor:
                    code, rest = code + 1, rest - divisor
        out[i] = code if x[i] >= 0 else -code
    return out


@kernel
def requant(x: Array, scale: Pair, limit: int) -> tuple[Array, Pair]:
    peak = np.uint64(0)
    for value in x:
        peak = max(peak, np.uint64(abs(value)))
    top = np.int64(peak)
    if top == 0:
        return x.copy(), scale
    span = make_scale(top, 0) if top > 0 else make_scale(1, 63)
    return quantise(x, top, limit), scale_mul(scale, scale_div(span, make_scale(limit, 0)))

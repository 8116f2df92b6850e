"""QK-norm gains for a store that has no ratios. docs/arithmetic.md specifies them, and building.c has them in C."""

import math

import numpy as np

from ...backend import Array, Vector


def balanced_gains(q_norm: Vector, k_norm: Vector, ratios: Array) -> tuple[Vector, Vector]:
    """The ratios go back into the gains, and each RoPE pair's product is shared evenly between query and key.

    A rotated score's noise goes with |q| |k|, and of all gains with these products, equal ones make that least.
    """
    q = q_norm.codes.astype(np.int64).reshape(2, -1)
    k = ((k_norm.codes * ratios + (1 << 30)) >> 31).reshape(2, -1)
    products = np.abs(q).max(axis=0) * np.abs(k).max(axis=0)
    roots = np.array([math.isqrt(product) for product in products.tolist()], np.int64)
    return q_norm._replace(codes=_with_peaks(q, roots)), k_norm._replace(codes=_with_peaks(k, roots))


def _with_peaks(pairs: Array, peaks: Array) -> Array:
    sizes = np.abs(pairs)
    return (np.sign(pairs) * (sizes * peaks // np.maximum(sizes.max(axis=0), 1))).astype(np.int32).ravel()

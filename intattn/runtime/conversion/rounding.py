"""From float rows and exact numbers to codes and scales. docs/arithmetic.md specifies it."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ... import floats
from ...backend import Array, Backend
from ...fixed import Scale
from ..formats.tensors import Tensors

VANISHING = -100  # the exponent of zeros whose scale could matter
_RUN = 2048  # rows at a time, which bounds the memory
_FINE_REACH = 127 << 8  # of 16-bit codes whose high bytes are to be within 127

Reals = list[Fraction]


class Quantised(NamedTuple):
    """Row r is its codes times mantissas[r] * 2^exponents[r]. A row of zeros has the mantissa 0."""

    stored: Array  # int8 codes, or uint8 packed indices
    mantissas: Array  # int64
    exponents: Array

    @classmethod
    def joined(cls, runs: Iterable["Quantised"]) -> "Quantised":
        return cls(*map(np.concatenate, zip(*runs, strict=True)))


def row_runs(rows: Array, size: int = _RUN) -> Iterator[Array]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def plain_rows(backend: Backend, weights: Array, threads: int) -> Quantised:
    codes, scales = backend.quantise_weights(weights, threads)
    mantissas, exponents = scales.astype(np.int64).T
    return Quantised(codes, mantissas * codes.any(axis=1), exponents)


def balanced_rows(
    backend: Backend, weights: Array, factors: Array, shift: int, planes: int, threads: int
) -> list[Quantised]:
    """Times factors / 2^shift, in 16 bits: the high bytes, and as a second plane the low ones."""
    fine, scales = backend.normalise_rows(weights, factors, _FINE_REACH, _FINE_REACH, threads)
    mantissas, exponents = scales.astype(np.int64).T
    high = ((fine + 128) >> 8).astype(np.int8)
    mantissas, exponents = mantissas * high.any(axis=1), exponents + 30 - shift
    low = [Quantised(np.maximum(fine.astype(np.int8), -127), mantissas, exponents)] if planes == 2 else []
    return [Quantised(high, mantissas, exponents + 8), *low]


def matrix_tensors(path: str, matrix: Quantised, for_zeros: int = 0) -> Tensors:
    """Each row has its own scale, kept relative to the matrix's largest. `for_zeros` is a zero matrix's exponent."""
    stored, mantissas, exponents = matrix
    is_packed, tops = stored.dtype == np.uint8, (floats.bit_lengths(mantissas) + exponents)[mantissas > 0]
    exponent = int(tops.max()) - 30 if len(tops) else VANISHING if is_packed else for_zeros  # a codebook may lack 0
    row_scales = np.maximum(floats.rnd_shift(mantissas, exponent - exponents), 1).astype(np.int32)
    parts = {"indices" if is_packed else "codes": stored, "row_scales": row_scales}
    return {f"{path}.{part}": tensor for part, tensor in (parts | {"exponent": np.array([exponent], np.int32)}).items()}


def vector_tensors(path: str, values: Reals) -> Tensors:
    """On the finest power-of-two grid that keeps the codes within 2^30."""
    exponent = Scale.from_float(max(max(values), -min(values)) or 1).exponent + 1
    up, down = max(-exponent, 0), max(exponent, 0)
    halves = ((abs(value.numerator) << up + 1) // (value.denominator << down) for value in values)
    codes = [(half + 1 >> 1) * (-1 if value.numerator < 0 else 1) for half, value in zip(halves, values, strict=True)]
    return _vector(path, np.array(codes, np.int32), exponent)


def float_vector_tensors(path: str, values: Array) -> Tensors:
    """The same, quickly, for floats that nothing multiplies."""
    codes, exponent, finite = floats.to_codes(values)
    if not finite:
        raise ValueError("it holds NaN or infinity")
    return _vector(path, codes, int(exponent) if codes.any() else VANISHING)


def _vector(path: str, codes: Array, exponent: int) -> Tensors:
    return {f"{path}.codes": codes, f"{path}.exponent": np.array([exponent], np.int32)}

"""Fitting one matrix to its inputs: balancing their columns, then rounding with error feedback."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...backend import CODEBOOKS, FRACTION_BITS, GROUP, Array, Backend, pack_rows
from ..checkpoint.convert import Quantised

MAX_SPAN = 8192  # columns whose errors may cancel. Wider matrices are cut, so that the cost of a weight has a bound
DAMPING = Fraction(1, 10)  # of the mean variance: it guards the directions that the samples happen to lack
FIRST_TOKEN_GAIN = 4  # a sequence's first token counts for more, since all later ones lean on it
_SPREAD, _REACH = 2048, 32767  # of the rows that statistics are taken from
_ENERGY_BITS = 29  # of any column with its damping, so that no sum of products leaves int32
_RUN = 8192  # rows at a time, which bounds the memory


class Balance(NamedTuple):
    """Column j of the weights is multiplied by factors[j] / 2^shift, and whatever makes that input is divided by it."""

    factors: Array  # int64, up to 2^30
    shift: int

    @classmethod
    def even(cls, width: int) -> "Balance":
        return cls(np.full(width, 1 << 30), 30)

    @classmethod
    def between(cls, input_energies: Array, weight_energies: Array) -> "Balance":
        """The inputs' rounding is least when each column is as large in them as in the weights; that of the weights,
        under feedback, when their columns are all alike. This lies halfway.
        """
        floor = _median(input_energies.tolist()) + 1  # other text may wake a channel that the samples left quiet
        pairs = zip(input_energies.tolist(), weight_energies.tolist(), strict=True)
        sizes = [math.isqrt(math.isqrt(math.isqrt((x + floor << 384) // (w + 1) ** 3))) for x, w in pairs]
        usual = _median(sizes)
        sizes = [min(max(size, usual >> 4), usual << 10) for size in sizes]
        largest = max(sizes)
        factors = [(size << 30) // largest for size in sizes]
        return cls(np.array(factors), _median(factors).bit_length() - 1)

    @property
    def input_factors(self) -> Array:
        return (int(self.factors.min()) << 30) // self.factors

    def divided(self, values: list[Fraction]) -> list[Fraction]:
        return [value * Fraction(1 << self.shift, f) for value, f in zip(values, self.factors.tolist(), strict=True)]

    def divide_last_rows(self, matrix: Quantised) -> None:
        """Of the matrix whose last outputs are these inputs."""
        rows = slice(-len(self.factors), None)
        matrix.mantissas[rows] = (matrix.mantissas[rows] << 31) // self.factors
        matrix.exponents[rows] += self.shift - 31


def stacked(matrices: list[Array]) -> Array:
    """float32 holds each of the other float types exactly."""
    alike = all(matrix.dtype == matrices[0].dtype for matrix in matrices)
    return np.concatenate(matrices, dtype=matrices[0].dtype if alike else np.float32)


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]


def _energies(codes: Array) -> Array:
    return np.einsum("ij,ij->j", codes, codes, dtype=np.int64)


def _runs(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _RUN] for start in range(0, len(rows), _RUN))


def _spans(width: int) -> list[slice]:
    groups, count = width // GROUP, -(-width // MAX_SPAN)
    return [slice(groups * i // count * GROUP, groups * (i + 1) // count * GROUP) for i in range(count)]


class MatrixFitter:
    def __init__(self, backend: Backend, threads: int, first_tokens: slice) -> None:
        """`first_tokens` are the inputs that count for more."""
        self._backend, self._threads, self._first_tokens = backend, threads, first_tokens

    def column_energies(self, rows: Array) -> Array:
        """int64: each column's sum of squares, once every row is as large as every other."""
        runs = (self._backend.normalise_rows(run, None, _SPREAD, _REACH, self._threads) for run in _runs(rows))
        return np.sum([_energies(run.codes) for run in runs], axis=0)[: rows.shape[1]]

    def fit(self, weights: Array, inputs: Array | None, balance: Balance, bits: int) -> Quantised:
        """Float weights [rows, width] for int32 inputs [tokens, width]. With no inputs, each takes its nearest code."""
        backend, codebook = self._backend, CODEBOOKS[bits]
        feedback = None if inputs is None else self._factors(inputs, balance)
        parts = []
        for run in _runs(weights):
            plain, scales = backend.normalise_rows(
                run,
                balance.factors,
                codebook.spread,
                codebook.reach,
                self._threads,
            )
            if feedback is None:
                codes = codebook.nearest[(plain >> FRACTION_BITS - 1) + 256]
            else:
                spans = (backend.round_weights(plain[:, s], f, codebook.nearest, self._threads) for s, f in feedback)
                codes = np.hstack(list(spans))
            mantissas, exponents = scales.astype(np.int64).T
            exponents += FRACTION_BITS + 30 - balance.shift
            parts.append(Quantised(pack_rows(codes, bits), mantissas * plain.any(axis=1), exponents))
        return Quantised(*map(np.concatenate, zip(*parts, strict=True)))

    def _factors(self, inputs: Array, balance: Balance) -> list[tuple[slice, Array]]:
        """For each span of rotated columns, the factor of their damped covariance."""
        sizes = _SPREAD // FIRST_TOKEN_GAIN, _REACH // FIRST_TOKEN_GAIN
        rotated = self._backend.normalise_rows(inputs, balance.input_factors, *sizes, self._threads).codes
        rotated[self._first_tokens] *= FIRST_TOKEN_GAIN
        energies = _energies(rotated)
        damping = math.floor(DAMPING * int(energies.sum()) / len(energies))
        shift = max((int(energies.max()) + damping).bit_length() - _ENERGY_BITS + 1, 0) // 2
        if shift:
            rotated >>= shift - 1
            rotated -= rotated >> 1  # halves, rounding up
        damping = max(damping >> 2 * shift, 64)
        return [
            (span, self._backend.factorise(rotated[:, span], damping, self._threads)) for span in _spans(len(energies))
        ]

"""Rounding one matrix with error feedback, so that its errors cancel on its inputs."""

import math
from fractions import Fraction

import numpy as np

from ...backend import CODEBOOKS, FRACTION_BITS, GROUP, Array, Backend, pack_rows
from .balance import REACH, SPREAD, Balance, squares_by_column
from .rounding import Quantised, row_runs

MAX_SPAN = 8192  # columns whose errors may cancel. Wider matrices are cut, so that the cost of a weight has a bound
DAMPING = Fraction(1, 10)  # of the mean variance: it guards the directions that the samples happen to lack
FIRST_TOKEN_GAIN = 4  # a sequence's first token counts for more, since all later ones lean on it
_ENERGY_BITS = 29  # of any column with its damping, so that no sum of products leaves int32
_RUN = 8192  # rows at a time, which bounds the memory


def _spans(width: int) -> list[slice]:
    groups, count = width // GROUP, -(-width // MAX_SPAN)
    return [slice(groups * i // count * GROUP, groups * (i + 1) // count * GROUP) for i in range(count)]


class MatrixFitter:
    def __init__(self, backend: Backend, threads: int) -> None:
        self._backend, self._threads = backend, threads

    def fit(
        self, weights: Array, inputs: Array | None, balance: Balance, bits: int, first_tokens: slice = slice(0)
    ) -> Quantised:
        """Float weights [rows, width] for int32 inputs [tokens, width]. With no inputs, each takes its nearest code."""
        backend, codebook = self._backend, CODEBOOKS[bits]
        feedback = None if inputs is None else self._factors(inputs, balance, first_tokens)
        parts = []
        for run in row_runs(weights, _RUN):
            plain, scales = backend.normalise_rows(run, balance.factors, codebook.spread, codebook.reach, self._threads)
            if feedback is None:
                codes = codebook.nearest[(plain >> FRACTION_BITS - 1) + 256]
            else:
                spans = (backend.round_weights(plain[:, s], f, codebook.nearest, self._threads) for s, f in feedback)
                codes = np.hstack(list(spans))
            mantissas, exponents = scales.astype(np.int64).T
            exponents += FRACTION_BITS + 30 - balance.shift
            parts.append(Quantised(pack_rows(codes, bits), mantissas * plain.any(axis=1), exponents))
        return Quantised.joined(parts)

    def _factors(self, inputs: Array, balance: Balance, first_tokens: slice) -> list[tuple[slice, Array]]:
        """For each span of rotated columns, the factor of their damped covariance."""
        sizes = SPREAD // FIRST_TOKEN_GAIN, REACH // FIRST_TOKEN_GAIN
        rotated = self._backend.normalise_rows(inputs, balance.input_factors, *sizes, self._threads).codes
        rotated[first_tokens] *= FIRST_TOKEN_GAIN
        energies = squares_by_column(rotated)
        damping = math.floor(DAMPING * int(energies.sum()) / len(energies))
        shift = max((int(energies.max()) + damping).bit_length() - _ENERGY_BITS + 1, 0) // 2
        if shift:
            rotated >>= shift - 1
            rotated -= rotated >> 1  # halves, rounding up
        damping = max(damping >> 2 * shift, 64)
        return [
            (span, self._backend.factorise(rotated[:, span], damping, self._threads)) for span in _spans(len(energies))
        ]

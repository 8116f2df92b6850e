"""From a text's rows to its vector or its logits. It has the int8 steps and fine inputs at either precision."""

from collections.abc import Callable

import numpy as np

from ..backend import ACTIVATIONS, Array, Dense, Head, Pair, Rows
from ..fixed import scale_pair
from .base import Row, land, power_of_two, to_q16, vector_row
from .decoder import row_at, stack
from .encoder_rows import NO_GRID, add_bias, coarsened, gelu, layer_norm
from .linear import fine_limit
from .softmax import softcap
from .steps import STEPS
from .tables import rmsnorm, sigmoid_gate

_ACTIVATE: dict[str, Callable[[Array, Pair], Row]] = {
    "none": lambda x, scale: (x, scale),
    "tanh": lambda x, scale: (softcap(to_q16(x, scale, 1 << 30), 1 << 16), power_of_two(-16)),
    "relu": lambda x, scale: (np.maximum(x, 0), scale),
    "gelu": gelu,
    "silu": lambda x, scale: sigmoid_gate(x, scale, x, scale),
}


class ReferenceHead:
    def __init__(self, head: Head) -> None:
        self._head = head

    def apply(self, rows: Rows, ranges: Array, threads: int) -> Rows:
        return stack([self._result([row_at(rows, i) for i in range(*span)]) for span in ranges.tolist()], np.int32)

    def _result(self, rows: list[Row]) -> Row:
        head, x = self._head, self._pooled(rows)
        for dense in head.dense:
            x = self._dense(x, dense)
        if head.unit_gain is not None:
            x = rmsnorm(*x, *vector_row(head.unit_gain), (0, 0))
        if not head.gives_vectors:
            return x
        codes, grid = land(*x, 30)
        return codes, power_of_two(grid)

    def _pooled(self, rows: list[Row]) -> Row:
        if not rows:
            return np.zeros(self._head.width, np.int64), power_of_two(0)
        top = max(exponent for _, (_, exponent) in rows)
        alike = np.array([coarsened(codes, exponent, top) for codes, (_, exponent) in rows])
        if self._head.takes_max:
            return alike.max(axis=0), (1 << 30, top)
        total = alike.sum(axis=0)
        return np.sign(total) * (np.abs(total) // len(rows)), (1 << 30, top)

    def _dense(self, x: Row, dense: Dense) -> Row:
        matrix, activation, norm = dense
        product = STEPS["int8"].encoder_product(*x, matrix, fine_limit(matrix.packed.codes.shape[1]))
        y = _ACTIVATE[ACTIVATIONS[activation]](*add_bias(*product, *vector_row(matrix.bias), NO_GRID))
        if norm is None:
            return y
        return layer_norm(*y, *vector_row(norm.gain), *vector_row(norm.bias), scale_pair(self._head.eps))

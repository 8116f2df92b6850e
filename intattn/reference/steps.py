"""Each precision's table of the steps between a model's products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..backend import Array, Matrix
from ..fixed import TAIL_CURVES
from . import encoder_rows, rotate, short_rows, tables
from .base import Pair, Row, bit_length, peak_of, power_of_two, rescale
from .linear import bare_sums, linear, multiply


class Steps(NamedTuple):
    """A row is passed as its codes and its scale, one after the other."""

    join: Callable[[list[Row]], Row]

    decoder_product: Callable[[Array, Pair, Matrix, int], Row]  # of an input that is rounded to this limit
    residual: Callable[[Array, Pair, Array, Pair], Row]
    rmsnorm: Callable[[Array, Pair, Array, Pair, Pair], Row]
    swiglu: Callable[[Array, Pair, Array, Pair, str], Row]
    rope: Callable[[Array, Pair, Array], Row]

    encoder_product: Callable[[Array, Pair, Matrix, int], Row]
    add_bias: Callable[[Array, Pair, Array, Pair, int], Row]  # on this grid or a coarser one
    layer_norm: Callable[[Array, Pair, Array, Pair, Array, Pair, Pair], Row]
    gelu: Callable[[Array, Pair], Row]


def _stored(matrix: Matrix) -> tuple[Array, int]:
    return matrix.packed.codes[: len(matrix.row_scales)], matrix.packed.bits


def _join(heads: list[Row]) -> Row:
    """The heads side by side, on the grid of the largest."""
    tops = [bit_length(peak_of(codes) * scale[0]) + scale[1] for codes, scale in heads if codes.any()]
    grid = max(tops, default=0) - 29
    return np.concatenate([rescale(codes, m, max(grid - e, 1)) for codes, (m, e) in heads]), power_of_two(grid)


def _decoder_product(x: Array, scale: Pair, matrix: Matrix, limit: int) -> Row:
    return linear(x, scale, *_stored(matrix), matrix.row_scales, matrix.exponent, limit)


def _encoder_product(x: Array, scale: Pair, matrix: Matrix, limit: int) -> Row:
    narrow = encoder_rows.quantise_grid(x, scale, limit)
    return multiply(*narrow, *_stored(matrix), matrix.row_scales, matrix.exponent, limit)


def _swiglu(gate: Array, gate_scale: Pair, up: Array, up_scale: Pair, activation: str) -> Row:
    return tables.swiglu(gate, gate_scale, up, up_scale, tables.GATE_TABLES[activation])


def _fast_join(heads: list[Row]) -> Row:
    """Those of a wide layer are not on grids."""
    if any(mantissa != 1 << 30 for _, (mantissa, _) in heads):
        return _join(heads)
    top = max(exponent for _, (_, exponent) in heads)
    return np.concatenate([encoder_rows.coarsened(codes, e, top) for codes, (_, e) in heads]), (1 << 30, top)


def _fast_product(x: Array, scale: Pair, matrix: Matrix, limit: int) -> Row:
    narrow, step = short_rows.quantise(x, scale, limit)
    return short_rows.scale_sums(*bare_sums(narrow, *_stored(matrix), limit), step, matrix.row_scales, matrix.exponent)


def _fast_swiglu(gate: Array, gate_scale: Pair, up: Array, up_scale: Pair, activation: str) -> Row:
    return short_rows.times_up(*short_rows.activate(gate, gate_scale, *TAIL_CURVES[activation]), up, up_scale)


def _fast_gelu(x: Array, scale: Pair) -> Row:
    active, grid = short_rows.activate(x, scale, *TAIL_CURVES["gelu"])
    return active << 15, power_of_two(grid - 15)


STEPS = {
    "int8": Steps(
        join=_join,
        decoder_product=_decoder_product,
        residual=tables.residual,
        rmsnorm=tables.rmsnorm,
        swiglu=_swiglu,
        rope=rotate.rope,
        encoder_product=_encoder_product,
        add_bias=encoder_rows.add_bias,
        layer_norm=encoder_rows.layer_norm,
        gelu=encoder_rows.gelu,
    ),
    "fast": Steps(
        join=_fast_join,
        decoder_product=_fast_product,
        residual=short_rows.residual,
        rmsnorm=short_rows.rmsnorm,
        swiglu=_fast_swiglu,
        rope=short_rows.rope,
        encoder_product=_fast_product,
        add_bias=short_rows.add_bias,
        layer_norm=short_rows.layer_norm,
        gelu=_fast_gelu,
    ),
}

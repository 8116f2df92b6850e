"""S1: the residual landing, the RMSNorm divide and the gate, each one formula over int8 or int32 rows."""

import numpy as np

from .. import fixed
from .base import (
    Array,
    Pair,
    bit_length,
    kernel,
    land,
    make_scale,
    peak_of,
    power_of_two,
    rescale,
    rnd_shift,
    scale_add,
    scale_div,
    scale_mul,
    scale_sqrt,
    to_q16,
)

GATE_TABLES = {name: np.array(fixed.gate_table(name), np.int64) for name in ("silu", "gelu_tanh")}


@kernel
def residual(a: Array, a_scale: Pair, b: Array, b_scale: Pair) -> tuple[Array, Pair]:
    a_peak, b_peak = peak_of(a), peak_of(b)
    if a_peak == 0 and b_peak == 0:
        return a.copy(), a_scale
    a_top = bit_length(a_peak * a_scale[0]) + a_scale[1]
    b_top = bit_length(b_peak * b_scale[0]) + b_scale[1]
    grid = (b_top if a_peak == 0 else a_top if b_peak == 0 else max(a_top, b_top)) - 29
    total = rescale(a, a_scale[0], max(grid - a_scale[1], 1)) + rescale(b, b_scale[0], max(grid - b_scale[1], 1))
    return total, power_of_two(grid)


@kernel
def _product(a: Array, b: Array) -> tuple[Array, int]:
    """Elementwise, shifted right until the product of the two peaks would fit 30 bits."""
    shift = max(bit_length(peak_of(a) * peak_of(b)) - 30, 0)
    return rescale(a * b, 1, shift), shift


@kernel
def apply_gains(x: Array, scale: Pair, gain: Array, gain_scale: Pair) -> tuple[Array, Pair]:
    out, shift = _product(x, gain)
    mantissa, exponent = scale_mul(scale, gain_scale)
    return out, (mantissa, exponent + shift)


@kernel
def rmsnorm(x: Array, scale: Pair, gain: Array, gain_scale: Pair, eps: Pair) -> tuple[Array, Pair]:
    """An epsilon of zero has the mantissa 0."""
    drop = max(bit_length(peak_of(x)) - 23, 0)  # so that 2^16 squares sum within 2^62
    squares = 0
    for value in x:
        squares += rnd_shift(value, drop) * rnd_shift(value, drop)
    if squares == 0:
        return x.copy(), gain_scale
    mean = scale_mul(scale_div(make_scale(squares, 2 * drop), make_scale(len(x), 0)), scale_mul(scale, scale))
    if eps[0] != 0:
        mean = scale_add(mean, eps)
    unit, exponent = land(x, scale_div(scale, scale_sqrt(mean)), 30)
    out, shift = _product(unit, gain)
    return out, (gain_scale[0], gain_scale[1] + exponent + shift)


@kernel
def times_shares(x: Array, gate: Array, gate_scale: Pair, table: Array) -> tuple[Array, int]:
    """x times the share that the table gives each of the gate's values, and how far x was first shifted left."""
    lift = max(30 - bit_length(peak_of(x)), 0)
    distance = np.abs(to_q16(gate, gate_scale, 1 << 20))
    passed = np.empty(len(gate), np.int64)
    for i in range(len(gate)):
        step, within = distance[i] >> 11, distance[i] & 2047
        share = (table[step] << 11) - (table[step] - table[step + 1]) * within  # Q27, for a negative input
        passed[i] = rnd_shift((x[i] << lift) * (share if gate[i] < 0 else (1 << 27) - share), 27)
    return passed, lift


def sigmoid_gate(x: Array, scale: Pair, gate: Array, gate_scale: Pair) -> tuple[Array, Pair]:
    passed, lift = times_shares(x, gate, gate_scale, GATE_TABLES["silu"])
    return passed, (scale[0], scale[1] - lift)


@kernel
def swiglu(gate: Array, gate_scale: Pair, up: Array, up_scale: Pair, table: Array) -> tuple[Array, Pair]:
    passed, lift = times_shares(gate, gate, gate_scale, table)
    out, shift = _product(passed, up)
    mantissa, exponent = scale_mul(gate_scale, up_scale)
    return out, (mantissa, exponent + shift - lift)

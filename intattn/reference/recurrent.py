"""Convolutions and delta nets, a token at a time and in place: see docs/arithmetic-recurrent.md."""

import numpy as np

from ..backend import INPUT_BITS, STATE_REACH, Layer, StateParts, Vector
from .base import (
    Array,
    Pair,
    Row,
    bit_length,
    kernel,
    land,
    make_scale,
    peak_of,
    power_of_two,
    rescale,
    scale_add,
    scale_div,
    scale_mul,
    to_q16,
    vector_row,
)
from .gates import decay_of, sigmoid
from .short_rows import inverse_sqrt, shifted
from .steps import Steps
from .tables import apply_gains, residual

UNIT_BITS = 12  # of a query or a key of length 1
CHANGE_BITS = 18  # so that a key times a change stays within 2^30
LEAST_SQUARE = 1125899907, -50  # 10^-6


def convolve(x: Row, weights: Vector | None, state: StateParts) -> Row:
    codes, grid = land(*x, INPUT_BITS)
    inputs = np.vstack([state.inputs, codes])
    grids = np.append(state.grids, min(max(grid, -STATE_REACH), STATE_REACH) + STATE_REACH)
    state.inputs[:], state.grids[:] = inputs[1:], grids[1:]
    taps, (mantissa, exponent) = vector_row(weights)
    products = (inputs >> np.minimum(grids.max() - grids, 31)[:, None]) * taps.reshape(inputs.shape) >> 32
    return products.sum(axis=0), (mantissa, exponent + int(grids.max()) - STATE_REACH + 32)


def convolution(steps: Steps, layer: Layer, product: Row, state: StateParts) -> Row:
    (first, second, gate), scale = np.split(product[0], 3), product[1]
    y = convolve(apply_gains(first, scale, second, scale), layer.filter, state)
    if layer.filter_bias:
        y = steps.residual(*y, *vector_row(layer.filter_bias))
    return apply_gains(*y, gate, scale)


@kernel
def within_bits(x: Array, bits: int) -> Array:
    return np.minimum(np.maximum(x, 1 - (1 << bits)), (1 << bits) - 1)


@kernel
def unit_codes(x: Array, scale: Pair) -> Array:
    """The row over its length."""
    if peak_of(x) == 0:
        return x.copy()
    drop = max(bit_length(peak_of(x)) - 23, 0)
    square = scale_mul(make_scale((rescale(x, 1, drop) ** 2).sum(), 2 * drop), scale_mul(scale, scale))
    mantissa, exponent = scale_mul(scale, inverse_sqrt(scale_add(square, LEAST_SQUARE)))
    return within_bits(rescale(x, mantissa, -exponent - UNIT_BITS), UNIT_BITS)


@kernel
def read_state(codes: Array, unit: Pair, probe: Array) -> tuple[Array, Pair]:
    """From the top half of each code. Those were rounded down, by a half on average."""
    sums = np.full(codes.shape[1], probe.sum() >> 1)
    for i in range(len(probe)):
        sums += (codes[i] >> 16) * probe[i]
    return sums, (unit[0], unit[1] + 16 - UNIT_BITS)


@kernel
def delta_rule(codes: Array, unit: Pair, key: Array, value: Row, decay: Pair, strength: Pair) -> Pair:
    """Changes one head's codes, and returns their new unit. The decay goes into that, and touches no code."""
    unit = scale_mul(unit if unit[0] else (1 << 30, -STATE_REACH), decay)
    known, known_scale = read_state(codes, unit, key)
    lack, lack_scale = residual(value[0], value[1], -known, known_scale)
    mantissa, exponent = scale_div(scale_mul(lack_scale, strength), unit)
    change_bits = bit_length(max(peak_of(lack), 1) * mantissa) + exponent
    shift = max(bit_length(max(np.int64(codes.max()), -1 - codes.min())), change_bits) - 30
    changes = within_bits(rescale(lack, mantissa, shift + UNIT_BITS - exponent), CHANGE_BITS)
    for i in range(len(key)):
        codes[i] = shifted(codes[i].astype(np.int64), -shift) + key[i] * changes
    return unit[0], min(max(unit[1] + shift, -STATE_REACH), STATE_REACH)


def delta_net(steps: Steps, layer: Layer, product: Row, state: StateParts, eps: Pair) -> Row:
    assert layer.state is not None
    (codes, scale), (_, channels, key_heads, key_dim, heads, dim) = product, layer.state
    inputs, gates, logits = np.split(codes, [channels, channels + heads * dim])
    filtered, unit = convolve((inputs, scale), layer.filter, state)

    def activated(head: Array) -> Row:
        return steps.swiglu(head, unit, np.full(len(head), 1 << 29), power_of_two(-29), "silu")

    probes, values = np.split(filtered, [-heads * dim])
    probes = np.array([unit_codes(*activated(head)) for head in probes.reshape(-1, key_dim)])
    queries, keys = probes.reshape(2, key_heads, key_dim).repeat(heads // key_heads, axis=1)
    step_logits, strength_logits = to_q16(logits, scale, 1 << 30).reshape(2, heads)
    offsets, rate_logs = (to_q16(*vector_row(vector), 1 << 30) for vector in (layer.step_offsets, layer.rate_logs))
    gains, gain_scale = vector_row(layer.mixed_gain)
    eps = scale_mul(eps, make_scale(key_dim, 0)) if eps[0] else eps  # in place of dividing the queries by √key_dim
    results = []
    for h, (value, gate, gain) in enumerate(zip(*(x.reshape(heads, dim) for x in (values, gates, gains)), strict=True)):
        decay, strength = decay_of(step_logits[h] + offsets[h], rate_logs[h]), sigmoid(strength_logits[h])
        state_unit = delta_rule(
            state.codes[h], tuple(state.units[h].tolist()), keys[h], activated(value), decay, strength
        )
        state.units[h] = state_unit
        result: Row = read_state(state.codes[h], state_unit, queries[h])
        normed, normed_scale = steps.rmsnorm(*result, gain, gain_scale, eps)
        gated, gated_scale = steps.swiglu(gate, scale, normed, power_of_two(0), "silu")
        results.append((gated, scale_mul(gated_scale, normed_scale)))
    return steps.join(results)

"""The gates and the recurrence, beside their mathematics."""

import math

import numpy as np
import pytest

from intattn.backend import StateShape, Vector
from intattn.reference import gates, recurrent, tables
from intattn.reference.base import power_of_two
from intattn.runtime.accuracy import float_mixers

LOGITS = [*np.random.default_rng(0).integers(-(20 << 16), 20 << 16, 200).tolist(), 1, -1, 60 << 16, -(60 << 16)]


def value(scale):
    return math.ldexp(*scale)


def test_small_gates_keep_their_digits():
    for x in LOGITS:
        assert value(gates.sigmoid(x)) == pytest.approx(1 / (1 + math.exp(-x / 2**16)), rel=1e-6, abs=0)
        assert value(gates.softplus(x)) == pytest.approx(np.logaddexp(x / 2**16, 0), rel=5e-6, abs=0)


def test_a_decay_is_right_from_forgetting_all_to_forgetting_nearly_nothing():
    for step, rate_log in zip(LOGITS, np.resize([-5 << 16, 1, 3 << 16], len(LOGITS)), strict=True):
        rate = math.exp(rate_log / 2**16) * np.logaddexp(step / 2**16, 0)
        found = -math.log(value(gates.decay_of(step, rate_log)))
        assert found == pytest.approx(rate, rel=2e-5, abs=2e-9) or min(found, rate) > 88
    assert value(gates.decay_of(-(2**31), -(2**30))) == 1 and value(gates.decay_of(2**31, 2**30)) < 2**-127


def test_the_output_gate_is_a_sigmoid():
    rng = np.random.default_rng(1)
    x, gate = rng.integers(-(2**20), 2**20, 500), rng.integers(-(20 << 10), 20 << 10, 500)
    codes, scale = tables.sigmoid_gate(x, power_of_two(-20), gate, power_of_two(-10))
    np.testing.assert_allclose(codes * value(scale), x / 2**20 * float_mixers.sigmoid(gate / 2**10), atol=3e-5)


def test_a_convolution_follows_inputs_of_any_size():
    rng, shape = np.random.default_rng(2), StateShape(taps=4, channels=9)
    state, weights = shape.parts(np.zeros(shape.words, np.int32)), rng.integers(-(2**30), 2**30, (4, 9))
    codes, exponents = rng.integers(-(2**30), 2**30, (50, 9)), rng.integers(-45, -25, 50)
    filter_ = Vector(weights.ravel(), power_of_two(-30))
    expected = float_mixers.convolve(np.ldexp(codes, exponents[:, None]), weights.T / 2**30)
    for row, exponent, want in zip(codes, exponents.tolist(), expected, strict=True):
        found, scale = recurrent.convolve((row, power_of_two(exponent)), filter_, state)
        assert np.abs(found * value(scale) - want).max() < 1e-7 * np.abs(want).max()


@pytest.mark.parametrize(("rate_log", "strength_logit"), [(2, 0), (-3, 0), (-7, 3), (-9, -4), (-20, -6)])
def test_the_state_does_not_drift(rate_log, strength_logit):
    """Keys and values with a mean and uneven channels, and a first value that is a hundred times the others."""
    rng, tokens, dim = np.random.default_rng(3), 20_000, 32
    q, k, v = ((rng.normal(0.3, 1, (tokens, dim)) * rng.lognormal(0, 1, dim) * 2**16).astype(int) for _ in "qkv")
    v[0] *= 100
    steps, logits = (rng.normal([[0], [strength_logit]], 1, (2, tokens)) * 2**16).astype(int)
    decays = np.exp(-math.exp(rate_log) * np.logaddexp(steps / 2**16, 0))[:, None]
    rows = [float_mixers.unit_length(x[:, None] / 2**16) for x in (q, k)]
    expected = float_mixers.delta_rule(*rows, v[:, None] / 2**16, decays, float_mixers.sigmoid(logits / 2**16)[:, None])
    state, unit, q16, found = np.zeros((dim, dim), np.int32), (0, 0), power_of_two(-16), np.empty((tokens, dim))
    for t in range(tokens):
        decay, strength = gates.decay_of(steps[t], rate_log << 16), gates.sigmoid(logits[t])
        unit = recurrent.delta_rule(state, unit, recurrent.unit_codes(k[t], q16), (v[t], q16), decay, strength)
        codes, scale = recurrent.read_state(state, unit, recurrent.unit_codes(q[t], q16))
        found[t] = codes * value(scale)
    for part in (slice(100, 2000), slice(-2000, None)):
        assert np.linalg.norm(found[part] - expected[part, 0]) < 0.002 * np.linalg.norm(expected[part])

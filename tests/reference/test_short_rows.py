"""A fast model's steps between products: the reference against the real mathematics, and every tier against it."""

import math

import numpy as np
import pytest

from intattn import available_tiers
from intattn.fixed import TAIL_CURVES, rotation_signs, scale_pair
from intattn.golden import fast_rows
from intattn.reference import short_rows
from intattn.reference.base import power_of_two
from intattn.reference.rotate import flip, hadamard, padded, unrotate
from intattn.reference.steps import STEPS

from .test_encoder_rows import erf, on_grid, real

FAST = STEPS["fast"]
ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
}


def hard_rows(width):
    rng = np.random.default_rng(width)
    normal, one_hot = rng.standard_normal(width), np.eye(1, width)[0]
    return normal, normal**3, normal + 1e4 * one_hot, one_hot, -np.ones(width), np.resize(rotation_signs()[:64], width)


@pytest.mark.parametrize("limit", [104, 127, 258, 2047])
@pytest.mark.parametrize("width", [1, 26, 384, 576, 8192])
@pytest.mark.parametrize("bits", [3, 13, 17, 30])
def test_an_input_is_its_rotation_to_about_half_a_step(bits, width, limit):
    for values in hard_rows(width):
        x = on_grid(values, bits)
        codes, step = short_rows.quantise(*x, limit)
        assert 0.97 * limit <= abs(codes).max() <= limit and step[0] % 2**24 == 0
        error = real(unrotate(codes), step)[:width] / 64 - real(*x)
        assert np.linalg.norm(error) < 0.6 * math.ldexp(*step) * len(codes) ** 0.5


@pytest.mark.parametrize("width", [384, 1536])
def test_sixteen_bits_add_little_to_the_noise_of_the_codes(width):
    rng, noises = np.random.default_rng(width), []
    for _ in range(50):
        x = on_grid(rng.standard_normal(width) ** 2 * rng.standard_normal(width) * rng.uniform(1, 2))
        codes, step = short_rows.quantise(*x, 127)
        noises.append(np.mean((unrotate(codes) / 64 - real(*x) / math.ldexp(*step)) ** 2))
    assert np.mean(noises) < 1.08 / 12  # rounding alone has a variance of a twelfth


def test_the_rows_that_the_signs_add_up_fit_sixteen_bits():
    signs = np.array(rotation_signs()[:64])
    for size in {2**bits - less for bits in range(10, 31) for less in (0, 1, 17, 2 ** (bits - 9), 2 ** (bits - 8))}:
        x = signs * size
        spread = short_rows.spread_of(x)
        drop = (spread + 32 + (spread >> 8)).bit_length() - 9
        assert 2**13 < abs(hadamard(flip(x + (1 << drop - 1) >> drop, 0), 64)).max() <= 32735
        assert abs(short_rows.rotate_shortly(padded(x, 64), spread)[0]).max() < 2**15


@pytest.mark.parametrize("shift", [20, 24, 31])
def test_sums_are_scaled_to_about_a_step(shift):
    rng = np.random.default_rng(shift)
    sums = np.concatenate([[1 - 2**shift, 2**shift - 1], rng.integers(1 - 2**shift, 2**shift, 200)])
    row_scales, step = np.concatenate([[2**30, 2**30], rng.integers(1, 2**30, 200)]), (127 << 24, -40)
    codes, scale = short_rows.scale_sums(sums, shift, step, row_scales, -33)
    assert abs(codes).max() <= 2**29
    assert (
        abs(real(codes, scale) - sums * math.ldexp(*step) * row_scales * 2.0**-33).max()
        < 2**-23 * abs(real(codes, scale)).max()
    )


@pytest.mark.parametrize("name", TAIL_CURVES)
@pytest.mark.parametrize("grid", [-60, -24, -14, -13, -12, -11, -10, -4, 0, 3, 4, 5, 90])
def test_an_activation_is_near_the_real_one(name, grid):
    codes = np.arange(-32736, 32737)
    active, active_grid = short_rows.activate(codes << 15, power_of_two(grid - 15), *TAIL_CURVES[name])
    x = codes * 2.0**grid
    error = abs(active * 2.0**active_grid - ACTIVATIONS[name](x))
    assert active_grid == grid
    assert (error <= np.minimum(5e-4, 1e-3 * abs(x)) + 2.0**grid).all()


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_the_gate_is_near_the_real_one(name):
    gate, up = (on_grid(3 * values) for values in np.random.default_rng(0).standard_normal((2, 1536)))
    expected = ACTIVATIONS[name](real(*gate)) * real(*up)
    assert np.linalg.norm(real(*FAST.swiglu(*gate, *up, name)) - expected) < 5e-4 * np.linalg.norm(expected)


def test_the_inverse_root_has_seven_digits():
    for mantissa in [*range(2**30, 2**31, 2**22 + 1), 2**31 - 1]:
        for exponent in (-91, -30, 7):
            root = math.ldexp(*short_rows.inverse_sqrt((mantissa, exponent)))
            assert root == pytest.approx(math.ldexp(mantissa, exponent) ** -0.5, rel=1e-7, abs=0)


@pytest.mark.parametrize("seed", range(30))
def test_the_norms_are_near_the_real_ones(seed):
    rng = np.random.default_rng(seed)
    width, eps, size = rng.choice([2, 3, 26, 384, 8192]), rng.choice([0, 1e-12, 1e-5]), 2.0 ** rng.integers(-20, 20)
    values = rng.standard_normal(width) + rng.choice([0, 1000])
    values[0] += rng.choice([0, 30_000])
    x, gain, bias = on_grid(size * values), on_grid(rng.uniform(0.2, 2, width)), on_grid(rng.standard_normal(width))
    expected = real(*x) / np.sqrt(np.mean(real(*x) ** 2) + eps) * real(*gain)
    error = abs(real(*FAST.rmsnorm(*x, *gain, scale_pair(eps))) - expected)
    assert (error < 1e-3 * abs(expected) + 1e-7 * abs(expected).max()).all()  # small channels too
    centred = real(*x) - real(*x).mean()
    expected = centred / np.sqrt(centred.var() + eps) * real(*gain) + real(*bias)
    assert abs(real(*FAST.layer_norm(*x, *gain, *bias, scale_pair(eps))) - expected).max() < 1e-3 * abs(expected).max()


@pytest.mark.parametrize("seed", range(30))
def test_sums_and_joined_heads_are_right_to_a_few_steps(seed):
    rng = np.random.default_rng(seed)
    a, b = (on_grid(rng.standard_normal(40) * 2.0 ** rng.integers(-40, 40), int(rng.integers(5, 31))) for _ in range(2))
    largest = max(abs(real(*a)).max(), abs(real(*b)).max())
    assert abs(real(*FAST.residual(*a, *b)) - real(*a) - real(*b)).max() <= 2**-27 * largest
    assert abs(real(*FAST.residual(0 * a[0], power_of_two(900), *b)) - real(*b)).max() <= 2**-28 * abs(real(*b)).max()
    codes, scale = FAST.join([a, b])
    assert abs(real(codes, scale) - np.concatenate([real(*a), real(*b)])).max() <= math.ldexp(*scale)


def test_rope_turns_each_pair():
    rng = np.random.default_rng(0)
    x, angles = on_grid(rng.standard_normal(64)), rng.uniform(0, 7, 32)
    turned = real(*FAST.rope(*x, np.round(2**30 * np.concatenate([np.cos(angles), np.sin(angles)])).astype(np.int64)))
    expected = (real(*x)[:32] + 1j * real(*x)[32:]) * np.exp(1j * angles)
    assert abs(turned[:32] + 1j * turned[32:] - expected).max() < 1e-7


def test_the_digest_has_rows_on_both_sides_of_the_least_spread():
    for layer in (fast_rows.decoder_layer, fast_rows.encoder_layer):
        spreads = []
        for case in (case for case in fast_rows.CASES if case.gain < 2**30):
            taps = next(layer(case, available_tiers()[0], 1))[1:, -case.mlp - case.hidden : -case.mlp]
            spreads += [short_rows.spread_of(padded(row.astype(np.int64), 64)) for row in taps]
        assert min(filter(None, spreads)) < short_rows.LEAST_SPREAD <= max(spreads)


@pytest.mark.parametrize("seed", range(12))
def test_every_tier_gives_the_reference_on_any_layer(seed):
    rng = np.random.default_rng(seed)
    case = fast_rows.Case(
        hidden=2 * int(rng.integers(1, 200)),
        mlp=int(rng.integers(1, 2200)),
        activation=str(rng.choice(["silu", "gelu_tanh"])),
        exponent=int(rng.integers(-70, -10)),
        gain=int(2 ** rng.uniform(0, 30)),
        eps=float(rng.choice([0, 1e-5])),
        wide=seed % 4 == 0,
    )
    for layer in (fast_rows.decoder_layer, fast_rows.encoder_layer):
        expected = list(layer(case, "numba", 1))
        for tier in set(available_tiers()) - {"numba"}:
            for got, wanted in zip(layer(case, tier, 2), expected, strict=True):
                np.testing.assert_array_equal(got, wanted, err_msg=f"{tier}, {layer.__name__}, {case}")

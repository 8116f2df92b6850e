from fractions import Fraction

import numpy as np
import pytest

from intattn import tiers
from intattn.reference.linear import linear
from intattn.reference.rotate import rope, rotate, unrotate
from intattn.rows import Scale
from tests.reference import plain
from tests.rows import cases

WIDTHS = [1, 63, 64, 65, 192, 576]


def operand(row):
    return row.codes.astype(np.int64), (row.scale.mantissa, row.scale.exponent)


def as_plain(codes, scale):
    return codes.tolist(), Scale(*scale).as_fraction()


@pytest.mark.parametrize("width", WIDTHS)
def test_rotation_equals_big_integers_and_is_orthogonal(width):
    rng = np.random.default_rng(width)
    for _ in range(4):
        x = cases.row(rng, width)
        codes, scale = rotate(*operand(x))
        assert as_plain(codes, scale) == plain.rotate(cases.as_plain(x))
        landed, _ = plain.land(plain.padded(x.codes.tolist(), 64), x.scale.as_fraction(), 18)
        assert plain.dot(codes.tolist(), codes.tolist()) == 64**2 * plain.dot(landed, landed)
        assert unrotate(codes).tolist() == [64**2 * code for code in landed]


@pytest.mark.parametrize("limit", [127, 2047])
@pytest.mark.parametrize("width", WIDTHS)
def test_linear_equals_big_integers(width, limit):
    rng = np.random.default_rng(width + limit)
    x = cases.row(rng, width)
    weights = rng.integers(-127, 128, (9, -(-width // 64) * 64), np.int8)
    weights[0] = 127 * np.sign(rotate(*operand(x))[0])  # the largest sum that this input can give
    row_scales = np.array([2**30, 1, *rng.integers(1, 2**30, 7)], np.int32)
    want = plain.linear(cases.as_plain(x), weights.tolist(), row_scales.tolist(), -37, limit)
    assert as_plain(*linear(*operand(x), weights, 8, row_scales, -37, limit)) == want


def test_linear_is_near_the_real_product_despite_an_outlier():
    rng = np.random.default_rng(0)
    weights, x = rng.standard_normal((200, 576)), rng.integers(-(2**20), 2**20, 576)
    x[5] = 2**27
    codes, scales = tiers.backend("numba").quantise_weights(weights, 1)
    exponent = int(scales[:, 1].max()) + 1
    out, scale = linear(x, (2**30, -50), codes, 8, scales[:, 0] >> (exponent - scales[:, 1]), exponent, 127)
    real = weights @ (x / 2**20)
    assert np.linalg.norm(out * float(Scale(*scale)) - real) < 0.015 * np.linalg.norm(real)


def test_rope_equals_big_integers_and_turns_each_pair():
    rng = np.random.default_rng(0)
    x, turns = rng.integers(-(2**30), 2**30, 64), np.exp(1j * rng.uniform(0, 7, 32))
    table = np.rint(np.concatenate([turns.real, turns.imag]) * 2**30).astype(np.int64)
    out, scale = rope(x, (2**30, -30), table)
    (a, b), (cos, sin) = x.reshape(2, 32), table.reshape(2, 32)
    ac, bs, bc, a_s = np.array(
        [plain.times(p.tolist(), Fraction(1, 2**31)) for p in (a * cos, b * sin, b * cos, a * sin)]
    )
    assert as_plain(out, scale) == ([*(ac - bs), *(bc + a_s)], 2)
    assert np.abs(2 * (out[:32] + 1j * out[32:]) - (a + 1j * b) * turns).max() < 4

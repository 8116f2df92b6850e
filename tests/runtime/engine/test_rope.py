import decimal
import hashlib
import math

import numpy as np
import pytest

from intattn.runtime.architectures.config import Rope
from intattn.runtime.engine.rope import RopeTable, attention_factor, cos_sin, frequencies

YARN = Rope(1e6, "yarn", 4, 32768, 1, 32)
ROPES = [Rope(1e5), Rope(1e4, "linear", 8), Rope(5e5, "llama3", 32, 8192, 1, 4), YARN]
ANGLES = [(eighth * 2**61 + step) % 2**64 for eighth in range(8) for step in (-1, 0, 1)]
ANGLES += np.random.default_rng(0).integers(0, 2**64, 5000, dtype=np.uint64).tolist()


def documented_cos_sin(angle):
    """docs/arithmetic-rope.md, in unbounded integers."""

    def rnd(a, b):
        return (2 * a + b) // (2 * b)

    quadrant = (angle + 2**61) // 2**62
    rest = angle - quadrant * 2**62
    x = rnd(rnd(abs(rest), 2**29) * 1686629713, 2**32)
    series = []
    for divisors in ((132, 90, 56, 30, 12, 2), (110, 72, 42, 20, 6)):
        total = 2**31
        for divisor in divisors:
            total = 2**31 - rnd(rnd(x * x, 2**31) * total, divisor * 2**31)
        series.append(total)
    c, s = rnd(series[0], 2), rnd(x * series[1], 2**32) * (-1 if rest < 0 else 1)
    return [(c, s), (-s, c), (-c, -s), (s, -c)][quadrant % 4]


def test_cos_and_sin_follow_the_manual():
    assert list(zip(*cos_sin(np.array(ANGLES, np.uint64)), strict=True)) == [documented_cos_sin(a) for a in ANGLES]


def test_cos_and_sin_are_within_two_units():
    angles = np.array(ANGLES, np.uint64)
    radians = angles * (2 * math.pi / 2**64)
    assert np.abs(np.array(cos_sin(angles)) - 2**30 * np.array([np.cos(radians), np.sin(radians)])).max() < 2


def test_far_positions_keep_their_precision():
    positions = np.array([0, 127, 128, 46341, 131071])
    radians = positions[:, None] * 1e5 ** (-np.arange(32) / 32)
    expected = np.hstack([np.cos(radians), np.sin(radians)]) * 2**30
    assert np.abs(RopeTable(Rope(1e5), 64).rows(positions) - expected).max() < 2


def test_a_row_depends_only_on_its_position():
    table, positions = RopeTable(YARN, 6), np.array([300, 0, 127, 128, 300, 2**40])
    whole = table.rows(positions)
    assert whole.dtype == np.int32
    for index in range(len(positions)):
        row = table.rows(positions[index : index + 1])
        np.testing.assert_array_equal(row[0], whole[index])
        row[:] = 0  # must not reach the cache
    np.testing.assert_array_equal(table.rows(positions), whole)
    assert table.rows(positions[:0]).shape == (0, 6)


def test_bits_are_pinned():
    rows = np.array([RopeTable(rope, 64).rows(np.arange(40) ** 3) for rope in ROPES], "<i4")
    assert hashlib.sha256(rows.tobytes()).hexdigest()[:16] == "c18bb002bd1d6ea6"


def test_the_callers_decimal_context_changes_nothing():
    expected = [(frequencies(rope, 64), attention_factor(rope)) for rope in ROPES]
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN, traps=[decimal.Inexact, decimal.FloatOperation]):
        assert [(frequencies(rope, 64), attention_factor(rope)) for rope in ROPES] == expected


def test_only_yarn_has_an_attention_factor():
    assert [float(attention_factor(rope)) for rope in ROPES] == pytest.approx([1, 1, 1, 1 + math.log(4) / 10])


@pytest.mark.parametrize("positions", [[-1], [3, -1], [0.5], [[1]]])
def test_bad_positions_are_refused(positions):
    with pytest.raises((TypeError, ValueError), match="positions"):
        RopeTable(YARN, 8).rows(np.array(positions))

"""The five row sites, on both sides of every guard and lane boundary. Each section yields its results."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from .. import rows
from ..backend import Array
from ..rows import Row
from .formula import Formula, around

LANE_EDGES = (*range(1, 10), *around(16, 32, 48, 64, 128))
TABLE_WIDTH = 512
SCORE_CHANNELS = 512


def _parts(row: Row) -> Iterator[Array]:
    yield row.codes
    yield np.array([row.scale.mantissa, row.scale.exponent], np.int64)


def tables(tier: str, threads: int) -> Iterator[Array]:
    """S1 tabulates int8 rows from 512 codes on."""
    formula = Formula("tables")
    kinds: tuple[Any, ...] = (np.int8, np.int32)
    for width, dtypes in product((*LANE_EDGES, *around(TABLE_WIDTH), 1031), product(kinds, repeat=2)):
        a, b = (Row(formula.codes(width, dtype), formula.scale(5 - np.iinfo(dtype).bits)) for dtype in dtypes)
        yield from _table_formulas(a, b, tier)
    for width, dtype, exponent in product((37, TABLE_WIDTH), kinds, (-900, -70, -33, 0, 40, 900)):
        limits, other = np.iinfo(dtype), Row(formula.codes(width, dtype), formula.scale(-6))
        for low, high in ((0, 0), (-1, 1), (limits.min, limits.min + 1), (limits.min, limits.max)):
            row = Row(formula.integers(width, low, high, dtype), formula.scale(exponent))
            yield from _table_formulas(row, other, tier)
            yield from _table_formulas(other, row, tier)


def _table_formulas(a: Row, b: Row, tier: str) -> Iterator[Array]:
    yield from _parts(rows.swiglu_row(a, b, tier=tier))
    yield from _parts(rows.residual_row(a, b, tier=tier))
    for eps in (0, 1e-5):
        yield from _parts(rows.rmsnorm_row(a, b, eps, tier=tier))


def prob_v(tier: str, threads: int) -> Iterator[Array]:
    """S2 splits weights at 15 bits, packs 128 keys and channels at a time, and admits sums below 2^39."""
    formula = Formula("prob_v")
    shapes = [(length, 19) for length in (0, *LANE_EDGES, *around(512))] + [(37, dim) for dim in LANE_EDGES]
    for (length, dim), largest in product(shapes, (2**15 - 1, 2**15 + 2**12, 2**31 - 1)):
        yield rows.prob_v_row(formula.integers(length, 0, largest, np.int32), formula.codes((length, dim)), tier=tier)
    saturated = [np.full(length, weight, np.int32) for length in (512, 517, 1100) for weight in around(2**15)]
    at_the_guard = [np.array([2**31 - 1] * 256 + [last], np.int32) for last in around(256)]
    for p, value in product((*saturated, *at_the_guard, np.full(600, 2**31 - 1, np.int32)), (-128, 127)):
        yield rows.prob_v_row(p, np.full((len(p), 17), value, np.int8), tier=tier)


def requant(tier: str, threads: int) -> Iterator[Array]:
    """S3 admits every row that lacks its dtype's lowest number, and estimates from the top 31 bits."""
    formula = Formula("requant")
    cases = [formula.codes(width, dtype) for width in LANE_EDGES for dtype in (np.int8, np.int32, np.int64)]
    for dtype in (np.int32, np.int64):
        limit = -int(np.iinfo(dtype).min)
        for peak in (peak for peak in around(1, 127, 2**16, 2**31, 2**32, 2**50, 2**63) if peak <= limit):
            cases.append(np.append(formula.integers(36, -peak, max(peak - 1, 0), dtype), dtype(-peak)))
        for step, nudge in product((1, 3, limit // 255), (-1, 0, 1)):  # every tie of both signs, and its neighbours
            cases.append(np.array([254 * step, *(odd * step + nudge for odd in range(-253, 254, 2))], dtype))
    for codes in cases:
        yield from _parts(rows.requant_row(Row(codes, formula.scale(-20)), tier=tier))


def softmax(tier: str, threads: int) -> Iterator[Array]:
    """S4 admits scores that span less than 2^32, and flushes its lane sums every 2^16 keys."""
    formula = Formula("softmax")
    cases = [(formula.integers(length, -5000, 5000), -10) for length in (*LANE_EDGES, *around(2**16))]
    for span, exponent in product(around(2**31, 2**32), (-100, -40, -29, -20, 0, 60)):
        cases.append((np.append(formula.integers(43, 0, span), [0, span]) - 2**45, exponent))
    cases += [(formula.codes(45, np.int64), -61), (np.zeros(4099, np.int64), 0), (np.arange(2**13), -12)]
    for scores, exponent in cases:
        weights, total = rows.softmax_row(scores, formula.scale(exponent), tier=tier)
        yield np.append(weights, np.int64(total))


def score(tier: str, threads: int) -> Iterator[Array]:
    """S5 admits up to 512 channels and ratios in [0, 2^32), and needs one to three pieces."""
    formula = Formula("score")
    shapes = [(length, 24) for length in (0, *LANE_EDGES)] + [(35, d) for d in (*LANE_EDGES, *around(SCORE_CHANNELS))]
    for (length, dim), bits in product(shapes, (7, 8, 22, 23, 32)):
        ratios = formula.integers(dim, 0, 2**bits - 1) << 32 - bits
        yield rows.score_row(formula.codes(dim), formula.codes((length, dim)), ratios, tier=tier)
    extremes = np.repeat(np.array([[-128], [127], [1], [-1]], np.int8), 600, axis=1)
    for dim, ratio in product(
        (1, *around(SCORE_CHANNELS), 600), (*around(0, 2**30, 2**31, 2**32), -(2**63), 2**63 - 1)
    ):
        yield rows.score_row(extremes[:, :dim], extremes[:, :dim], np.full(dim, ratio, np.int64), tier=tier)

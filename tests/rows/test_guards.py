"""The worst rows on both sides of each guard: the counters say which form ran, and big integers that it was right."""

import numpy as np
import pytest

from intattn import rows, tiers
from intattn.rows import Row, Scale
from tests.rows import cases
from tests.rows.cases import ONE


def score(dim, ratio, q=1):
    """With q = 1 and a ratio of all ones, every piece is 2^15 - 1: 512 products with -128 just fit a lane."""
    keys = np.resize(np.array([-128, 127], np.int8), (dim, 34)).T
    return np.full(dim, q, np.int8), keys, np.full(dim, ratio)


def prob_v(total):
    whole, rest = divmod(total, 2**31 - 1)
    return np.array([2**31 - 1] * whole + [rest], np.int32), np.full((whole + 1, 17), -128, np.int8)


def softmax(span):
    """A distance that wrapped in its lane would give the worst key the best key's weight."""
    return np.array([2**40, 2**40 - span, 2**40 - span // 2] * 11), Scale(2**30, -60)


def requant(low, dtype):
    return (Row(np.array([low, *(low // 254 * n + n % 3 - 1 for n in range(-253, 254))], dtype), ONE),)


def table(width, dtype=np.int8):
    """Every int8 code; or int32 codes, which would index past a table."""
    codes = np.resize(np.arange(-128, 128), width) * (1 if dtype is np.int8 else 3)
    return Row(codes.astype(dtype), Scale(2**31 - 1, -35))


CASES = {
    "score at 512 channels": ("score", True, score(512, 2**32 - 1)),
    "score at its largest": ("score", True, score(512, 2**32 - 1, q=-128)),
    "score with zero ratios": ("score", True, score(512, 0)),
    "score at 513 channels": ("score", False, score(513, 2**32 - 1)),
    "score with ratios of 2^32": ("score", False, score(512, 2**32)),
    "score with ratios past 2^32": ("score", False, score(512, 2**32 + 1, q=-128)),
    "score with negative ratios": ("score", False, score(512, -1)),
    "prob_v with full low parts": (
        "prob_v",
        True,
        (np.full(1025, 2**15 - 1, np.int32), np.full((1025, 3), -128, "i1")),
    ),
    "prob_v under a sum of 2^39": ("prob_v", True, prob_v(2**39 - 1)),
    "prob_v at a sum of 2^39": ("prob_v", False, prob_v(2**39)),
    "prob_v at a sum of 2^41": ("prob_v", False, prob_v(2**41)),
    "softmax under a span of 2^32": ("softmax", True, softmax(2**32 - 1)),
    "softmax at a span of 2^32": ("softmax", False, softmax(2**32)),
    "requant under a peak of 2^31": ("requant", True, requant(1 - 2**31, np.int32)),
    "requant at a peak of 2^31": ("requant", False, requant(-(2**31), np.int32)),
    "requant under a peak of 2^63": ("requant", True, requant(1 - 2**63, np.int64)),
    "requant at a peak of 2^63": ("requant", False, requant(-(2**63), np.int64)),
    "residual with a second row of int32": ("residual", False, (table(512), table(512, np.int32))),
    "swiglu with an up row of int32": ("swiglu", True, (table(512), table(512, np.int32))),
    "rmsnorm with an int32 gain": ("rmsnorm", True, (table(512), table(512, np.int32), 0)),
}
for site, eps in (("residual", ()), ("swiglu", ()), ("rmsnorm", (1e-6,))):
    CASES[f"{site} at width 512"] = site, True, (table(512), table(512), *eps)
    CASES[f"{site} at width 511"] = site, False, (table(511), table(511), *eps)
    CASES[f"{site} on int32 codes"] = site, False, (table(512, np.int32), table(512), *eps)


@pytest.mark.parametrize("tier", cases.TIERS)
@pytest.mark.parametrize("name", CASES)
def test_the_guard_picks_the_form_and_both_are_exact(name, tier):
    site, inside, args = CASES[name]
    counts = rows.counters()
    assert cases.run(site, args, tier) == cases.expected(site, args)
    fast = inside and bool(tiers.TIERS[tier].fast_paths)
    counts[site if site in counts else "tables"][tier]["taken" if fast else "skipped"] += 1
    assert rows.counters() == counts

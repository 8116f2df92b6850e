"""Inputs that lean toward overflow and lane boundaries, and one way to run a site on a tier or in plain Python."""

import numpy as np

from intattn import rows, tiers
from intattn.rows import Row, Scale
from tests.reference import plain

TIERS = tiers.available_tiers()
COMPILED = [tier for tier in TIERS if tier != "numba"]
SITES = ("score", "softmax", "prob_v", "requant", "rmsnorm", "swiglu", "residual")
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 511, 512, 513)
ONE = Scale(2**30, -30)


def integers(rng, shape, dtype, *, signed=True):
    """Of a random bit length, often the type's own, with none, some or all of them at the ends of that range."""
    most = np.iinfo(dtype).bits - 1
    bits = most if rng.random() < 0.4 else int(rng.integers(0, most + 1))
    low, high = -(2**bits) * signed, 2**bits - 1
    ends = rng.choice(np.array([low, min(low + 1, high), high, high, 0], dtype), shape)
    spread = rng.integers(low, high, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < rng.choice([0, 0.2, 1]), ends, spread)


def scale_for(rng, codes):
    """Mostly one that brings the codes near 1, where the sigmoid and the exponential bend."""
    mantissa = rng.choice([2**30, 2**31 - 1, rng.integers(2**30, 2**31)])
    reach = rng.choice([6, 6, 40, 300])
    return Scale(mantissa, rng.integers(-reach, reach + 1) - 30 - plain.peak(codes.ravel().tolist()).bit_length())


def row(rng, width, dtypes=(np.int8, np.int32)):
    codes = integers(rng, width, dtypes[rng.integers(len(dtypes))])
    return Row(codes, scale_for(rng, codes))


def arguments(site, rng, width):
    other = int(rng.choice([n for n in WIDTHS if n * width <= 2**14]))
    if site == "score":
        ratios = integers(rng, width, np.int64)
        if rng.random() < 0.8:  # inside the guard, with shared low zeros so that one, two or three pieces serve
            ratios = rng.integers(0, 2**32, width) & -(1 << int(rng.choice([0, 9, 10, 23, 24, 31])))
        return integers(rng, width, np.int8), integers(rng, (other, width), np.int8), ratios
    if site == "softmax":
        scores = integers(rng, width, np.int64) >> rng.choice([0, 31, 32])
        return scores, scale_for(rng, scores)
    if site == "prob_v":
        return integers(rng, width, np.int32, signed=False), integers(rng, (width, other), np.int8)
    if site == "requant":
        return (row(rng, width, (np.int8, np.int32, np.int64)),)
    eps = [float(rng.choice([0, 1e-6, 1e-30, 3]))] if site == "rmsnorm" else []
    return row(rng, width), row(rng, width), *eps


def as_plain(value):
    if isinstance(value, Row):
        return value.codes.tolist(), value.scale.as_fraction()
    if isinstance(value, Scale):
        return value.as_fraction()
    return value.tolist() if isinstance(value, np.ndarray) else value


def run(site, args, tier):
    result = getattr(rows, f"{site}_row")(*args, tier=tier)
    if site == "softmax":
        result, total = result
        assert total == sum(result.tolist())
    return as_plain(result)


def expected(site, args):
    return getattr(plain, site)(*map(as_plain, args))

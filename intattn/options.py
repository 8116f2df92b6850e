"""Checks the settings that every way into attention shares, and asks the tier's declarations what to dispatch."""

from fractions import Fraction
from functools import cache, lru_cache

import numpy as np

from . import floats
from .backend import Array, Options
from .checks import exact, integer
from .fixed import Scale, square_root
from .tiers.registry import CallKind, Tier

MAX_KEYS = 2**26
MAX_POSITION = 2**61
MAX_WINDOW = 2**63 - 1
MAX_SOFTCAP = 2**30
MAX_SINK = 2**23


@cache
def inverse_root(value: float | Fraction) -> float:
    """1 / sqrt(value) to the 31 bits that a scale keeps, so the float is exact."""
    return float(Scale.from_float(1 / square_root(Fraction(value))))


def _window(size: int, name: str) -> int:
    return min(integer(size, name, -1, MAX_WINDOW), MAX_POSITION)


def _real(value: object, name: str) -> float:
    if type(value) is float and abs(value) < 2.0**64:
        return value
    if isinstance(value, np.generic | np.ndarray) and value.shape == () and floats.is_float(value.dtype):
        value = float(value)
    number = exact(value, name)
    if abs(number) >= 2**64:
        raise ValueError(f"{name} must be below 2^64 in magnitude, not {value}")
    return float(number)


def _sinks(sinks: object, heads: int) -> Array:
    array = floats.as_array(sinks, "sinks")
    array = array if array.dtype.kind in "iu" else floats.as_floats(array, "sinks")
    if array.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), one for each query head, not {array.shape}")
    array = np.array(array, np.float64)
    if not ((np.abs(array) <= MAX_SINK) | (array == -np.inf)).all():
        raise ValueError("sinks must be -inf, or finite and at most 2^23 in magnitude")
    return array


def make_options(
    tier: Tier,
    dtype: np.dtype,
    heads: int,
    head_dim: int,
    precision: str,
    page_size: int,
    scale: float | None,
    softcap: float,
    left: int,
    right: int,
    sinks: object,
    mask: Array | None = None,
    scores: str | None = None,
) -> Options:
    masked, sunk = mask is not None, sinks is not None
    signature = tier, dtype, head_dim, precision, page_size, scale, softcap, left, right, masked, sunk, scores
    try:
        options = _plain_options(*signature)
    except TypeError:  # perhaps only unhashable, as an array of rank 0 is
        options = None
    if options is None:
        options = _plain_options.__wrapped__(*signature)
    if masked or sunk:
        return Options(*options[:4], _sinks(sinks, heads) if sunk else None, mask, scores, options.scalar_sites)
    return options


# Typed, because True and 1.0 equal 1 and may be refused where it is not. The two zeros mean the same everywhere.
@lru_cache(maxsize=256, typed=True)
def _plain_options(
    tier: Tier,
    dtype: np.dtype,
    head_dim: int,
    precision: str,
    page_size: int,
    scale: float | None,
    softcap: float,
    left: int,
    right: int,
    masked: bool,
    sunk: bool,
    scores: str | None,
) -> Options:
    """All but the arrays. Checking these takes as long as attending to a few hundred keys, and callers repeat them."""
    cap = _real(softcap, "softcap")
    if not 0 <= cap <= MAX_SOFTCAP:
        raise ValueError(f"softcap must be between 0 and 2^30, not {softcap}")
    left, right = _window(left, "left_window_size"), _window(right, "right_window_size")
    scale = inverse_root(head_dim) if scale is None else _real(scale, "scale")
    present = right == 0, left >= 0 or right > 0, masked, cap > 0, sunk, scores is not None
    sites = _scalar_sites(tier, dtype, precision, head_dim, page_size, present)
    return Options(scale, abs(cap), left, right, None, None, scores, sites)


@lru_cache(maxsize=1024)
def _scalar_sites(
    tier: Tier, dtype: np.dtype, precision: str, head_dim: int, page_size: int, present: tuple[bool, ...]
) -> frozenset[str]:
    """Whether a float mask is a bias is a matter of its values, which the kernel's own guard sees row by row."""
    names = ("causal", "window", "mask", "softcap", "sinks", "scores")
    kinds = frozenset(name for name, there in zip(names, present, strict=True) if there)
    return frozenset(tier.refusals(CallKind(dtype.name, precision, head_dim, page_size, kinds)))


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k and v")

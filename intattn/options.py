"""Checks the settings that every way into attention shares, and asks the tier's declarations what to dispatch."""

from fractions import Fraction
from functools import cache, lru_cache

import numpy as np

from . import floats
from .backend import Array, Options
from .checks import exact, integer
from .fixed import Scale, square_root
from .tiers.registry import Request, Tier

MAX_KEYS = 2**26
MAX_POSITION = 2**61
MAX_SOFTCAP = 2**30
MAX_SINK = 2**23


@cache
def inverse_root(value: float | Fraction) -> float:
    """1 / sqrt(value) to the 31 bits that a scale keeps, so the float is exact."""
    return float(Scale.from_float(1 / square_root(Fraction(value))))


def window(size: int, name: str) -> int:
    return min(integer(size, name, -1, 2**63 - 1), MAX_POSITION)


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
    q: Array,
    precision: str,
    page_size: int,
    *,
    scale: float | None,
    softcap: float,
    left: int,
    right: int,
    sinks: object,
    mask: Array | None = None,
    scores: str | None = None,
) -> Options:
    """The heads are q's second axis, in both of its layouts."""
    cap = _real(softcap, "softcap")
    if not 0 <= cap <= MAX_SOFTCAP:
        raise ValueError(f"softcap must be between 0 and 2^30, not {softcap}")
    left, right = window(left, "left_window_size"), window(right, "right_window_size")
    present = right == 0, left >= 0 or right > 0, mask is not None, cap > 0, sinks is not None, scores is not None
    return Options(
        inverse_root(q.shape[-1]) if scale is None else _real(scale, "scale"),
        abs(cap),
        left,
        right,
        None if sinks is None else _sinks(sinks, q.shape[1]),
        mask,
        scores,
        _scalar_sites(tier, q.dtype, precision, q.shape[-1], page_size, present),
    )


@lru_cache(maxsize=1024)
def _scalar_sites(
    tier: Tier, dtype: np.dtype, precision: str, head_dim: int, page_size: int, present: tuple[bool, ...]
) -> frozenset[str]:
    """Whether a float mask is a bias is a matter of its values, which the kernel's own guard sees row by row."""
    names = ("causal", "window", "mask", "softcap", "sinks", "scores")
    kinds = frozenset(name for name, there in zip(names, present, strict=True) if there)
    return frozenset(tier.refusals(Request(dtype.name, precision, head_dim, page_size, kinds)))


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k and v")

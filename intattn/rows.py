"""The five row sites as kernels, for runtimes that bring their own layer loop. docs/attention-rowsites/ has each.

Every kernel takes leading batch axes, which broadcast between its arguments. The scales of a batch are an object
array of `Scale` with the batch's shape; one `Scale` serves for all rows.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import floats, tiers
from .backend import SITES, Array, Rows
from .checks import exact, integer
from .fixed import MAX_SCALE_EXPONENT, Scale

__all__ = [
    "Row",
    "Scale",
    "counters",
    "prob_v_row",
    "requant_row",
    "residual_row",
    "rmsnorm_row",
    "score_row",
    "softmax_row",
    "swiglu_row",
]

MAX_WIDTH = 2**16  # of a score's or a value's channels, and of a row under RMSNorm: their sums must fit int64
MAX_LENGTH = 2**24


def _typed(value: Any, name: str, rank: int, *dtypes: type) -> Array:
    array = floats.as_array(value, name)
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(np.dtype(dtype).name for dtype in dtypes)}, not {array.dtype}")
    if array.ndim < rank:
        raise ValueError(f"{name} must have at least {rank} axes, not shape {array.shape}")
    return array


def _pairs(scale: Any, batch: tuple[int, ...], name: str) -> Array:
    """int32 [*batch, 2]"""
    scales = np.asarray(scale, object)
    if not all(isinstance(one, Scale) for one in scales.flat):
        raise TypeError(f"{name} must be a Scale, or an array of them for a batch, not {scale!r:.60}")
    pairs = np.array([(one.mantissa, one.exponent) for one in scales.flat], np.int32).reshape(*scales.shape, 2)
    try:
        return np.broadcast_to(pairs, (*batch, 2))
    except ValueError:
        raise ValueError(f"{name} has shape {scales.shape}, which does not fit a batch of shape {batch}") from None


def _scales(pairs: Array, batch: tuple[int, ...]) -> Any:
    return np.array([Scale(*pair) for pair in pairs.reshape(-1, 2).tolist()], object).reshape(batch)[()]


@dataclass(frozen=True, eq=False)
class Row:
    """The real numbers codes * scale. Codes are int8 or int32 (int64 only for `requant_row`), [..., width]."""

    codes: Array
    scale: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "codes", _typed(self.codes, "codes", 1, np.int8, np.int32, np.int64))
        integer(self.codes.shape[-1], "the width of codes", 1, MAX_LENGTH)
        _pairs(self.scale, self.codes.shape[:-1], "scale")

    @classmethod
    def from_floats(cls, x: Any, *, dtype: Any = np.int32) -> "Row":
        """int32: rounded to the finest power-of-two grid on which the row is below 2^30. int8: that, requantised."""
        if np.dtype(dtype) not in (np.int8, np.int32):
            raise TypeError(f"dtype must be int8 or int32, not {np.dtype(dtype)}")
        x = floats.as_floats(x, "x")
        if x.ndim == 0:
            raise ValueError("x must have at least 1 axis")
        codes, exponents, finite = floats.to_codes(x)
        if not finite.all():
            raise ValueError("x holds NaN or infinity")
        row = cls(codes, _scales(np.stack([np.full_like(exponents, 2**30), exponents - 30], axis=-1), x.shape[:-1]))
        return requant_row(row) if np.dtype(dtype) == np.int8 else row

    def to_floats(self, *, dtype: Any = np.float64) -> Array:
        """codes * scale, rounded once with ties away from zero, and saturated at the largest finite number."""
        if not floats.is_float(np.dtype(dtype)):
            raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, not {np.dtype(dtype)}")
        pairs = _pairs(self.scale, self.codes.shape[:-1], "scale").astype(np.int64)
        mantissas, exponents = pairs[..., :1], pairs[..., 1:]
        if self.codes.dtype != np.int64:
            return floats.from_fixed(self.codes * mantissas, exponents, np.dtype(dtype))
        # The product may have 94 bits. Cutting it to 62 leaves the bit that decides the rounding as it was.
        sizes = np.abs(self.codes.astype(object)) * mantissas
        cut = np.maximum(np.frompyfunc(int.bit_length, 1, 1)(sizes) - 62, 0)
        values = (sizes >> cut).astype(np.int64) * np.sign(self.codes)
        return floats.from_fixed(values, exponents + cut.astype(np.int64), np.dtype(dtype))


def _batch(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batch axes do not broadcast: {listed}") from None


def _flat(array: Array, batch: tuple[int, ...], rank: int) -> Array:
    """Contiguous, with one batch axis before the last `rank`."""
    tail = array.shape[array.ndim - rank :]
    whole = array if array.shape == batch + tail else np.broadcast_to(array, batch + tail)
    return np.require(whole, requirements=["C", "A"]).reshape(math.prod(batch), *tail)


def _matrix(value: Any, name: str) -> tuple[Array, int, int]:
    array = _typed(value, name, 2, np.int8)
    length = integer(array.shape[-2], f"the length of {name}", 0, MAX_LENGTH)
    return array, length, integer(array.shape[-1], f"the channels of {name} (so that sums fit int64)", 1, MAX_WIDTH)


def score_row(q: Any, keys: Any, ratios: Any, *, tier: str | None = None) -> Array:
    """S5: rnd(sum(q * keys[j] * ratios) / 2^31) for each key. int8[D], int8[T, D], int64[D] -> int64[T]."""
    kernels, (keys, length, dim) = tiers.backend(tier), _matrix(keys, "keys")
    q, ratios = _typed(q, "q", 1, np.int8), _typed(ratios, "ratios", 1, np.int64)
    for name, array in (("q", q), ("ratios", ratios)):
        if array.shape[-1] != dim:
            raise ValueError(f"{name} has {array.shape[-1]} channels, but keys have {dim}")
    batch = _batch(q=q.shape[:-1], keys=keys.shape[:-2], ratios=ratios.shape[:-1])
    if 0 in batch:
        return np.zeros((*batch, length), np.int64)
    return kernels.score_rows(_flat(q, batch, 1), _flat(keys, batch, 2), _flat(ratios, batch, 1)).reshape(
        *batch, length
    )


def softmax_row(scores: Any, scale: Any, *, tier: str | None = None) -> tuple[Array, Any]:
    """S4: int32 weights and their sum, with weights / sum = softmax(scores * scale). Scores are int64[T]."""
    kernels, scores = tiers.backend(tier), _typed(scores, "scores", 1, np.int64)
    integer(scores.shape[-1], "the length of scores", 1, MAX_LENGTH)
    batch = scores.shape[:-1]
    scales = _flat(_pairs(scale, batch, "scale"), batch, 1)
    if 0 in batch:
        return np.zeros(scores.shape, np.int32), np.zeros(batch, np.int64)
    weights, sums = kernels.softmax_rows(_flat(scores, batch, 1), scales)
    return weights.reshape(scores.shape), sums.reshape(batch) if batch else int(sums[0])


def prob_v_row(p: Any, values: Any, *, tier: str | None = None) -> Array:
    """S2: sum(p[j] * values[j]), exactly. int32[T] (not negative), int8[T, D] -> int64[D]."""
    kernels, (values, length, dim) = tiers.backend(tier), _matrix(values, "values")
    p = _typed(p, "p", 1, np.int32)
    if p.shape[-1] != length:
        raise ValueError(f"p has {p.shape[-1]} weights, but values have {length} rows")
    if p.min(initial=0) < 0:
        raise ValueError("p holds a negative weight")
    batch = _batch(p=p.shape[:-1], values=values.shape[:-2])
    if 0 in batch:
        return np.zeros((*batch, dim), np.int64)
    return kernels.prob_v_rows(_flat(p, batch, 1), _flat(values, batch, 2)).reshape(*batch, dim)


def _apply(kernel: Any, dtype: type, operands: dict[str, Row], *settings: object) -> Row:
    for name, row in operands.items():
        if not isinstance(row, Row):
            raise TypeError(f"{name} must be a Row, not {type(row).__name__}")
        if dtype is np.int32 and row.codes.dtype == np.int64:
            raise TypeError(f"{name} must have int8 or int32 codes, not int64: pass it through requant_row first")
    widths = {name: row.codes.shape[-1] for name, row in operands.items()}
    if len(set(widths.values())) > 1:
        raise ValueError("the rows differ in width: " + ", ".join(f"{name} {width}" for name, width in widths.items()))
    batch = _batch(**{name: row.codes.shape[:-1] for name, row in operands.items()})
    shape = (*batch, max(widths.values()))
    if 0 in batch:
        return Row(np.zeros(shape, dtype), np.empty(batch, object))
    flat = [Rows(_flat(x.codes, batch, 1), _flat(_pairs(x.scale, batch, "scale"), batch, 1)) for x in operands.values()]
    codes, scales = kernel(*flat, *settings)
    if np.abs(scales[:, 1]).max() > MAX_SCALE_EXPONENT:  # the C tiers refuse this themselves
        raise ValueError(f"the result from {' and '.join(operands)} has a scale whose exponent is out of range")
    return Row(codes.reshape(shape), _scales(scales, batch))


def requant_row(x: Row, *, tier: str | None = None) -> Row:
    """S3: the int8 row with codes rnd(127 * x / max|x|)."""
    return _apply(tiers.backend(tier).requant_rows, np.int8, {"x": x})


def rmsnorm_row(x: Row, gain: Row, eps: float | Scale, *, tier: str | None = None) -> Row:
    """S1: x / sqrt(mean(x^2) + eps) * gain, as an int32 row."""
    epsilon = eps.as_fraction() if isinstance(eps, Scale) else exact(eps, "eps")
    if epsilon < 0:
        raise ValueError(f"eps must not be negative, not {eps}")
    if epsilon and not (epsilon < 2**MAX_SCALE_EXPONENT and epsilon * 2 ** (MAX_SCALE_EXPONENT - 30) >= 1):
        raise ValueError(f"eps must be 0, or from 2^{30 - MAX_SCALE_EXPONENT} to below 2^{MAX_SCALE_EXPONENT}")
    if isinstance(x, Row):
        integer(x.codes.shape[-1], "the width of x (so that its squares sum within int64)", 1, MAX_WIDTH)
    return _apply(tiers.backend(tier).rmsnorm_rows, np.int32, {"x": x, "gain": gain}, epsilon)


def swiglu_row(gate: Row, up: Row, *, tier: str | None = None) -> Row:
    """S1: gate * sigmoid(gate) * up, as an int32 row."""
    return _apply(tiers.backend(tier).swiglu_rows, np.int32, {"gate": gate, "up": up})


def residual_row(a: Row, b: Row, *, tier: str | None = None) -> Row:
    """S1: a + b on one grid, as an int32 row."""
    return _apply(tiers.backend(tier).residual_rows, np.int32, {"a": a, "b": b})


def counters() -> dict[str, dict[str, dict[str, int]]]:
    """counters()[site][tier] is {"taken": rows, "skipped": rows} since the process began, the engine's included."""
    result: dict[str, dict[str, dict[str, int]]] = {site: {} for site in SITES}
    for tier in tiers.available_tiers():
        for site, (taken, skipped) in zip(SITES, tiers.backend(tier).counters().tolist(), strict=True):
            result[site][tier] = {"taken": taken, "skipped": skipped}
    return result

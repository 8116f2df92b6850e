"""The edge: floats in and out, by integer operations on their bit patterns."""

from fractions import Fraction
from functools import cache

import numpy as np

# Bits of the stored fraction and of the exponent.
_FORMATS = {"float32": (23, 8), "float16": (10, 5), "bfloat16": (7, 8), "float64": (52, 11)}
Q24_LIMIT = 1 << 61
_POWERS = 1 << np.arange(63, dtype=np.int64)


@cache
def name_of(dtype: np.dtype) -> str:
    """numpy works the name out anew each time, which takes microseconds."""
    return dtype.name


@cache
def is_float(dtype: np.dtype) -> bool:
    return name_of(dtype) in _FORMATS and dtype.isnative


@cache
def bfloat16() -> np.dtype:
    """Only on demand: importing ml_dtypes can take over a second."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def dtypes() -> list[np.dtype]:
    return [bfloat16() if name == "bfloat16" else np.dtype(name) for name in _FORMATS]


def as_array(value: object, name: str) -> np.ndarray:
    """A numpy array in native byte order, from numpy, DLPack or nested lists."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        from .dlpack import import_bfloat16

        imported = import_bfloat16(value)
        if imported is None:
            raise TypeError(f"{name} cannot be read through DLPack: {error}") from None
        return imported.view(bfloat16())


def as_floats(value: object, name: str) -> np.ndarray:
    if type(value) is np.ndarray and is_float(value.dtype):
        return value
    array = as_array(value, name)
    if not is_float(array.dtype):
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {array.dtype}")
    return array


def as_integers(value: object, name: str) -> np.ndarray:
    """Indices or lengths as int64."""
    array = as_array(value, name)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.size and array.dtype == np.uint64 and array.max() >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is past int64")
    return array.astype(np.int64, order="C", copy=False)


def readable(array: np.ndarray) -> np.ndarray:
    """The array with an aligned, contiguous last axis, as C reads it; other strides are free."""
    flags = array.flags
    if flags.aligned and (flags.c_contiguous or array.strides[-1] == array.itemsize or array.shape[-1] <= 1):
        return array
    return np.array(array, order="C")


def check_biases(mask: np.ndarray | None) -> None:
    if mask is not None and mask.dtype.kind != "b" and not mask.max(initial=0) < np.inf:
        raise ValueError("attn_mask holds NaN or +inf") from None


def bit_lengths(magnitudes: np.ndarray) -> np.ndarray:
    return _POWERS.searchsorted(magnitudes, side="right").astype(np.int64, copy=False)


def rnd_shift(magnitudes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """rnd(magnitudes / 2^shifts), elementwise; a negative shift multiplies."""
    right = ((magnitudes >> np.clip(shifts - 1, 0, 63)) + 1) >> 1
    return np.where(shifts > 0, right, magnitudes << np.clip(-shifts, 0, 63))


def _decode(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Signs (+-1), significands and exponents, and which elements are finite."""
    fraction_bits, exponent_bits = _FORMATS[name_of(x.dtype)]
    bits = x.view(f"i{x.itemsize}").astype(np.int64)
    field = bits >> fraction_bits & (1 << exponent_bits) - 1
    significands = bits & (1 << fraction_bits) - 1 | (field > 0).astype(np.int64) << fraction_bits
    exponents = np.maximum(field, 1) - (1 << exponent_bits - 1) + 1 - fraction_bits
    return bits >> 63 | 1, significands, exponents, field != (1 << exponent_bits) - 1


def to_codes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row as int32 codes of 30 bits times 2^exponent; and which rows are finite (the others read as zeros)."""
    signs, significands, exponents, finite = _decode(x)
    finite_rows = np.asarray(finite.all(axis=-1))
    significands = significands * finite_rows[..., None]
    nothing = -(1 << 20)
    tops = np.where(significands > 0, bit_lengths(significands) + exponents, nothing)
    top = tops.max(axis=-1, keepdims=True, initial=nothing)
    grid = np.where(top == nothing, 0, top) - 30
    return (signs * rnd_shift(significands, grid - exponents)).astype(np.int32), grid[..., 0], finite_rows


def to_q24(x: np.ndarray) -> np.ndarray:
    """rnd(x * 2^24) as int64, saturated at 2^61."""
    signs, significands, exponents, finite = _decode(x)
    huge = ~finite | (bit_lengths(significands) + exponents + 24 > 61)
    return signs * np.where(huge, Q24_LIMIT, rnd_shift(significands, -24 - exponents))


def truncated(x: np.ndarray, grid: int) -> np.ndarray:
    """x / 2^grid as int64, rounded toward zero and saturated at 2^61."""
    signs, significands, exponents, finite = _decode(x)
    huge = ~finite | (significands > 0) & (bit_lengths(significands) + exponents - grid > 61)
    sizes = significands >> np.clip(grid - exponents, 0, 63) << np.clip(exponents - grid, 0, 63)
    return np.asarray(signs * np.where(huge, Q24_LIMIT, sizes))


def from_fixed(values: np.ndarray, exponents: np.ndarray | int, dtype: np.dtype) -> np.ndarray:
    """values * 2^exponents rounded by `rnd`, saturated at the largest finite number."""
    fraction_bits, exponent_bits = _FORMATS[name_of(dtype)]
    bias, infinite = (1 << exponent_bits - 1) - 1, (1 << exponent_bits) - 1
    magnitudes = np.abs(values.astype(np.int64))
    field = np.clip(bit_lengths(magnitudes) + exponents + bias - 1, 1, infinite)
    significands = rnd_shift(magnitudes, field - bias - fraction_bits - exponents)
    largest = (infinite << fraction_bits) - 1
    # The significand's leading bit, or its carry, completes the exponent field.
    bits = np.where(field == infinite, largest, np.minimum(((field - 1) << fraction_bits) + significands, largest))
    signed = np.where(magnitudes == 0, 0, bits) | (values < 0).astype(np.int64) << (fraction_bits + exponent_bits)
    return signed.astype(f"i{dtype.itemsize}").view(dtype)


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Finite floats in another format, as `from_fixed` rounds them."""
    signs, significands, exponents, _ = _decode(x)
    return from_fixed(signs * significands, exponents, dtype)


def to_fractions(x: np.ndarray, name: str) -> list[Fraction]:
    signs, significands, exponents, finite = _decode(x)
    if not finite.all():
        raise ValueError(f"{name} holds NaN or infinity")
    pairs = zip((signs * significands).tolist(), exponents.tolist(), strict=True)
    return [Fraction(n << e) if e >= 0 else Fraction(n, 1 << -e) for n, e in pairs]

"""Rounding, scales and the generated tables, in Python's own integers."""

import decimal
import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from .checks import exact, integer

ARITHMETIC_VERSION = 1
MAX_SCALE_EXPONENT = 4096

_DECIMAL = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN)
_PI = Fraction("3.14159265358979323846264338327950288")


def rnd(value: Fraction) -> int:
    """The nearest integer, ties away from zero."""
    magnitude = (2 * abs(value.numerator) + value.denominator) // (2 * value.denominator)
    return magnitude if value >= 0 else -magnitude


@dataclass(frozen=True)
class Scale:
    """The positive number mantissa * 2^exponent, with the mantissa in [2^30, 2^31)."""

    mantissa: int
    exponent: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "mantissa", integer(self.mantissa, "mantissa", 2**30, 2**31 - 1))
        limit = MAX_SCALE_EXPONENT
        object.__setattr__(self, "exponent", integer(self.exponent, "exponent", -limit, limit))

    @classmethod
    def from_float(cls, value: float | Fraction) -> "Scale":
        """The nearest scale to a positive number."""
        ratio = exact(value, "value")
        if ratio <= 0:
            raise ValueError(f"a scale must be positive, not {value}")
        exponent = ratio.numerator.bit_length() - ratio.denominator.bit_length() - 31
        if ratio >= Fraction(2) ** (exponent + 31):
            exponent += 1
        mantissa = rnd(ratio / Fraction(2) ** exponent)
        return cls(2**30, exponent + 1) if mantissa == 2**31 else cls(mantissa, exponent)

    def as_fraction(self) -> Fraction:
        return self.mantissa * Fraction(2) ** self.exponent

    def __float__(self) -> float:
        return math.ldexp(self.mantissa, self.exponent)


def scale_pair(value: float | Fraction) -> tuple[int, int]:
    """The nearest scale as (mantissa, exponent), the mantissa carrying the sign; zero gives (0, 0)."""
    if value == 0:
        return 0, 0
    scale = Scale.from_float(abs(Fraction(value)))
    return scale.mantissa if value > 0 else -scale.mantissa, scale.exponent


def square_root(value: Fraction) -> Fraction:
    """The root, rounded down to far more bits than a scale keeps."""
    return Fraction(math.isqrt((value.numerator * value.denominator) << 256), value.denominator << 128)


def _decimal(value: Fraction) -> decimal.Decimal:
    return _DECIMAL.divide(value.numerator, value.denominator)


def exp(value: Fraction) -> Fraction:
    return Fraction(_DECIMAL.exp(_decimal(value)))


def log(value: Fraction) -> Fraction:
    return Fraction(_DECIMAL.ln(_decimal(value)))


LN2 = log(Fraction(2))
LOG2E_Q30 = rnd(2**30 / LN2)
LN2_Q31 = rnd(2**31 * LN2)
# How far 2^-x falls over one step of the table below, as a Q16 share of the entry.
EXP_DROP_Q16 = rnd(2**16 * (1 - exp(-LN2 / 16)))

# Magnitudes c of c0 - t(c1 + t(c2 - t(c3 + t c4))), whose eighth power is the normal distribution's tail at 8t. The
# first is Q16 and the others Q14. They are fitted to GELU's error, with the roundings of 16-bit lanes.
GELU_ROOT = (60076, 11728, 37723, 22071, 35002)
GELU_REACH = 5 << 13  # in Q13; the tail is 0 from here on

# A fast model's activations are max(x, 0) - |x| * tail(|x|). For each: the tail is 0 from 2^reach on, and below that
# the eighth power of a polynomial in 1 - 2|x| / 2^reach. Its coefficients are Q15, the constant first, fitted to the
# activation's largest error.
TAIL_CURVES = {
    "silu": (4, (11994, 13393, 576, 7324, 5511, -8748)),
    "gelu_tanh": (2, (20422, 12278, -1576, -1077)),
    "gelu": (2, (20433, 12177, -1397, -1167)),
}
# A line within 9% of 1 / sqrt(x) from 1 to 4, in Q30.
INVERSE_ROOT_START, INVERSE_ROOT_SLOPE = 273 << 22, 39 << 22

# For the fast precision. 2^-f is near 1 - f(c1 - f c2), in units of 1 / 65280, which is a byte's 255 in Q8.
BYTE_EXP = (65280, 43731, 11091)
HALF_LOG2E_Q15 = rnd(2**14 / LN2)


@cache
def byte_exp_table() -> tuple[int, ...]:
    """At f = i / 64, rounded as 16-bit lanes do it, so that a tier may compute it or look it up."""
    one, slope, bend = BYTE_EXP
    return tuple(one - (i * (slope - (i * bend >> 6)) >> 6) for i in range(64))


@cache
def dither_table() -> tuple[int, ...]:
    """What a small weight gains before it is cut to a byte, by its place. Golden-ratio steps cover 32 to 223."""
    return tuple(32 + ((40503 * i + 32768) % 65536 * 192 >> 16) for i in range(64))


@cache
def step_logs() -> tuple[int, ...]:
    """64 log2(m / 8) for m from 8 to 15, rounded up."""
    return tuple((m**64 - 1).bit_length() - 192 for m in range(8, 16))


@cache
def step_reciprocals() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """8 / m in Q15, rounded down: for keys, and for values, whose m is what its logarithm says."""
    return tuple(2**18 // m for m in range(8, 16)), tuple(int(2**15 * exp(-LN2 * i / 64)) for i in step_logs())


@cache
def exp_table() -> tuple[int, ...]:
    """2^(-i/16) in Q14. Sixteen entries fit a register look-up."""
    return tuple(rnd(2**14 * exp(-LN2 * i / 16)) for i in range(16))


@cache
def exp_polynomial() -> tuple[int, ...]:
    """Q30 magnitudes c, with 2^-f = c0 - f(c1 - f(c2 - ...)) at six near-Chebyshev points of [0, 1]."""
    nodes = [Fraction(n, 20) for n in (0, 2, 7, 13, 18, 20)]
    total = [Fraction(0)] * len(nodes)
    for node in nodes:
        term = [exp(-LN2 * node)]
        for other in nodes:
            if other != node:
                raised, kept = [Fraction(0), *term], [*term, Fraction(0)]
                term = [(a - other * b) / (node - other) for a, b in zip(raised, kept, strict=True)]
        total = [a + b for a, b in zip(total, term, strict=True)]
    return tuple(rnd(2**30 * abs(c)) for c in total)


@cache
def gate_table(activation: str) -> tuple[int, ...]:
    """The share of an input -i/32 that the activation lets through, in Q16, for i up to 513."""
    slope = 2 * square_root(2 / _PI)

    def logit(x: Fraction) -> Fraction:
        return x if activation == "silu" else slope * (x + Fraction(44715, 10**6) * x**3)

    return tuple(rnd(2**16 / (1 + exp(logit(Fraction(i, 32))))) for i in range(514))


@cache
def softcap_table() -> tuple[int, ...]:
    """1 - tanh(x) / x at x = i/64 in Q30, to just past 12. This form keeps small scores exact under any cap."""

    def loss(x: Fraction) -> Fraction:
        growth = exp(2 * x)
        return 1 - (growth - 1) / (growth + 1) / x

    return (0, *(rnd(2**30 * loss(Fraction(i, 64))) for i in range(1, 771)))


@cache
def rotation_signs() -> tuple[int, ...]:
    """128 signs, 64 for each round of the rotation: the first bits of a hash, a set bit meaning -1."""
    bits = int.from_bytes(hashlib.sha256(b"intattn rotation signs").digest(), "little")
    return tuple(1 - 2 * (bits >> i & 1) for i in range(128))

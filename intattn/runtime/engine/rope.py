"""Rotary position tables in integers, the same on every machine. docs/arithmetic-rope.md specifies the bits."""

from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, ROUND_HALF_UP, Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ...checks import integer
from ..architectures.config import Rope

ROPE_BITS = 30  # table entries are Q30

# Every field is given, since the omitted ones would come from decimal.DefaultContext, which callers may change.
_CONTEXT = Context(prec=50, rounding=ROUND_HALF_EVEN, Emin=-9999, Emax=9999, capitals=1, clamp=0, flags=[], traps=[])
_TURN = Decimal("6.2831853071795864769252867665590057683943387987502")  # 2 pi
_HALF_PI_Q30 = 1686629713
_CHUNK = 128  # positions computed and cached together
_exact = Decimal.from_float


@lru_cache(maxsize=16)
def frequencies(rope: Rope, head_dim: int) -> list[int]:
    """Each channel pair's angle per position, in units of 2^-64 turn."""
    with localcontext(_CONTEXT):
        log_theta = _exact(rope.theta).ln()
        pairs = 0 if rope.kind == "none" else rope.pairs or head_dim // 2
        channels = 2 * rope.leading_pairs or head_dim
        turns = [(log_theta * (-2 * pair) / channels).exp() / _TURN for pair in range(pairs)]
        if rope.kind == "longrope":
            scaled = [turn / _exact(factor) for turn, factor in zip(turns, rope.factors, strict=True)]
        else:
            shares = zip(turns, _slowed_shares(rope, turns), strict=True)
            scaled = [turn * (1 - share + share / _exact(rope.factor)) for turn, share in shares]
        return [int((turn * 2**64).to_integral_value(ROUND_HALF_UP)) for turn in scaled] + [0] * (head_dim // 2 - pairs)


def _slowed_shares(rope: Rope, turns: list[Decimal]) -> list[Decimal]:
    """For each pair, how far its frequency moves towards frequency / factor, from 0 to 1."""
    slow, fast = _exact(rope.slow_turns), _exact(rope.fast_turns)
    if rope.kind == "llama3":
        return [_ramp(fast - turn * rope.original_context, fast - slow) for turn in turns]
    if rope.kind == "yarn":
        pairs, log_theta = len(turns), _exact(rope.theta).ln()
        first, last = ((rope.original_context / (count * _TURN)).ln() * pairs / log_theta for count in (fast, slow))
        if rope.truncate:
            first, last = first.to_integral_value(ROUND_FLOOR), last.to_integral_value(ROUND_CEILING)
        first, last = max(first, Decimal(0)), min(last, Decimal(2 * pairs - 1))
        return [_ramp(pair - first, last - first) for pair in range(pairs)]
    return [Decimal(rope.kind in ("linear", "proportional"))] * len(turns)


def _ramp(rise: Decimal, run: Decimal) -> Decimal:
    return min(max(rise / run, Decimal(0)), Decimal(1)) if run else Decimal(rise > 0)


def attention_factor(rope: Rope) -> Fraction:
    """YaRN's or LongRoPE's factor on cos and sin, else 1. Scores take its square, and the table leaves it out."""
    if rope.kind not in ("yarn", "longrope"):
        return Fraction(1)
    if rope.attention_factor:
        return Fraction(rope.attention_factor)
    with localcontext(_CONTEXT):
        if rope.kind == "longrope":
            return Fraction((1 + _exact(rope.factor).ln() / Decimal(rope.original_context).ln()).sqrt())
        growth = _exact(rope.factor).ln() / 10
        return Fraction((1 + growth * _exact(rope.mscale)) / (1 + growth * _exact(rope.mscale_all_dim)))


def _shift(x: np.ndarray, bits: int) -> np.ndarray:
    """x / 2^bits to nearest, for x >= 0."""
    return (x + (1 << (bits - 1))) >> bits


def _taylor(square: np.ndarray, last_power: int) -> np.ndarray:
    """In Q31, from x^2: cos x if `last_power` is even, else sin x / x."""
    total = np.full_like(square, 1 << 31)
    for n in range(last_power, 1, -2):
        divisor = (n * (n - 1)) << 31
        total = (1 << 31) - (square * total + divisor // 2) // divisor
    return total


def cos_sin(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q30 cosines and sines of uint64 angles, given in units of 2^-64 turn."""
    quadrant = (angles + np.uint64(1 << 61)) >> np.uint64(62)  # the nearest quarter turn, modulo 4
    rest = (angles - (quadrant << np.uint64(62))).view(np.int64)  # within an eighth of a turn
    x = _shift(_shift(np.abs(rest), 29) * _HALF_PI_Q30, 32)  # Q31 radians; the product is under 2^63
    square = _shift(x * x, 31)
    cos = _shift(_taylor(square, 12), 1)
    sin = _shift(x * _taylor(square, 11), 32) * np.sign(rest)
    turned = quadrant.astype(np.intp)
    return np.choose(turned, [cos, -sin, -cos, sin]), np.choose(turned, [sin, cos, -sin, -cos])


@lru_cache(maxsize=128)
def _chunk(packed_frequencies: bytes, index: int) -> np.ndarray:
    positions = np.arange(_CHUNK, dtype=np.uint64) + np.uint64(index * _CHUNK)
    angles = positions[:, None] * np.frombuffer(packed_frequencies, np.uint64)  # wraps: whole turns drop out
    return np.concatenate(cos_sin(angles), axis=1).astype(np.int32)


class RopeTable:
    """Cosines and sines by position, computed on first use. Threads may share one."""

    def __init__(self, rope: Rope, head_dim: int) -> None:
        if integer(head_dim, "head_dim", 2, 512) % 2:
            raise ValueError(f"head_dim must be even, not {head_dim}")
        self.head_dim = head_dim
        self._frequencies = np.array(frequencies(rope, head_dim), np.uint64).tobytes()  # bytes key the cache cheaply

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """A new int32 [len(positions), head_dim] in Q30: cosines in the first half, sines in the second."""
        positions = np.asarray(positions)
        if positions.ndim != 1 or positions.dtype.kind not in "iu":
            raise TypeError(f"positions must be a 1-D integer array, not {positions.ndim}-D {positions.dtype}")
        indices, rows = np.divmod(positions.astype(np.int64, copy=False), _CHUNK)
        table = np.empty((len(positions), self.head_dim), np.int32)
        for index in set(indices.tolist()):
            chosen = indices == index
            table[chosen] = self._rows_of_chunk(index)[rows[chosen]]
        return table

    def run(self, start: int, end: int) -> np.ndarray:
        """The rows of the positions from start up to end, which may be a view of the cache."""
        index, row = divmod(start, _CHUNK)
        within = row + end - start <= _CHUNK
        return self._rows_of_chunk(index)[row : row + end - start] if within else self.rows(np.arange(start, end))

    def _rows_of_chunk(self, index: int) -> np.ndarray:
        if index < 0:
            raise ValueError("positions must not be negative")
        return _chunk(self._frequencies, index)

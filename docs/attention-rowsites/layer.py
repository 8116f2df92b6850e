"""A whole int8 transformer layer with QK-norm at Qwen3-0.6B's width, from `intattn.rows` and integer glue alone.

python layer.py          prints the output's digest, and how many rows took each fast path
python layer.py --pin    rewrites golden/example-layer.json from the numba tier
"""

import argparse
import hashlib
import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np

from intattn import rows
from intattn.fixed import ARITHMETIC_VERSION
from intattn.rows import Row, Scale

TOKENS, HIDDEN, MLP, HEADS, KV_HEADS, DIM = 6, 1024, 3072, 16, 8, 128
EPS = Fraction(1, 10**6)
SCORE_SCALE = Fraction(2**32, math.isqrt(DIM << 64))
BLOCK = 512  # the most channels that S5's fast path takes
PIN = Path(__file__).resolve().parents[2] / "golden" / "example-layer.json"


def noise(name: str, *shape: int) -> np.ndarray:
    """Even int8 noise, whose root mean square is 74."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8).reshape(shape)


def matrix(name: str, outputs: int, inputs: int) -> Row:
    return Row(noise(name, outputs, inputs), Scale.from_float(Fraction(1, 74 * math.isqrt(inputs))))


def gain(name: str, width: int) -> Row:
    return Row(noise(name, width).astype(np.int32) + 256, Scale.from_float(Fraction(1, 256)))


def turns(position: int) -> np.ndarray:
    """RoPE's cosines and sines in Q30. Pair d turns by the angle of (n + i)^2 a token, with n = 2 + d^2."""
    table = []
    for n in (2 + d * d for d in range(DIM // 2)):
        cos, sin = 2**30, 0
        for _ in range(2 * position):
            cos, sin = cos * n - sin, sin * n + cos
        table.append((cos // (n * n + 1) ** position, sin // (n * n + 1) ** position))
    return np.array(table).T


INPUT = Row(noise("input", TOKENS, HIDDEN), Scale.from_float(Fraction(1, 74)))
SHAPES = {"q": (HEADS * DIM, HIDDEN), "k": (KV_HEADS * DIM, HIDDEN), "v": (KV_HEADS * DIM, HIDDEN)}
SHAPES |= {"out": (HIDDEN, HEADS * DIM), "gate": (MLP, HIDDEN), "up": (MLP, HIDDEN), "down": (HIDDEN, MLP)}
WEIGHTS = {name: matrix(name, *shape) for name, shape in SHAPES.items()}
GAINS = {name: gain(name, width) for name, width in (("attention", HIDDEN), ("mlp", HIDDEN), ("q norm", DIM))}
# The key norm's gains stay out of the int8 keys and go to S5 as Q31 ratios. The two channels of a pair share one.
RATIOS = np.tile(gain("k norm", DIM // 2).codes.astype(np.int64) << 23, 2)
UNIT_GAIN = Row(np.ones(DIM, np.int8), Scale.from_float(1))


def fixed_point(codes: np.ndarray, units: np.ndarray, bits: int) -> np.ndarray:
    """floor(codes * units * 2^bits): brings numbers of different scales, given as fractions, onto one grid."""
    return (codes.astype(object) * units * 2**bits // 1).astype(np.int64)


def units(scales: np.ndarray) -> np.ndarray:
    return np.frompyfunc(Scale.as_fraction, 1, 1)(scales)


class Layer:
    """Takes one token at a time, and keeps its keys and values."""

    def __init__(self, tier: str | None) -> None:
        self.tier = tier
        self.keys: list[Row] = []
        self.values: list[Row] = []

    def __call__(self, x: Row) -> Row:
        normed = self.norm(x, GAINS["attention"])
        q, k, v = (self.linear(normed, name) for name in "qkv")
        q, k, v = (Row(row.codes.reshape(-1, DIM), row.scale) for row in (q, k, v))
        turn = turns(len(self.keys))
        self.keys.append(self.norm_and_turn(k, UNIT_GAIN, turn))
        self.values.append(self.narrow(v))
        x = self.add(x, self.linear(self.attend(self.norm_and_turn(q, GAINS["q norm"], turn)), "out"))
        normed = self.norm(x, GAINS["mlp"])
        gate, up = (self.narrow(self.linear(normed, name)) for name in ("gate", "up"))
        return self.add(x, self.linear(self.narrow(rows.swiglu_row(gate, up, tier=self.tier)), "down"))

    def narrow(self, x: Row) -> Row:
        return rows.requant_row(x, tier=self.tier)

    def norm(self, x: Row, gains: Row) -> Row:
        return self.narrow(rows.rmsnorm_row(x, gains, EPS, tier=self.tier))

    def add(self, x: Row, branch: Row) -> Row:
        return self.narrow(rows.residual_row(x, self.narrow(branch), tier=self.tier))

    def linear(self, x: Row, name: str) -> Row:
        """With ratios of 1, S5 is a plain matrix product."""
        weights = WEIGHTS[name]
        blocks = weights.codes.reshape(len(weights.codes), -1, BLOCK).swapaxes(0, 1)
        sums = rows.score_row(x.codes.reshape(-1, BLOCK), blocks, np.full(BLOCK, 2**31), tier=self.tier).sum(axis=0)
        return Row(sums.astype(np.int32), Scale.from_float(x.scale.as_fraction() * weights.scale.as_fraction()))

    def norm_and_turn(self, heads: Row, gains: Row, turn: np.ndarray) -> Row:
        normed = rows.rmsnorm_row(heads, gains, EPS, tier=self.tier)
        (low, high), (cos, sin) = np.split(normed.codes, 2, axis=1), turn
        return self.narrow(Row(np.hstack([low * cos - high * sin, high * cos + low * sin]) >> 30, normed.scale))

    def attend(self, q: Row) -> Row:
        """Arrays are [KV heads, queries of a group, ...]. Each key and value keeps its own scale."""
        keys, values = (np.stack([row.codes for row in cache], axis=1)[:, None] for cache in (self.keys, self.values))
        key_units, value_units = (
            units(np.stack([row.scale for row in cache], axis=1))[:, None] for cache in (self.keys, self.values)
        )
        scores = rows.score_row(q.codes.reshape(KV_HEADS, -1, DIM), keys, RATIOS, tier=self.tier)
        nats = fixed_point(scores, units(q.scale).reshape(KV_HEADS, -1, 1) * key_units * SCORE_SCALE, 16)
        weights, totals = rows.softmax_row(nats, Scale(2**30, -46), tier=self.tier)
        sums = rows.prob_v_row(fixed_point(weights, value_units, 12).astype(np.int32), values, tier=self.tier)
        return self.narrow(Row(((sums << 12) // totals[..., None]).ravel(), Scale(2**30, -54)))


def run(tier: str | None = None) -> list[Row]:
    layer = Layer(tier)
    return [layer(Row(codes, INPUT.scale)) for codes in INPUT.codes]


def digest(output: list[Row]) -> str:
    numbers = [[row.codes.tolist(), row.scale.mantissa, row.scale.exponent] for row in output]
    return hashlib.sha256(json.dumps(numbers).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pin", action="store_true", help="rewrite the pinned digest")
    pin = parser.parse_args().pin
    sha256 = digest(run("numba" if pin else None))
    if pin:
        PIN.write_text(json.dumps({"arithmetic_version": ARITHMETIC_VERSION, "sha256": sha256}, indent=2) + "\n")
    print(sha256)
    for site, by_tier in rows.counters().items():
        taken, skipped = (sum(counts[kind] for counts in by_tier.values()) for kind in ("taken", "skipped"))
        print(f"{site}: {taken} of {taken + skipped} rows took the fast path")


if __name__ == "__main__":
    main()

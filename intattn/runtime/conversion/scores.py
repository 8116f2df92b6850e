"""What the weights alone say about the noise of attention's scores."""

import math
from fractions import Fraction

import numpy as np

from ...backend import Array
from ..architectures.config import Config
from ..formats.tensors import Tensors
from .rounding import Reals

RATIO_STEPS = 256  # 8 bits of the largest ratio, so that q * ratio fits one 16-bit piece
INT8_NOISE = Fraction(1, 100)  # of a score, relative to |q| |k| / sqrt(head_dim)
WIDE_ABOVE_NATS = Fraction(1, 20)


def pair_sizes(gains: Reals) -> Reals:
    """RoPE mixes channel d with d + head_dim / 2, so the larger of the two counts for both."""
    half = len(gains) // 2
    return [max(abs(gains[d]), abs(gains[d + half])) for d in range(half)] * 2


def split_gains(q_gains: Reals, k_gains: Reals) -> tuple[Reals, Reals, Array]:
    """Moves the uneven part of both QK-norm gains into Q31 ratios, so that the int8 codes are even.

    The channels of a pair share a ratio. Each product of gains is kept.
    """
    q_sizes, k_sizes = pair_sizes(q_gains), pair_sizes(k_gains)
    products = [q * k for q, k in zip(q_sizes, k_sizes, strict=True)]
    largest = max(products) or 1
    steps = [max(math.ceil(RATIO_STEPS * product / largest), 1) for product in products]
    even_q = [gain * largest / size if size else gain for gain, size in zip(q_gains, q_sizes, strict=True)]
    even_k = [
        gain * size * RATIO_STEPS / (step * largest) for gain, size, step in zip(k_gains, q_sizes, steps, strict=True)
    ]
    return even_q, even_k, np.array(steps, np.int64) * (2**31 // RATIO_STEPS)


def gain_noise(config: Config, q_gains: Reals, k_gains: Reals) -> Fraction:
    """The square of the score noise, in nats, that ratios leave."""
    energy = sum((q * k) ** 2 for q, k in zip(pair_sizes(q_gains), pair_sizes(k_gains), strict=True))
    return energy * INT8_NOISE**2 / Fraction(config.score_divisor)


def channel_energies(qkv: Tensors, gains: Reals) -> Reals:
    """The mean square of each of the product's outputs without its bias, were the normalised input white."""
    codes, row_scales, exponent = qkv.values()
    unit = Fraction(4) ** int(exponent[0]) * sum(gain**2 for gain in gains) / len(gains)
    squares = np.einsum("ij,ij->i", codes, codes, dtype=np.int64).tolist()
    return [n * scale**2 * unit for n, scale in zip(squares, row_scales.tolist(), strict=True)]


def _by_query_head(config: Config, channels: Reals) -> list[tuple[Reals, Reals]]:
    """Each one's channels, and those of its key."""
    heads = [channels[start : start + config.head_dim] for start in range(0, len(channels), config.head_dim)]
    return [(heads[h], heads[config.heads + h * config.kv_heads // config.heads]) for h in range(config.heads)]


def rounding_noise(config: Config, energies: Reals, biases: Reals) -> Fraction:
    """The square of the worst head's score noise from int8 queries and keys, which large biases raise."""
    totals = [energy + bias**2 for energy, bias in zip(energies, biases, strict=True)]
    worst = max(sum(q) * sum(k) for q, k in _by_query_head(config, totals))
    return worst * INT8_NOISE**2 / (config.head_dim * Fraction(config.score_divisor))


def projection_noise(config: Config, energies: Reals, biases: Reals) -> Fraction:
    """The same from the keys' int8 weights, whose errors a query's bias multiplies. Wide attention keeps it."""
    heads = zip(_by_query_head(config, biases), _by_query_head(config, energies), strict=True)
    worst = max(sum(b**2 * e for b, e in zip(q, pair_sizes(k), strict=True)) for (q, _), (_, k) in heads)
    return worst * INT8_NOISE**2 / Fraction(config.score_divisor)

"""Predicts, from a checkpoint alone, where the `int8` format will be far from float32."""

from fractions import Fraction

import numpy as np

from .convert import INT8_NOISE, WIDE_ABOVE_NATS, gains_of
from .weights import WeightSource

MAX_NOISE_GAIN = 16  # of a product's noise power, over what even gains would give. SmolLM2 has up to 3.5
_SAMPLED_ROWS = 256
_READERS = {"attention_norm": "v", "mlp_norm": "up"}  # one matrix after each norm stands for the others


def int8_trouble(source: WeightSource) -> str | None:
    """The first cause of a poor result, if there is one."""
    config = source.config
    for layer in range(config.layers):
        for norm, role in _READERS.items():
            if noise_gain(source, norm, role, layer) > MAX_NOISE_GAIN:
                return f"a few {norm} gains of layer {layer} are far larger than the rest"
        if config.qk_norm and has_uneven_qk_gains(source, layer):
            return f"the QK-norm gains of layer {layer} have large outliers"
    if noise_gain(source, "final_norm", "embedding" if config.tied_head else "head", None) > MAX_NOISE_GAIN:
        return "a few final_norm gains are far larger than the rest"
    return None


def noise_gain(source: WeightSource, norm: str, role: str, layer: int | None) -> float:
    """Rounding noise goes with |inputs|² · |weights|², but the signal only with what each column has of both.

    This decides a warning and no result, so it may use floats.
    """
    weights = source.tensor(role, layer)
    rows = weights[:: -(-len(weights) // _SAMPLED_ROWS)].astype(np.float64)
    columns = np.square(rows).sum(axis=0)
    gains = np.square(source.tensor(norm, layer).astype(np.float64) + source.config.gain_offset)
    signal = float(gains @ columns)
    return float(gains.mean() * columns.sum()) / signal if signal else 1.0


def has_uneven_qk_gains(source: WeightSource, layer: int) -> bool:
    """Whether ratios leave too much score noise. RoPE mixes each pair, so its larger gains count on both sides."""
    config, half = source.config, source.config.head_dim // 2
    q, k = ([abs(gain) for gain in gains_of(source, norm, layer)] for norm in ("q_norm", "k_norm"))
    energy = 2 * sum((max(q[d], q[d + half]) * max(k[d], k[d + half])) ** 2 for d in range(half))
    return energy * INT8_NOISE**2 > WIDE_ABOVE_NATS**2 * Fraction(config.score_divisor)

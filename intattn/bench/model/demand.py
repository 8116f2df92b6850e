"""What a token asks of the machine's two limits, and how near to them it comes."""

from typing import NamedTuple

import numpy as np

from ...backend import StoreShape, padded_width
from ...runtime.architectures.config import Config
from ...runtime.architectures.parts import parts_of
from ..harness.report import Record


class Limits(NamedTuple):
    multiply_adds: float  # a second, on all threads
    bytes_read: float


class Demand(NamedTuple):
    """For one token."""

    linear: float  # multiply-adds
    attention: float
    head: float
    cache_bytes: float


def _product_sizes(config: Config, layer: int) -> list[float]:
    """Each matrix's weights, times the chance that a token meets them. QKV comes first."""
    share = config.active_experts / max(config.experts, 1)
    matrices = (part for part in parts_of(config, layer) if part.kind == "matrix")
    return [
        m.planes * m.rows * padded_width(m.width, 64) * (share if m.name.startswith("experts.") else 1)
        for m in matrices
    ]


def demand(config: Config, depth: int, tokens: int, chunk: int) -> Demand:
    """The mean over `tokens` after `depth`, fed `chunk` at a time with one row of logits each.

    Past its keys and values, the last layer works on those rows alone.
    """
    seen, ends = np.arange(depth, depth + tokens) + 1, -(-tokens // chunk) / tokens
    layer_keys = [float((seen if size < 0 else np.minimum(seen, size + 1)).mean()) for size in config.layer_windows]
    keys = sum(layer_keys[:-1]) + ends * layer_keys[-1]
    layers = [_product_sizes(config, layer) for layer in range(config.layers)]
    linear = sum(map(sum, layers)) - (1 - ends) * sum(layers[-1][1:])
    head = config.vocab * config.hidden * ends
    token_bytes = StoreShape(config.kv_heads, config.head_dim, config.head_dim).token_bytes
    return Demand(linear, 2 * config.heads * config.head_dim * keys, head, token_bytes * keys)


def limit_shares(
    need: Demand, weight_bytes: int | None, seconds: float, stages: dict[str, float], peak: Limits
) -> Record:
    """`weight_bytes` is None for a prefill, which reads the weights once for many tokens."""
    possible = seconds * peak.multiply_adds
    read = None if weight_bytes is None else (weight_bytes + need.cache_bytes) / seconds / peak.bytes_read
    return {
        "peak_share": (need.linear + need.attention + need.head) / possible,
        "linear_peak_share": need.linear / (possible * stages["linear"]),
        "attention_peak_share": need.attention / (possible * stages["attention"]),
        "bandwidth_share": read,
        "peak_G_per_second": peak.multiply_adds / 1e9,
        "bandwidth_GB_per_second": peak.bytes_read / 1e9,
    }

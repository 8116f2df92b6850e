"""What a token asks of the machine's two limits, and how near to them it comes."""

from typing import NamedTuple

import numpy as np

from ...backend import StoreShape
from ...runtime.config import Config
from ...runtime.formats.tensors import matrix_shapes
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


def demand(config: Config, depth: int, tokens: int, chunk: int) -> Demand:
    """The mean over `tokens` after `depth`, fed `chunk` at a time with one row of logits each.

    Past its keys and values, the last layer works on those rows alone.
    """
    seen, ends = np.arange(depth, depth + tokens) + 1, -(-tokens // chunk) / tokens
    layer_keys = [float((seen if size < 0 else np.minimum(seen, size + 1)).mean()) for size in config.layer_windows]
    keys = sum(layer_keys[:-1]) + ends * layer_keys[-1]
    sizes = {name: rows * width for name, (rows, width) in matrix_shapes(config).items() if name.startswith("layers.")}
    spared = sum(sizes[f"layers.{config.layers - 1}.{name}"] for name in ("out", "gate_up", "down"))
    linear = sum(sizes.values()) - (1 - ends) * spared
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

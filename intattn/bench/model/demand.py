"""What a token asks of the machine's two limits, and how near to them it comes."""

from typing import NamedTuple

import numpy as np

from ...backend import StoreShape, padded_width
from ...runtime.architectures.config import Config
from ...runtime.architectures.layers import Attention, LayerSpec, layer_specs
from ...runtime.architectures.parts import OWN_TABLE, parts_of
from ...runtime.engine.engine import state_shape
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


def _product_sizes(config: Config, spec: LayerSpec) -> list[float]:
    """Each matrix's weights, times the chance that a token meets them. QKV comes first."""
    share = spec.mlp.active / max(spec.mlp.experts, 1)
    matrices = (part for part in parts_of(config, spec.number) if part.kind == "matrix" and part.name != OWN_TABLE)
    return [
        m.planes * m.rows * padded_width(m.width, 64) * (share if m.name.startswith("experts.") else 1)
        for m in matrices
    ]


def demand(config: Config, depth: int, tokens: int, chunk: int) -> Demand:
    """The mean over `tokens` after `depth`, fed `chunk` at a time with one row of logits each.

    Once the last keys and values are stored, the layers work on those rows alone.
    """
    seen, ends = np.arange(depth, depth + tokens) + 1, -(-tokens // chunk) / tokens
    linear = attention = cache_bytes = 0.0
    for spec in layer_specs(config):
        (first, *rest), mixer = _product_sizes(config, spec), spec.mixer
        if not isinstance(mixer, Attention):
            linear += first + sum(rest)
            cache_bytes += 4 * state_shape(mixer).words * ends
            continue
        rows = ends if spec.number >= config.layers - config.shared_layers - 1 else 1
        keys = rows * float((seen if mixer.window < 0 else np.minimum(seen, mixer.window + 1)).mean())
        linear += first * (rows if spec.borrows_keys else 1) + rows * sum(rest)
        attention += 2 * mixer.width * keys
        cache_bytes += StoreShape(mixer.kv_heads, mixer.head_dim, mixer.head_dim).token_bytes * keys
    return Demand(linear, attention, config.vocab * config.hidden * ends, cache_bytes)


def limit_shares(
    need: Demand, weight_bytes: int | None, seconds: float, stages: dict[str, float], peak: Limits
) -> Record:
    """`weight_bytes` is None for a prefill, which reads the weights once for many tokens."""
    possible = seconds * peak.multiply_adds
    read = None if weight_bytes is None else (weight_bytes + need.cache_bytes) / seconds / peak.bytes_read
    return {
        "peak_share": (need.linear + need.attention + need.head) / possible,
        "linear_peak_share": need.linear / (possible * stages["linear"]),
        "attention_peak_share": need.attention and need.attention / (possible * stages["attention"]),
        "bandwidth_share": read,
        "peak_G_per_second": peak.multiply_adds / 1e9,
        "bandwidth_GB_per_second": peak.bytes_read / 1e9,
    }

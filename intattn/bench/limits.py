"""The machine's two limits, and what a token asks of each."""

from functools import partial
from typing import NamedTuple, cast

import numpy as np

from ..backend import StoreShape
from ..runtime.config import Config
from ..runtime.engine.engine import Engine
from ..runtime.formats.tensors import matrix_shapes
from ..tiers.native import NativeBackend
from .timing import Contestant

_PROBE_ROUNDS = 500_000


class Limits(NamedTuple):
    multiply_adds: float  # a second, on all threads
    bytes_read: float


class Demand(NamedTuple):
    """For one token."""

    linear: float  # multiply-adds
    attention: float
    head: float
    cache_bytes: float


def probes(engine: Engine) -> list[Contestant]:
    """In the order of `Limits`. The buffer is as large as the weights, so that the CPU's caches help it as much."""
    backend, data = cast(NativeBackend, engine.backend), np.ones(engine.weight_bytes, np.uint8)
    multiply = partial(backend.probe_multiply, _PROBE_ROUNDS, engine.threads)
    read = partial(backend.probe_read, data, engine.threads)
    return [Contestant("multiply", multiply, work=multiply()), Contestant("read", read, work=len(data))]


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

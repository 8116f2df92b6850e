"""The tensors of a decoder, named by role, and what any source of them provides."""

from typing import Protocol

import numpy as np

from ..config import Config

TensorKey = tuple[str, int | None]  # a role, and its layer if it has one
EMBEDDING: TensorKey = ("embedding", None)
HEAD: TensorKey = ("head", None)


class WeightSource(Protocol):
    """A checkpoint, or a model made from a formula."""

    @property
    def config(self) -> Config: ...

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """One tensor of `tensor_shapes(config)`, as float32, float16 or bfloat16."""
        ...


def tensor_shapes(config: Config) -> dict[TensorKey, tuple[int, ...]]:
    """Every tensor that a model has. Matrices are [outputs, inputs]; a tied model has no "head"."""
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    per_layer: dict[str, tuple[int, ...]] = {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
    for role, outputs, inputs, biased in (
        ("q", queries, hidden, config.qkv_bias),
        ("k", keys, hidden, config.qkv_bias),
        ("v", keys, hidden, config.qkv_bias),
        ("out", hidden, queries, config.out_bias),
        ("gate", config.mlp, hidden, config.mlp_bias),
        ("up", config.mlp, hidden, config.mlp_bias),
        ("down", hidden, config.mlp, config.mlp_bias),
    ):
        per_layer[role] = (outputs, inputs)
        if biased:
            per_layer[f"{role}_bias"] = (outputs,)
    if config.qk_norm:
        per_layer |= {"q_norm": (config.head_dim,), "k_norm": (config.head_dim,)}
    if config.output_norms:
        per_layer |= {"attention_output_norm": (hidden,), "mlp_output_norm": (hidden,)}

    shapes: dict[TensorKey, tuple[int, ...]] = {EMBEDDING: (config.vocab, hidden)}
    shapes |= {(role, layer): shape for layer in range(config.layers) for role, shape in per_layer.items()}
    shapes["final_norm", None] = (hidden,)
    if not config.tied_head:
        shapes[HEAD] = (config.vocab, hidden)
    return shapes

"""The shape of a decoder, in one spelling for every family."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Channel d pairs with d + head_dim / 2."""

    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"


@dataclass(frozen=True)
class Config:
    family: str
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # the distinct settings: one, or two where sliding layers have their own
    layer_ropes: tuple[int, ...]  # per layer, an index into `ropes`
    layer_windows: tuple[int, ...]  # per layer, how many earlier keys a query sees; -1 for all
    score_divisor: float  # scores are divided by its square root
    activation: Literal["silu", "gelu_tanh"] = "silu"
    tied_head: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP outputs are normalised before they join the residual
    gain_offset: bool = False  # the checkpoint holds each norm gain minus one
    scale_embedding: bool = False  # embeddings are multiplied by sqrt(hidden)
    score_softcap: float = 0.0
    logit_softcap: float = 0.0
    stop_tokens: tuple[int, ...] = ()

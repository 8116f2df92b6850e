"""An encoder's body and its head, as a tier runs them."""

from dataclasses import dataclass
from typing import NamedTuple

from .network import Matrix, Norm
from .types import Array, Options, Vector

ACTIVATIONS = ("none", "tanh", "relu", "gelu", "silu")  # in the order of intattn_activation


class Words(NamedTuple):
    """A matrix that is only looked up, and so is not packed."""

    codes: Array  # int8 [vocab, width], rotated
    row_scales: Array
    exponent: int


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Matrix
    out: Matrix
    attention_norm: Norm
    up: Matrix  # a gated MLP's has the gate's rows first
    down: Matrix
    mlp_norm: Norm


@dataclass(frozen=True)
class EncoderNetwork:
    vocab: int
    hidden: int
    mlp: int
    heads: int
    words: Words
    embedding_norm: Norm
    layers: tuple[EncoderLayer, ...]
    eps: float
    options: Options
    precision: str = "int8"  # or "fast"; or "wide" for fine layers, whose words and matrices have two planes
    positions: Vector | None = None  # rows of `hidden`, end to end
    types: Vector | None = None
    turns: Array | None = None  # RoPE's int32 [positions, head_dim]
    offset_biases: Array | None = None  # float32 [heads, 2 * reach + 1], by a key's place less its query's

    @property
    def reach(self) -> int:
        return 0 if self.offset_biases is None else self.offset_biases.shape[1] // 2


class Dense(NamedTuple):
    matrix: Matrix
    activation: int  # an index into ACTIVATIONS
    norm: Norm | None = None  # after the activation


@dataclass(frozen=True)
class Head:
    """From a text's rows to its vector or its logits."""

    width: int
    dense: tuple[Dense, ...] = ()
    eps: float = 0.0
    takes_max: bool = False  # else the mean
    gives_vectors: bool = True
    unit_gain: Vector | None = None  # with which RMSNorm gives a vector the length 1

    @property
    def outputs(self) -> int:
        return self.dense[-1].matrix.outputs if self.dense else self.width


class Texts(NamedTuple):
    """End to end, with no padding."""

    tokens: Array  # int32 [tokens, 3]: a word, a position and a type
    lengths: Array  # int64 [texts], each 1 or more

"""An encoder as a tier runs it."""

from dataclasses import dataclass
from typing import NamedTuple

from .network import Matrix, Norm
from .types import Array, Options, Vector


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
    up: Matrix
    down: Matrix
    mlp_norm: Norm


@dataclass(frozen=True)
class EncoderNetwork:
    hidden: int
    mlp: int
    heads: int
    words: Words
    positions: Vector  # rows of `hidden`, end to end
    types: Vector
    embedding_norm: Norm
    layers: tuple[EncoderLayer, ...]
    eps: float
    options: Options
    pools_first: bool  # else it takes the mean
    unit_gain: Vector | None  # with which RMSNorm gives a vector the length 1
    pooler: Matrix | None = None  # a cross-encoder has this and the next
    scorer: Matrix | None = None
    precision: str = "int8"  # or "fast"


class Texts(NamedTuple):
    """End to end, with no padding."""

    tokens: Array  # int32 [tokens, 3]: a word, a position and a type
    lengths: Array  # int64 [texts], each 1 or more

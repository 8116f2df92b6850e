"""A decoder as a tier runs it."""

from dataclasses import dataclass
from typing import NamedTuple

from .store import Store
from .types import Array, Layout, Options, Pair, Span, Vector

STAGES = ("embed", "norm", "linear", "rope", "attention", "join", "gate", "head")
ROW_MULTIPLE = 32  # of a packed matrix: see native/src/layout.h


class Packed(NamedTuple):
    """Rotated weights, as a tier lays them out."""

    codes: Array  # int8 [rows, bytes]: codes, or below 8 bits their packed indices
    energies: Array  # int32, for each 16 columns: bounds that the C kernels' guard needs. See intattn_pack
    bits: int = 8


class Matrix(NamedTuple):
    packed: Packed
    row_scales: Array  # int32 [rows], up to 2^30
    exponent: int
    bias: Vector | None = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Vector
    qkv: Matrix
    out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix
    store: Store
    options: Options
    rope: int  # which of a Placement's turns it uses
    q_norm: Vector | None = None
    k_norm: Vector | None = None
    attention_output_norm: Vector | None = None
    mlp_output_norm: Vector | None = None


@dataclass(frozen=True)
class Network:
    hidden: int
    mlp: int
    heads: int
    embedding: Matrix
    embedding_scale: Pair
    layers: tuple[Layer, ...]
    final_norm: Vector
    head: Matrix
    eps: float
    activation: str
    logit_softcap: float
    precision: str = "int8"  # or "fast", whose stores are fast or wide, and have no ratios


class Placement(NamedTuple):
    """Where the tokens of one forward pass belong."""

    turns: Array  # int32 [ropes * tokens, head_dim]
    spans: list[int]  # the fields of each Span in turn
    pages: Array  # int64
    page_size: int
    ends_only: bool = False  # the last layer may leave out every row but each span's last

    @property
    def layout(self) -> Layout:
        width = len(Span._fields)
        spans = [tuple(self.spans[first : first + width]) for first in range(0, len(self.spans), width)]
        return Layout(spans, self.pages, self.page_size)

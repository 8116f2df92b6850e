"""A decoder as a tier runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .state import Segment, StateShape
from .store import Store
from .types import Array, Layout, Options, Pair, Span, Vector

STAGES = ("embed", "norm", "linear", "rope", "attention", "filter", "recurrence", "join", "gate", "head")
MLP_KINDS = ("gated", "plain", "experts")  # in the order of intattn_mlp_kind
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
    planes: int = 1  # with 2, each output is the sum of a row's and of that half the rows further on

    @property
    def outputs(self) -> int:
        return len(self.row_scales) // self.planes


class Norm(NamedTuple):
    """LayerNorm if it has a bias, else RMSNorm."""

    gain: Vector
    bias: Vector | None = None
    only_gains: bool = False  # a decoder's layer has no norm here, but a balance needs the gains


class Expert(NamedTuple):
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer:
    """Its tensors have the names of their parts, and so do the fields of `intattn_layer`."""

    attention_norm: Norm
    qkv: Matrix
    out: Matrix
    mlp_norm: Norm
    mlp_width: int
    mixer_kind: int = 0  # an intattn_mixer_kind
    store: Store | None = None  # attention's
    options: Options = Options(0.0)  # noqa: RUF009 (a tuple)
    rope: int = 0  # the channels of the ropes before its own
    is_gated: bool = False  # a gate's logits follow the queries
    borrows_keys: bool = False  # an earlier layer fills its store
    ends_suffice: bool = False  # no later layer keeps anything of a token
    state: StateShape | None = None  # a convolution's or a delta net's
    state_offset: int = 0  # in words
    fine_inputs: bool = False
    whole_qk_norm: bool = False  # over all heads at once
    mlp_kind: str = "gated"  # one of MLP_KINDS
    active_experts: int = 0
    softmax_of_all: bool = False
    shared_expert: bool = False  # the last is always one of the active
    q_norm: Vector | None = None
    k_norm: Vector | None = None
    v_norm: Vector | None = None
    filter: Vector | None = None  # [taps, channels], the oldest token's first
    filter_bias: Vector | None = None
    step_offsets: Vector | None = None
    rate_logs: Vector | None = None
    mixed_gain: Vector | None = None  # on the input of `out`
    attention_output_norm: Vector | None = None
    gate_up: Matrix | None = None
    up_gain: Vector | None = None
    down: Matrix | None = None
    router: Matrix | None = None
    experts: tuple[Expert, ...] = ()
    mlp_output_norm: Vector | None = None
    own_table: Matrix | None = None  # its own embedding
    own_projection_gain: Vector | None = None
    own_projection: Matrix | None = None
    own_gate_gain: Vector | None = None
    own_gate: Matrix | None = None
    own_out: Matrix | None = None
    own_output_norm: Vector | None = None
    layer_gain: Vector | None = None


@dataclass(frozen=True)
class Network:
    """Conversion also runs single layers without the ends, and the ends without layers."""

    hidden: int
    heads: int
    layers: tuple[Layer, ...]
    embedding_scale: Pair
    eps: float
    activation: str
    logit_softcap: float
    precision: str = "int8"  # or "fast", whose stores are fast or wide, and have no ratios
    two_sided: bool = False  # a query sees as far ahead as back, so a pass must hold whole texts
    embedding: Matrix | None = None
    embedding_rest: Matrix | None = None  # what rounding left of each row
    embedding_norm: Norm | None = None
    embedding_gain: Vector | None = None
    positions: Vector | None = None  # rows of `hidden`, end to end
    own_norm: Vector | None = None
    final_norm: Norm | None = None
    head: Matrix | None = None


class GroupPlaces(NamedTuple):
    """Where one kind of layer has its keys and values. A kind that the model lacks has no pages."""

    spans: list[int]  # the fields of each Span in turn
    pages: Array  # int64

    def layout(self, page_size: int) -> Layout:
        width = len(Span._fields)
        spans = [tuple(self.spans[first : first + width]) for first in range(0, len(self.spans), width)]
        return Layout(spans, self.pages, page_size)


class Placement(NamedTuple):
    """Where the tokens of one forward pass belong."""

    tokens: list[int]
    turns: Array  # int32: [tokens, head_dim] for each rope in turn
    page_size: int
    full: GroupPlaces  # its spans have the true positions
    sliding: GroupPlaces | None = None  # its spans leave out some whole bands of keys that no query sees
    segments: Sequence[Segment] = ()
    ends_only: bool = False  # once all keys are stored, the pass may leave out every row but each span's last

"""What the checked Python layer hands to a tier, and what every tier answers to. Nothing here checks sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

Array = np.ndarray
Pair = tuple[int, int]

SITES = ("tables", "prob_v", "requant", "softmax", "score")
STAGES = ("embed", "norm", "linear", "rope", "attention", "join", "gate", "head")
SCORE_KINDS = (None, "raw", "capped", "softmax")
NO_SCORE = -(2**63)  # stands for the score of a key that is not finite
ROW_MULTIPLE = 32  # of a packed matrix: see native/layout.h
_HUGE_PAGE = 2 << 20

INPUT_EXPONENT_LIMIT = 256  # attention reads a magnitude of 2^256 or more as infinite
EXPONENT_LIMIT = 400  # of a stored step
STEP_BIAS = 512  # a step is stored as (exponent + STEP_BIAS) << 16 | mantissa, so that steps compare as integers
BAD_KEY, BAD_VALUE = 1 << 30, 1 << 29  # flags on the key's step

QUERY_NOT_FINITE = "q holds NaN, infinity or a magnitude past 2^256"
KEY_NOT_FINITE = "k holds NaN, infinity or a magnitude past 2^256 in a key that a query sees"
VALUE_NOT_FINITE = "v holds NaN, infinity or a magnitude past 2^256 in a value that a query sees"
SCORE_OUT_OF_RANGE = "q, k and scale give a row whose best score is past the limit of 2e10 in magnitude"


class Rows(NamedTuple):
    """codes [rows, width], and int32 scales [rows, 2] as mantissa and exponent."""

    codes: Array
    scales: Array


class Vector(NamedTuple):
    codes: Array  # int32
    scale: Pair


class Span(NamedTuple):
    """One sequence of an attention call. Calls take these as the rows of an int64 array."""

    batch: int  # of q, the mask and the output
    first_query: int
    queries: int
    keys: int
    offset: int  # the first query's position among the keys
    first_page: int  # where its page numbers begin


class Layout(NamedTuple):
    spans: Array  # int64 [sequences, 6]
    pages: Array  # int64 page numbers
    page_size: int


class Options(NamedTuple):
    scale: float
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    sinks: Array | None = None  # float64 [heads]
    mask: Array | None = None  # bool, float32 or float64 [batch, heads, queries, up to keys]
    scores: str | None = None
    scalar_sites: frozenset[str] = frozenset()  # the sites whose fast path the tier's declaration refuses


class StoreShape(NamedTuple):
    kv_heads: int
    head_dim: int
    v_head_dim: int
    wide: bool
    ratios: Array | None = None  # int64 [kv_heads, head_dim]


class Stored(NamedTuple):
    """Tokens of a store in tier-neutral form. Codes are int8, or int32 if wide, and padded to a multiple of 16."""

    keys: Array  # [tokens, kv_heads, dim]
    values: Array
    key_steps: Array  # int32 [tokens, kv_heads]
    value_steps: Array


class Store(Protocol):
    """Quantised keys and values by slot. Tensors are [tokens, heads, dim]."""

    shape: StoreShape

    def grow(self, slots: int) -> None: ...
    def write(self, k: Array, v: Array, slots: Array, threads: int) -> None: ...
    def attend(self, q: Array, layout: Layout, options: Options, threads: int) -> Array: ...
    def export(self, slots: Array) -> Stored: ...
    def restore(self, slots: Array, stored: Stored) -> None: ...


class Packed(NamedTuple):
    """Rotated int8 weights, as a tier lays them out."""

    codes: Array
    energy: int = 0  # a bound that the C kernels' guard needs: see intattn_pack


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
    rope: int  # which of a step's turns it uses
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


class Step(NamedTuple):
    """Where the tokens of one forward pass belong."""

    turns: Array  # int32 [ropes * tokens, head_dim]
    spans: list[int]  # the fields of each Span in turn
    pages: list[int]
    page_size: int

    @property
    def layout(self) -> Layout:
        return Layout(np.array(self.spans, np.int64).reshape(-1, 6), np.array(self.pages, np.int64), self.page_size)


class Forward(Protocol):
    nanoseconds: Array  # int64, by STAGES: where the time has gone so far

    def embed(self, tokens: list[int]) -> Rows: ...
    def run(self, hidden: Rows, step: Step, first: int, last: int, threads: int) -> None: ...
    def logits(self, hidden: Rows, threads: int) -> Array: ...
    def decode(self, tokens: list[int], step: Step, threads: int) -> Array:
        """The other three in turn, through every layer."""


class Backend(Protocol):
    """One tier's kernels. Row kernels take C-contiguous arrays with one leading batch axis."""

    name: str

    def score_rows(self, q: Array, keys: Array, ratios: Array) -> Array: ...
    def softmax_rows(self, scores: Array, scales: Array) -> tuple[Array, Array]: ...
    def prob_v_rows(self, p: Array, values: Array) -> Array: ...
    def requant_rows(self, x: Rows) -> Rows: ...
    def rmsnorm_rows(self, x: Rows, gain: Rows, eps: float) -> Rows: ...
    def swiglu_rows(self, gate: Rows, up: Rows) -> Rows: ...
    def residual_rows(self, a: Rows, b: Rows) -> Rows: ...
    def counters(self) -> Array:
        """int64 [sites, 2]: rows taken and skipped."""

    def attention(
        self, q: Array, k: Array, v: Array, spans: Array, options: Options, precision: str, threads: int
    ) -> tuple[Array, Array | None, Array]:
        """The output, the int64 scores if asked for (Q24 nats, or Q60 shares), and which rows were wide."""

    def store(self, shape: StoreShape) -> Store: ...

    def quantise_weights(self, weights: Array, threads: int) -> Rows:
        """Float rows, rotated and requantised to int8."""

    def pack(self, codes: Array, room: Array) -> Packed:
        """Lays int8 rows out in `room`: zeroed bytes for the rows rounded up to ROW_MULTIPLE."""

    def forward(self, network: Network) -> Forward: ...

    def token_weights(self, logits: Array, scale: Pair) -> tuple[Array, int]:
        """exp((logits - max) * scale) as int32 in Q30, and the sum."""


def padded_width(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


def aligned_zeros(sizes: Sequence[int]) -> list[Array]:
    """Runs of zero bytes in one allocation, in order. Each starts on a cache line; large ones get huge pages."""
    starts = list(accumulate((padded_width(size, 64) for size in sizes), initial=0))
    alignment = _HUGE_PAGE if starts[-1] >= _HUGE_PAGE else 64  # numpy asks for them from twice that size
    room = np.zeros(starts[-1] + alignment, np.uint8)
    room = room[-room.ctypes.data % alignment :]
    return [room[start : start + size] for start, size in zip(starts, sizes, strict=False)]

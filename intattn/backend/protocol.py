"""What every tier answers to."""

from typing import Protocol

from .encoder import EncoderNetwork, Head, Texts
from .network import Network, Packed, Placement
from .store import Kept, Store, StoreShape
from .types import Array, Attended, DrawRule, Options, Pair, Rows, Spans


class Forward(Protocol):
    nanoseconds: Array  # int64, by STAGES: where the time has gone so far

    def embed(self, tokens: list[int]) -> Rows: ...
    def run(
        self, hidden: Rows, placement: Placement, first: int, last: int, threads: int, taps: Array | None = None
    ) -> None:
        """Learned positions join before layer 0.

        For one layer, `taps` may be int32 [tokens, ...]: it gets its products' input codes, side by side. With
        experts, the last are those of each active one, by rising number, and those numbers follow.
        """

    def logits(self, hidden: Rows, threads: int) -> Array: ...
    def head_inputs(self, hidden: Rows) -> Rows:
        """After the final norm, on grids: what `logits` gives the head."""

    def decode(self, placement: Placement, threads: int) -> Array:
        """The other three in turn, through every layer."""


class EncoderForward(Protocol):
    def rows(self, texts: Texts, firsts_only: bool, threads: int) -> Rows:
        """After the last layer, on grids. With `firsts_only`, no row but each text's first need be right."""

    def tap(self, texts: Texts, hidden: Rows, layer: int, taps: Array, threads: int) -> None:
        """One layer, in place, with `taps` as for a decoder. Layer 0 starts from the tokens."""


class HeadForward(Protocol):
    def apply(self, rows: Rows, ranges: Array, threads: int) -> Rows:
        """A result on a grid for each of int64 [texts, 2]: the first row that it pools, and the one after its last."""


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
    def grid_floats(self, x: Rows) -> Array:
        """int32 rows whose scales are powers of two, as float32."""

    def counters(self) -> Array:
        """int64 [sites, 2]: rows taken and skipped."""

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        spans: Spans | int,
        options: Options,
        precision: str,
        threads: int,
        by_row: bool,
    ) -> Attended:
        """`spans` are as `entry_spans` takes them, and `by_row` asks for `wide_rows`.

        NaN or +inf in the mask, among the positions that a row can see, is the first thing refused.
        """

    def attention_packed(
        self,
        q: Array,
        k: Array,
        v: Array,
        query_starts: Array,
        key_starts: Array,
        options: Options,
        precision: str,
        threads: int,
    ) -> Array:
        """`attention` on each sequence of [tokens, heads, dim], with its last query at its last key."""

    def attention_kept(
        self, q: Array, k: Array, v: Array, kept: Kept, options: Options, precision: str, threads: int
    ) -> Attended:
        """Stores the new keys, and attends to the store. Rows that need wide are marked and left for the caller.

        Here y is [batch, queries, heads, dim]. At `careful`, a key has the same place in its span as in k.
        """

    def store(self, shape: StoreShape) -> Store: ...

    def quantise_weights(self, weights: Array, threads: int) -> Rows:
        """Float rows, rotated and requantised to int8."""

    def pack(self, codes: Array, room: Packed, first: int) -> None:
        """Lays rows out in `room`, as rows `first` onwards: int8 codes, or what `pack_rows` makes of them.

        The room starts as zeros. Both its rows and `first` are multiples of ROW_MULTIPLE.
        """

    def normalise_rows(self, x: Array, factors: Array | None, spread: int, reach: int, threads: int) -> Rows:
        """Float or int32 rows as int16, each with an RMS of `spread` or a peak of `reach`, whichever is smaller.

        With `factors`, in Q30 for each column, they are multiplied by those and rotated first.
        """

    def factorise(self, inputs: Array, damping: int, threads: int) -> Array:
        """int16 [width, width]: Cholesky's lower factor of inputsᵀ · inputs + damping, for int16 [tokens, width]."""

    def round_weights(self, weights: Array, factor: Array, nearest: Array, threads: int) -> Array:
        """int16 weights to int8 codes of a codebook, with error feedback through that factor."""

    def forward(self, network: Network) -> Forward: ...
    def encoder(self, network: EncoderNetwork) -> EncoderForward: ...
    def head(self, head: Head) -> HeadForward: ...

    def token_weights(self, logits: Array, scale: Pair) -> tuple[Array, int]:
        """exp((logits - max) * scale) as int32 in Q30, and the sum."""

    def choose(self, logits: Array, rule: DrawRule, bits: int) -> int:
        """The index that 64 random bits draw."""

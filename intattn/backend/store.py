"""A tier's keys and values."""

from typing import Any, NamedTuple, Protocol

from .memory import padded_width
from .types import Array, Layout, Options

ARITHMETICS = ("int8", "wide", "fast")  # in the order of intattn_arithmetic
BAND = 64  # keys whose fast weights share a scale


def window_start(position: int, window: int) -> int:
    """The first key that a query there needs kept: the start of a band. Leaving out whole bands changes no bit."""
    return 0 if window < 0 else max(position - window, 0) // BAND * BAND


def arithmetic_of(precision: str) -> str:
    """Of a call's first store. The precisions that choose for each row start from int8."""
    return precision if precision in ARITHMETICS else "int8"


class StoreShape(NamedTuple):
    kv_heads: int
    head_dim: int
    v_head_dim: int
    arithmetic: str = "int8"  # one of ARITHMETICS
    ratios: Array | None = None  # int64 [kv_heads, head_dim]
    residuals: bool = False  # it keeps what int8 drops from its keys, for the rows that need it

    @property
    def wide(self) -> bool:
        return self.arithmetic == "wide"

    @property
    def token_bytes(self) -> int:
        """The codes and the two steps of each head, and its key's residuals and peak."""
        key_width, value_width = padded_width(self.head_dim, 16), padded_width(self.v_head_dim, 16)
        codes = (key_width + value_width) * (3 if self.wide else 1)
        return self.kv_heads * (codes + 8 + (2 * key_width + 4 if self.residuals else 0))


class Stored(NamedTuple):
    """Tokens of a store in tier-neutral form. Codes are int8, or int32 if wide, and padded to a multiple of 16."""

    keys: Array  # [tokens, kv_heads, dim]
    values: Array
    key_steps: Array  # int32 [tokens, kv_heads]
    value_steps: Array


class Store(Protocol):
    """Quantised keys and values by slot. Tensors are [tokens, heads, dim]."""

    shape: StoreShape

    def resize(self, slots: int) -> None:
        """Keeps what the first slots hold."""

    def write(self, k: Array, v: Array, slots: Array, threads: int) -> None: ...
    def attend(self, q: Array, layout: Layout, options: Options, threads: int) -> Array: ...
    def attend_newest(self, q: Array, keys: int, options: Options, threads: int) -> Array:
        """For the one sequence in the first `keys` slots. Here q and the result are [heads, tokens, dim]."""

    def copy_pages(self, source: Array, target: Array, page_size: int) -> None: ...
    def export(self, slots: Array) -> Stored:
        """For a model's saved state, whose stores have no residuals."""

    def restore(self, slots: Array, stored: Stored) -> None: ...


class Kept(NamedTuple):
    """Where a store holds the keys of whole tensors, or is about to."""

    store: Any  # the tier's own Store
    layout: Layout  # with a span for each batch entry
    first_new: int  # the keys from here on are not stored yet
    slots: Array  # int64 [batch, new keys]; -1 leaves a key out

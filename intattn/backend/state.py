"""What a convolution or a delta net keeps of a sequence. native/src/model/state_layout.h has the same in C."""

from typing import NamedTuple

from .types import Array

STATE_REACH = 2048  # of a unit's exponent, and of a grid, which is kept with this added
INPUT_BITS = 29  # of a filter's inputs


class StateParts(NamedTuple):
    """Views of a layer's int32 words, in their order. Zeros are an empty state."""

    codes: Array  # [heads, key_dim, dim]
    inputs: Array  # [taps - 1, channels], the oldest first
    units: Array  # [heads, 2]
    grids: Array  # [taps - 1]


class StateShape(NamedTuple):
    """A convolution has no heads."""

    taps: int
    channels: int
    key_heads: int = 0
    key_dim: int = 0
    heads: int = 0
    dim: int = 0

    @property
    def words(self) -> int:
        return self.heads * (self.key_dim * self.dim + 2) + (self.taps - 1) * (self.channels + 1)

    def parts(self, words: Array) -> StateParts:
        inputs_at = self.heads * self.key_dim * self.dim
        units_at = inputs_at + (self.taps - 1) * self.channels
        return StateParts(
            words[:inputs_at].reshape(self.heads, self.key_dim, self.dim),
            words[inputs_at:units_at].reshape(-1, self.channels),
            words[units_at : units_at + 2 * self.heads].reshape(-1, 2),
            words[units_at + 2 * self.heads : self.words],
        )


class Segment(NamedTuple):
    """The tokens of a span up to `end` take all layers' state from one array to another, or to the same."""

    end: int  # among the pass's tokens
    source: Array
    target: Array

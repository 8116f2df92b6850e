"""The table of weight formats: which int8 codes a matrix may hold, and how their indices lie in a row of bytes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .types import Array

GROUP = 64  # columns that are packed together
FRACTION_BITS = 6  # of the weights that the fit rounds, in codes


@dataclass(frozen=True)
class Codebook:
    codes: tuple[int, ...]  # by index
    spread: int  # a row is scaled until its RMS is this, or its peak is `reach`; both with FRACTION_BITS
    reach: int

    @cached_property
    def nearest(self) -> Array:
        """int8 [512]: entry i is the code nearest to (i - 255.5) / 2, which is never a tie."""
        codes = np.array(self.codes)
        return codes[abs(2 * np.arange(512)[:, None] - 511 - 4 * codes).argmin(axis=1)].astype(np.int8)

    @cached_property
    def indices(self) -> Array:
        """uint8 [256]: each code's index, by the code's own byte."""
        indices = np.zeros(256, np.uint8)
        indices[list(self.codes)] = range(len(self.codes))
        return indices


def _mirrored(*upper: int) -> tuple[int, ...]:
    """About -1/2."""
    return (*(-1 - code for code in reversed(upper)), *upper)


# By bits a weight. The small ones are close to Lloyd-Max's for a Gaussian, in a form that suits packed_dot.h: codes
# small enough for byte products, and no more than 16 of them in a table.
CODEBOOKS = {
    8: Codebook(tuple(range(-127, 128)), spread=8128, reach=8128),
    6: Codebook((*range(-24, 24), *_mirrored(25, 27, 29, 31, 34, 37, 41, 48)), spread=816, reach=5120),
    4: Codebook(_mirrored(1, 4, 7, 10, 14, 18, 23, 31), spread=704, reach=4096),
}


def packed_width(width: int, bits: int) -> int:
    """The bytes of a row of a multiple of GROUP columns."""
    return width * bits // 8


def pack_rows(codes: Array, bits: int) -> Array:
    """int8 codes of a codebook to uint8 rows of their indices. Eight-bit codes stay as they are."""
    if bits == 8:
        return codes
    groups = CODEBOOKS[bits].indices[codes.view(np.uint8)].reshape(len(codes), -1, 4, GROUP // 4)
    if bits == 4:
        packed = groups[:, :, :2] | groups[:, :, 2:] << 4
    else:
        packed = groups[:, :, :3] | groups[:, :, 3:] >> np.array([[0], [2], [4]], np.uint8) << 6
    return packed.reshape(len(codes), -1)

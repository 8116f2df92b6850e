"""The masks that a constrained reply was chosen under, as a receipt carries them. docs/receipts.md specifies them."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..tables.limits import MAX_VOCAB

_PIECE_BYTES = 4096  # which inflate to 4 MiB at most


class Masks(NamedTuple):
    library: str  # what computed them, with its version
    bits: str  # the distinct masks in order of first use: joined, deflated, and in base64
    order: list[int]  # for each token, the index of its mask
    tightened: bool = False  # some are narrower than the library's, as decoding/tightening.py makes them

    @classmethod
    def packed(cls, library: str, masks: Sequence[bytes], tightened: bool = False) -> "Masks":
        indices: dict[bytes, int] = {}
        order = [indices.setdefault(mask, len(indices)) for mask in masks]
        return cls(library, base64.b64encode(zlib.compress(b"".join(indices))).decode(), order, tightened)

    def size(self) -> int:
        """Of each mask, for a caller that has no model to say so."""
        distinct, total = max(len(set(self.order)), 1), 0
        for piece in self._inflated():
            total += len(piece)
            if total > distinct * MAX_VOCAB // 8:
                raise _malformed("they are too long for any vocabulary")
        return total // distinct

    def unpacked(self, size: int) -> Iterator[bytes]:
        """Each token's mask of `size` bytes. They are inflated as they are asked for, so a bomb gets no further."""
        distinct: list[bytes] = []
        pieces, ready = filter(None, self._inflated()), bytearray()
        for index in self.order:
            if index == len(distinct):
                while len(ready) < size and (piece := next(pieces, None)):
                    ready += piece
                distinct.append(bytes(ready[:size]))
                del ready[:size]
            if not 0 <= index < len(distinct) or len(distinct[index]) != size:
                raise _malformed("they are too few, or out of order")
            yield distinct[index]
        if ready or any(pieces):
            raise _malformed("they do not end with the last that is used")

    def _inflated(self) -> Iterator[bytes]:
        try:
            inflater, data = zlib.decompressobj(), base64.b64decode(self.bits, validate=True)
            for start in range(0, len(data), _PIECE_BYTES):
                yield inflater.decompress(data[start : start + _PIECE_BYTES])
                if inflater.unused_data:
                    break
        except (ValueError, zlib.error) as error:
            raise _malformed(error) from None
        if not inflater.eof or inflater.unused_data:
            raise _malformed("they do not end with the last that is used")


def _malformed(cause: object) -> ValueError:
    return ValueError(f"its masks are malformed: {cause}")

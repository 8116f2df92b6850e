"""The masks that a constrained reply was chosen under, as a receipt carries them. docs/receipts.md specifies them."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Masks(NamedTuple):
    library: str  # what computed them, with its version
    bits: str  # the distinct masks in order of first use: joined, deflated, and in base64
    order: list[int]  # for each token, the index of its mask

    @classmethod
    def packed(cls, library: str, masks: Sequence[bytes]) -> "Masks":
        indices: dict[bytes, int] = {}
        order = [indices.setdefault(mask, len(indices)) for mask in masks]
        return cls(library, base64.b64encode(zlib.compress(b"".join(indices))).decode(), order)

    def unpacked(self, size: int) -> Iterator[bytes]:
        """Each token's mask of `size` bytes. They are inflated as they are asked for, so a bomb gets no further."""
        distinct: list[bytes] = []
        try:
            inflater, rest = zlib.decompressobj(), base64.b64decode(self.bits, validate=True)
            for index in self.order:
                if index == len(distinct):
                    distinct.append(inflater.decompress(rest, size))
                    rest = inflater.unconsumed_tail
                if not 0 <= index < len(distinct) or len(distinct[index]) != size:
                    raise ValueError("they are too few, or out of order")
                yield distinct[index]
            if inflater.decompress(rest, 1) or not inflater.eof or inflater.unused_data:
                raise ValueError("they do not end with the last that is used")
        except (ValueError, zlib.error) as error:
            raise ValueError(f"its masks are malformed: {error}") from None

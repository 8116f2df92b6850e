"""A model's tensors as a tier reads them. Matrices are packed as they come, so that none is held twice."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...backend import ROW_MULTIPLE, Array, Backend, Matrix, Packed, Vector, aligned_zeros, packed_width, padded_width
from ..formats.model_file import ModelReader, whole_tensor

# By matrix: its rows, its padded width, and the bits of a weight. In a pass's order, so that the CPU's prefetch runs on
# into the next matrix.
Shapes = dict[str, tuple[int, int, int]]


class PackedTensors:
    def __init__(
        self, backend: Backend, shapes: Shapes, tensors: Iterable[tuple[str, Array]] | ModelReader, threads: int
    ) -> None:
        self._backend, self._rooms = backend, _rooms(shapes)
        if isinstance(tensors, ModelReader):
            self._tensors = tensors.read(self._keep, threads)
        else:
            self._tensors = {name: self._keep(name, [tensor]) for name, tensor in tensors}
        self.weight_bytes = sum(room.codes.nbytes for room in self._rooms.values())

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name]

    def vector(self, name: str) -> Vector:
        return Vector(self[f"{name}.codes"], (2**30, int(self[f"{name}.exponent"][0]) - 30))

    def matrix(self, name: str) -> Matrix:
        bias = self.vector(f"{name}_bias") if f"{name}_bias.codes" in self._tensors else None
        return Matrix(self._rooms[name], self[f"{name}.row_scales"], int(self[f"{name}.exponent"][0]), bias)

    def _keep(self, name: str, pieces: Iterable[Array]) -> Any:
        """Threads may bring different tensors at once."""
        owner, _, part = name.rpartition(".")
        if owner not in self._rooms or part not in ("codes", "indices"):
            return whole_tensor(name, pieces)
        rows = 0
        for codes in pieces:
            self._backend.pack(codes, self._rooms[owner], rows)
            rows += len(codes)
        return None


def _rooms(shapes: Shapes) -> dict[str, Packed]:
    sizes = {name: (padded_width(rows, ROW_MULTIPLE), packed_width(*row)) for name, (rows, *row) in shapes.items()}
    runs = aligned_zeros([rows * row_bytes for rows, row_bytes in sizes.values()])
    return {
        name: Packed(run.view(np.int8).reshape(sizes[name]), np.zeros(width // 16, np.int32), bits)
        for (name, (_, width, bits)), run in zip(shapes.items(), runs, strict=True)
    }

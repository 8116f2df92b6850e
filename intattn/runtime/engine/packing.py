"""A model's tensors as a tier reads them. Matrices are packed as they come, so that none is held twice."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...backend import (
    ROW_MULTIPLE,
    Array,
    Backend,
    Matrix,
    Norm,
    Packed,
    Vector,
    Words,
    aligned_zeros,
    padded_width,
)
from ..architectures.parts import Part
from ..formats.model_reader import ModelReader, whole_tensor
from ..formats.tensors import stored_shape

TensorStream = Iterable[tuple[str, Array]] | ModelReader


class PackedTensors:
    def __init__(self, backend: Backend, parts: list[Part], tensors: TensorStream, threads: int) -> None:
        self._backend, self._rooms = backend, _rooms([part for part in parts if part.kind == "matrix"])
        if isinstance(tensors, ModelReader):
            self._tensors = tensors.read(self._keep, threads)
        else:
            self._tensors = {name: self._keep(name, [tensor]) for name, tensor in tensors}
        self.weight_bytes = sum(room.codes.nbytes for room in self._rooms.values())
        self._by_layer: dict[int | None, list[Part]] = defaultdict(list)
        for part in parts:
            self._by_layer[part.layer].append(part)

    def bound(self, layer: int | None) -> dict[str, Any]:
        """A layer's parts by name. A matrix or a norm holds its bias."""
        parts = (part for part in self._by_layer[layer] if part.kind != "bias" or part.name == "filter_bias")
        return {part.name: self._bound(part) for part in parts}

    def take(self, parts: Iterable[Part]) -> dict[str, Any]:
        """Some of those outside the layers, which `bound` then leaves out."""
        names = {part.name for part in parts}
        taken = {name: part for name, part in self.bound(None).items() if name in names}
        self._by_layer[None] = [part for part in self._by_layer[None] if part.name not in names]
        return taken

    def _bound(self, part: Part) -> Any:
        path, bias = part.path, self._vector(f"{part.path}_bias")
        if part.kind in ("ratios", "flags"):
            return self._tensors[path]
        if part.kind in ("matrix", "table"):
            scales = self._tensors[f"{path}.row_scales"], int(self._tensors[f"{path}.exponent"][0])
            if part.kind == "table":
                return Words(self._tensors[f"{path}.codes"], *scales)
            return Matrix(self._rooms[path], *scales, bias, part.planes)
        vector = self._vector(path)
        return Norm(vector, bias, only_gains=not part.roles) if vector and part.kind == "norm" else vector

    def _vector(self, path: str) -> Vector | None:
        codes = self._tensors.get(f"{path}.codes")
        return None if codes is None else Vector(codes, (2**30, int(self._tensors[f"{path}.exponent"][0]) - 30))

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


def _rooms(matrices: list[Part]) -> dict[str, Packed]:
    shapes = [(padded_width(rows, ROW_MULTIPLE), row_bytes) for rows, row_bytes in map(stored_shape, matrices)]
    runs = aligned_zeros([rows * row_bytes for rows, row_bytes in shapes])
    return {
        part.path: Packed(
            run.view(np.int8).reshape(shape), np.zeros(padded_width(part.width, 64) // 16, np.int32), part.bits
        )
        for part, shape, run in zip(matrices, shapes, runs, strict=True)
    }

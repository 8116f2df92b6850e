"""Float tensors in safetensors files, read one at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...floats import bfloat16
from ...quoting import one_line
from ..architectures.names import Place
from ..architectures.parts import Shape

_DTYPES = ("F32", "F16", "BF16")


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    """A file is mapped only while one tensor is read, so that its pages do not stay resident."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupted: {one_line(error)}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {one_line(error)}") from None


def _header(shard: Any, name: str) -> tuple[str, Shape]:
    part = shard.get_slice(name)
    return part.get_dtype(), tuple(part.get_shape())


class Shards:
    """Iterates over the tensors' names. `owner` is the model or adapter, as messages name it."""

    def __init__(self, owner: str, paths: Iterable[Path]) -> None:
        self._owner = owner
        self._paths: dict[str, Path] = {}
        self._headers: dict[str, tuple[str, Shape]] = {}
        self._stored_names: dict[str, str] = {}
        for path in paths:
            self.add(path)

    def add(self, path: Path, prefix: str = "") -> None:
        """`prefix` goes before the names of its tensors."""
        with _mapped(path) as shard:
            for stored in shard.keys():  # noqa: SIM118  (not a dict)
                if (name := prefix + stored) in self._paths:
                    files = f"{self._paths[name].name} and {path.name}"
                    raise ValueError(f"{self._owner} has {name!r:.120} in both {files}")
                self._paths[name], self._stored_names[name], self._headers[name] = path, stored, _header(shard, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def check(self, name: str, expected: Shape, implied_by: str = "config.json implies") -> None:
        dtype, shape = self._headers[name]
        if dtype not in _DTYPES:
            raise ValueError(f"{self._owner}: {name} has unsupported dtype {dtype}; supported: {', '.join(_DTYPES)}")
        if shape != expected:
            raise ValueError(f"{self._owner}: {name} has shape {shape}, but {implied_by} {expected}")

    def read_place(self, place: Place) -> np.ndarray:
        """As [outputs, inputs]."""
        if place.is_transposed:
            return np.ascontiguousarray(self.read(place.name).T[place.rows])
        if place.expert is not None:
            return self.read(place.name, (place.expert, place.rows))
        tensor = self.read(place.name, (place.rows, place.columns) if place.columns else place.rows)
        return tensor[:, 0] if tensor.ndim == 3 else tensor  # a filter

    def read(self, name: str, index: slice | tuple[int | slice, slice] = slice(None)) -> np.ndarray:
        """A new array in the stored dtype."""
        with _mapped(self._paths[name]) as shard:
            if _header(shard, self._stored_names[name]) != self._headers[name]:
                raise ValueError(f"{self._paths[name]} changed while it was read")
            if self._headers[name][0] == "BF16":
                bfloat16()  # teaches numpy the name
            return shard.get_slice(self._stored_names[name])[index]

"""A float checkpoint in the transformers layout, read one tensor at a time without torch."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...files import one_line, read_json_object
from ...floats import bfloat16
from ..config import Config
from ..text.assets import TEXT_FILES, TextAssets
from .families import read_config, stored_name
from .hub import Folder, locate
from .weights import tensor_shapes

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = ("F32", "F16", "BF16")


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    """Shards are mapped only while one tensor is read, so that their pages do not stay resident."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupted: {one_line(error)}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {one_line(error)}") from None


class Checkpoint:
    """Made by `Checkpoint.open`, which checks the config and every tensor's header but reads no weights."""

    def __init__(self, name: str, folder: Folder) -> None:
        self.name = name
        self.revision = folder.commit
        self._folder = folder
        self._files: dict[str, Path] = {}
        self.config = self._read_config()  # first, so that nothing large is fetched for an unsupported model
        self._shapes = tensor_shapes(self.config)
        self._shard_of = self._index_tensors()
        for filename in TEXT_FILES:
            self._find(filename)
        stamps = sorted(folder.stamp(path) for path in self._files.values())
        self.fingerprint = hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """A hub model that is already cached is used as it is, without asking for a newer commit."""
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"model must be a hub name or a folder, not {type(name_or_folder).__name__}")
        name = os.fspath(name_or_folder)
        return cls(name, locate(name, revision))

    @cached_property
    def text_assets(self) -> TextAssets:
        return TextAssets.from_files(self._files)

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """A new array in the stored dtype. The head of a tied model is its embedding."""
        tied = self.config.tied_head and layer is None and role in ("head", "embedding")
        if tied:
            role = "embedding"
        if (role, layer) not in self._shapes:
            raise ValueError(f"model {self.name!r} has no tensor with role {role!r} and layer {layer!r}")
        tensor = self._read(stored_name(self.config, role, layer), self._shapes[role, layer])
        head = stored_name(self.config, "head")
        if tied and head in self._shard_of and not np.array_equal(self._read(head, tensor.shape), tensor):
            raise ValueError(f"model {self.name!r} sets tie_word_embeddings, but its {head} differs from its embedding")
        return tensor

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        with _open_shard(self._shard_of[name]) as shard:
            self._check_header(shard, name, shape)  # again, in case the file was replaced
            if shard.get_slice(name).get_dtype() == "BF16":
                bfloat16()  # teaches numpy the name
            return shard.get_tensor(name)

    def _find(self, filename: str) -> Path | None:
        if path := self._folder.find(filename):
            self._files[filename] = path
        return path

    def _read_config(self) -> Config:
        path = self._find("config.json")
        if path is None:
            raise ValueError(f"model {self.name!r} has no config.json")
        settings, generation = read_json_object(path), self._find("generation_config.json")
        try:
            return read_config(settings, read_json_object(generation) if generation else None)
        except ValueError as error:
            raise ValueError(f"model {self.name!r}: {error}") from None

    def _shard_names(self) -> list[str]:
        # What is on disk is looked at first, so that a cached model needs no request for the other layout.
        on_disk = Folder(self._folder.path)
        index = None if on_disk.find(_WHOLE) else self._find(_INDEX)
        if index is None:
            return [_WHOLE]
        weight_map = read_json_object(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{index} has no weight_map")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
                raise ValueError(f"{index} names {name!r:.80}, which is not a .safetensors file beside it")
        return sorted(set(weight_map.values()))

    def _index_tensors(self) -> dict[str, Path]:
        wanted = {stored_name(self.config, *key): shape for key, shape in self._shapes.items()}
        shard_of: dict[str, Path] = {}
        for filename in self._shard_names():
            path = self._find(filename)
            if path is None:
                raise ValueError(f"model {self.name!r} has no {filename} (weights are read from safetensors only)")
            with _open_shard(path) as shard:
                for name in shard.keys():  # noqa: SIM118  (not a dict)
                    if name in shard_of:
                        raise ValueError(f"model {self.name!r} has {name} in both {shard_of[name].name} and {filename}")
                    shard_of[name] = path
                    if name in wanted:
                        self._check_header(shard, name, wanted[name])
        if missing := [name for name in wanted if name not in shard_of]:
            raise ValueError(f"model {self.name!r} lacks tensor {missing[0]} ({len(missing)} missing in all)")
        return shard_of

    def _check_header(self, shard: Any, name: str, expected: tuple[int, ...]) -> None:
        header = shard.get_slice(name)
        dtype, shape = header.get_dtype(), tuple(header.get_shape())
        if dtype not in _DTYPES:
            raise ValueError(
                f"model {self.name!r}: {name} has unsupported dtype {dtype}; supported: {', '.join(_DTYPES)}"
            )
        if shape != expected:
            raise ValueError(f"model {self.name!r}: {name} has shape {shape}, but config.json implies {expected}")

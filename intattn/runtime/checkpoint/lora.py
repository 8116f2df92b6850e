"""A PEFT LoRA adapter: which of a model's tensors it changes, and the model with those changes merged in."""

import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...files import read_json_object
from ..config import Config
from .families import stored_name
from .hub import CONFIG_FILES, Folder, locate
from .lora_settings import MERGE_FIRST, LoraSettings
from .shards import Shape, Shards
from .weights import EMBEDDING, HEAD, TensorKey, WeightSource, tensor_shapes

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = CONFIG_FILES["adapter"], "adapter_model.safetensors"

# None stands for the adapter beside the checkpoint, if there is one, and False for no adapter.
AdapterChoice = str | os.PathLike[str] | Literal[False] | None
LocatedAdapter = Folder | Literal[False] | None

_PREFIX = "base_model.model."


def name_and_revision(adapter: object) -> tuple[str, str | None]:
    """Splits name@revision, unless the whole is a path on disk."""
    if not isinstance(adapter, str | os.PathLike):
        raise TypeError(f"adapter must be a hub name, a folder, False or None, not {adapter!r:.40}")
    whole = os.fspath(adapter)
    name, _, revision = whole.rpartition("@")
    return (name, revision) if name and not os.path.exists(os.path.expanduser(whole)) else (whole, None)


def locate_adapter(adapter: AdapterChoice) -> LocatedAdapter:
    return adapter if adapter is None or adapter is False else locate(*name_and_revision(adapter), "adapter")


def named_base(folder: Folder) -> object:
    """The model that the folder's adapter says it was trained on."""
    path = folder.find(ADAPTER_CONFIG)
    return read_json_object(path).get("base_model_name_or_path") if path else None


class Factors(NamedTuple):
    """The names of two stored matrices. An embedding's are transposed: its update is (B A)^T."""

    a: str
    b: str
    scale: Fraction
    transposed: bool


class Change(NamedTuple):
    replacement: str | None = None  # the name of a whole tensor, which stands in for the base model's
    factors: Factors | None = None


class Adapter:
    """Checks its settings and its tensors' headers against a config, and so needs no base weights."""

    def __init__(self, folder: Folder, config: Config) -> None:
        self.folder = folder
        self._owner = f"adapter {folder.name!r}"
        self._config = config
        settings = self._require(ADAPTER_CONFIG, "so it is not a PEFT adapter")
        try:
            self._settings = LoraSettings(read_json_object(settings))
        except ValueError as error:
            raise ValueError(f"{self._owner}: {error}") from None
        weights = self._require(ADAPTER_WEIGHTS, "and weights are read from safetensors only")
        self._shards = Shards(self._owner, [weights])
        self._unused = dict.fromkeys(self._shards)
        shapes = tensor_shapes(replace(config, tied_head=False))
        self._changes = {key: self._change(key, shape) for key, shape in shapes.items()}
        if self._unused:
            name = next(iter(self._unused))
            raise ValueError(
                f"{self._owner} has tensor {name!r:.120}, which is unsupported or fits no part of the model"
            )
        if all(change == Change() for change in self._changes.values()):
            raise ValueError(f"{self._owner} has no tensors")

    def changes(self, *, tied_head: bool) -> dict[TensorKey, Change]:
        """PEFT adds factors to one side of a tied pair only, but loads a whole tensor into the memory both share."""
        changes = dict(self._changes)
        if not tied_head:
            return changes
        for key, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if not changes[key].replacement and not self._settings.copies(self._module(other)):
                changes[key] = changes[key]._replace(replacement=self._changes[other].replacement)
        if self._settings.ties_head and self._changes[HEAD] == Change():
            changes[HEAD] = changes[EMBEDDING]
        return changes

    def read(self, name: str) -> np.ndarray:
        return self._shards.read(name)

    def add(self, factors: Factors, weights: np.ndarray) -> np.ndarray:
        from .merge import merge  # imports numba

        a, b = self.read(factors.a), self.read(factors.b)
        try:
            return merge(weights, *((a.T, b.T) if factors.transposed else (b, a)), factors.scale)
        except ValueError as error:
            raise ValueError(f"{self._owner}: cannot merge {factors.a}: {error}") from None

    def _require(self, filename: str, consequence: str) -> Path:
        path = self.folder.find(filename)
        if path is None:
            raise ValueError(f"{self._owner} has no {filename}, {consequence}")
        return path

    def _module(self, key: TensorKey) -> str:
        return stored_name(self._config, *key).rpartition(".")[0]

    def _take(self, *names: str) -> str | None:
        """Marks the first that is stored as used. Any other stays unused, and so is refused."""
        for stored in (prefix + name for name in names for prefix in (_PREFIX, "")):
            if stored in self._unused:
                del self._unused[stored]
                return stored
        return None

    def _change(self, key: TensorKey, shape: Shape) -> Change:
        module, _, part = stored_name(self._config, *key).rpartition(".")
        replacement = self._take(f"{module}.{part}", f"{module}.base_layer.{part}")
        if replacement:
            try:
                self._shards.check(replacement, shape, "the base model has")
            except ValueError as error:
                raise ValueError(f"{error}: {MERGE_FIRST}") from None
        return Change(replacement, self._factors(key, shape) if len(shape) == 2 else None)

    def _factors(self, key: TensorKey, shape: Shape) -> Factors | None:
        module, transposed = self._module(key), key == EMBEDDING
        names = [f"{module}.lora_embedding_{x}" if transposed else f"{module}.lora_{x}.weight" for x in "AB"]
        a, b = map(self._take, names)
        if a is None and b is None:
            return None
        if a is None or b is None:
            raise ValueError(f"{self._owner} lacks tensor {names[b is None]}")
        if not (self._settings.targets(module, key[1]) or (key == HEAD and self._settings.ties_head)):
            raise ValueError(f"{self._owner} has {a}, but its target_modules and their filters leave that module out")
        rank = self._settings.rank(module)
        outputs, inputs = shape[::-1] if transposed else shape
        for name, expected in ((a, (rank, inputs)), (b, (outputs, rank))):
            self._shards.check(name, expected, "its rank and the base model imply")
        return Factors(a, b, self._settings.scale(module), transposed)


class Adapted:
    """A `WeightSource` that merges each tensor as it is read. A tied head comes loose if it changes differently."""

    def __init__(self, base: WeightSource, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._changes = adapter.changes(tied_head=base.config.tied_head)
        still_tied = base.config.tied_head and self._changes[HEAD] == self._changes[EMBEDDING]
        self.config = replace(base.config, tied_head=still_tied)

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        replacement, factors = self._changes.get((role, layer), Change())
        weights = self._adapter.read(replacement) if replacement else self._base.tensor(role, layer)
        return self._adapter.add(factors, weights) if factors else weights

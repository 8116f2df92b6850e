"""A PEFT LoRA adapter: which of a model's tensors it changes, and the model with those changes merged in."""

import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...files import read_json_object
from ..architectures.config import Config
from ..architectures.names import Names, Place
from ..architectures.parts import EMBEDDING, HEAD, OWN_TABLE, TensorKey, tensor_shapes
from ..architectures.wrappers import is_text_tensor
from .hub import CONFIG_FILES, Folder, locate
from .lora_settings import MERGE_FIRST, LoraSettings
from .shards import Shards
from .weights import WeightSource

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
    rows: slice  # of B: those of this tensor, where the module is fused


class Change(NamedTuple):
    replacement: Place | None = None  # of a whole tensor, which stands in for the base model's
    factors: Factors | None = None


class Adapter:
    """Checks its settings and its tensors' headers against a config, and so needs no base weights."""

    def __init__(self, folder: Folder, config: Config, names: Names, *, is_wrapped: bool = False) -> None:
        self.folder = folder
        self._owner = f"adapter {folder.name!r}"
        settings = self._require(ADAPTER_CONFIG, "so it is not a PEFT adapter")
        try:
            self._settings = LoraSettings(read_json_object(settings))
        except ValueError as error:
            raise ValueError(f"{self._owner}: {error}") from None
        weights = self._require(ADAPTER_WEIGHTS, "and weights are read from safetensors only")
        self._shards = Shards(self._owner, [weights])
        self._unused = {name: None for name in self._shards if not is_wrapped or is_text_tensor(name)}
        self._places = names.places(tensor_shapes(replace(config, tied_head=False)))
        self._changes = {key: self._change(key, places) for key, places in self._places.items()}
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
            if not changes[key].replacement and not any(self._settings.copies(p.module) for p in self._places[other]):
                changes[key] = changes[key]._replace(replacement=self._changes[other].replacement)
        if self._settings.ties_head and self._changes[HEAD] == Change():
            changes[HEAD] = changes[EMBEDDING]
        return changes

    def read(self, place: Place) -> np.ndarray:
        return self._shards.read_place(place)

    def add(self, factors: Factors, weights: np.ndarray) -> np.ndarray:
        from .merge import merge  # imports numba

        a, b = self._shards.read(factors.a), self._shards.read(factors.b)
        try:
            return merge(
                weights, *((a.T, b[factors.rows].T) if factors.transposed else (b[factors.rows], a)), factors.scale
            )
        except ValueError as error:
            raise ValueError(f"{self._owner}: cannot merge {factors.a}: {error}") from None

    def _require(self, filename: str, consequence: str) -> Path:
        path = self.folder.find(filename)
        if path is None:
            raise ValueError(f"{self._owner} has no {filename}, {consequence}")
        return path

    def _take(self, *names: str) -> str | None:
        """Marks the first that is stored as used. Any other stays unused, and so is refused."""
        for stored in (prefix + name for name in names for prefix in (_PREFIX, "")):
            if stored in self._shards:
                self._unused.pop(stored, None)
                return stored
        return None

    def _change(self, key: TensorKey, places: list[Place]) -> Change:
        replacement = next(filter(None, map(self._replacement, places)), None)
        matrices = (place for place in places if len(place.shape) == 2)
        return Change(replacement, next(filter(None, (self._factors(key, place) for place in matrices)), None))

    def _replacement(self, place: Place) -> Place | None:
        if (name := self._take(place.name, f"{place.module}.base_layer{place.suffix}")) is None:
            return None
        try:
            self._shards.check(name, place.shape, "the base model has")
        except ValueError as error:
            raise ValueError(f"{error}: {MERGE_FIRST}") from None
        return place._replace(module=name, suffix="")

    def _factors(self, key: TensorKey, place: Place) -> Factors | None:
        module, transposed = place.module, key[0] in ("embedding", "positions", OWN_TABLE)
        names = [f"{module}.lora_embedding_{x}" if transposed else f"{module}.lora_{x}.weight" for x in "AB"]
        a, b = map(self._take, names)
        if a is None and b is None:
            return None
        if a is None or b is None:
            raise ValueError(f"{self._owner} lacks tensor {names[b is None]}")
        if not (self._settings.targets(module, key[1]) or (key == HEAD and self._settings.ties_head)):
            raise ValueError(f"{self._owner} has {a}, but its target_modules and their filters leave that module out")
        rank = self._settings.rank(module)
        outputs, inputs = place.shape[::-1] if transposed or place.is_transposed else place.shape
        for name, expected in ((a, (rank, inputs)), (b, (outputs, rank))):
            self._shards.check(name, expected, "its rank and the base model imply")
        outputs_taken = place.columns or (slice(None) if transposed else place.rows)
        return Factors(a, b, self._settings.scale(module), transposed, outputs_taken)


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

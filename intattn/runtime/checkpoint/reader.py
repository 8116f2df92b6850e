"""A float checkpoint in the transformers layout, read one tensor at a time without torch."""

import hashlib
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...files import read_json_object
from ..config import Config
from ..identity import AdapterName
from ..text.assets import RARE_TEXT_FILES, TEXT_FILES, TOOL_TEMPLATE_FILE, TextAssets
from .families import read_config, stored_name
from .hub import Folder, UnknownFileError, locate
from .lora import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    Adapted,
    Adapter,
    AdapterChoice,
    LocatedAdapter,
    locate_adapter,
    named_base,
)
from .shards import Shards
from .weights import EMBEDDING, HEAD, TensorKey, WeightSource, tensor_shapes

GGUF_REMEDY = "GGUF cannot be read: load the safetensors checkpoint that it was made from"

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TEMPLATE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE_FILE)


def declared_config(folder: Folder) -> Config:
    """What the config files say. It fetches nothing large, so an unsupported model is refused at little cost."""
    settings, generation = read_json_object(required_file(folder, _CONFIG)), folder.find(_GENERATION)
    try:
        return read_config(settings, read_json_object(generation) if generation else None)
    except ValueError as error:
        raise ValueError(f"model {folder.name!r}: {error}") from None


def fingerprint(model_stamp: str, adapter: LocatedAdapter) -> str:
    """Changes whenever a file that conversion reads does."""
    stamps = [model_stamp, adapter.stamp(ADAPTER_FILES + _TEMPLATE_FILES) if adapter else None]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]


class Checkpoint:
    """Made by `Checkpoint.open`, which checks the configs and every tensor's header but reads no weights."""

    def __init__(self, folder: Folder, adapter: LocatedAdapter = None) -> None:
        self.name, self.revision = folder.name, folder.commit
        self.has_own_adapter: bool | None = None  # known only once it was looked for, and found fit to use
        config = declared_config(folder)
        self._text_files = text_files(folder)
        chosen = self._adapter_beside(folder) if adapter is None else adapter
        self._adapter = Adapter(chosen, config) if chosen else None  # before the base weights are fetched
        self.adapter = AdapterName(chosen.name, chosen.commit) if chosen else None
        files = shard_names(folder)
        shards = Shards(f"model {self.name!r}", (required_file(folder, name) for name in files))
        self._stored = _StoredWeights(self.name, config, shards)
        if read_json_object(required_file(folder, _CONFIG)).get("auto_map") and (unused := self._stored.unused()):
            raise ValueError(
                f"model {self.name!r} has code of its own (auto_map), and tensors that {config.family} has no use for, "
                f"such as {unused[0]!r:.120}"
            )
        self.fingerprint = fingerprint(folder.stamp([_GENERATION, *self._text_files, *files]), chosen)

    @classmethod
    def open(
        cls, name_or_folder: str | os.PathLike[str], revision: str | None = None, adapter: AdapterChoice = None
    ) -> "Checkpoint":
        """A hub model that is already cached is used as it is, without asking for a newer commit."""
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"model must be a hub name or a folder, not {type(name_or_folder).__name__}")
        return cls(locate(os.fspath(name_or_folder), revision), locate_adapter(adapter))

    @property
    def config(self) -> Config:
        return self._weights.config

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """A new array: float32 if it was merged, else in the stored dtype. A tied model's head is its embedding."""
        return self._weights.tensor(role, layer)

    @cached_property
    def text_assets(self) -> TextAssets:
        text = TextAssets.from_files(self._text_files)
        own = _files_if_known(self._adapter.folder, _TEMPLATE_FILES) if self._adapter else {}
        if TextAssets.from_files(own).chat_template in (None, text.chat_template):
            return text
        others = {name: path for name, path in self._text_files.items() if not name.endswith(".jinja")}
        return text.with_templates_of(TextAssets.from_files(others | own))

    @cached_property
    def _weights(self) -> WeightSource:
        """On demand, since settling whether the head is tied may read weights, which a cached conversion spares."""
        return Adapted(self._stored, self._adapter) if self._adapter else self._stored

    def _adapter_beside(self, folder: Folder) -> Folder | None:
        try:
            present = folder.find(ADAPTER_CONFIG) is not None
        except UnknownFileError:
            if folder.at_hand(ADAPTER_WEIGHTS):
                raise
            # Few models have one, and caches that hold all the rest were often filled without asking.
            _warn(
                f"the hub cannot be asked whether {self.name!r} has an {ADAPTER_CONFIG}, so it runs without an "
                "adapter; load it once online, or pass adapter=False (--no-adapter)"
            )
            return None
        if present and folder.commit and (base := named_base(folder)) not in (None, self.name):
            raise ValueError(
                f"the adapter in {self.name!r} was trained on {base!r:.120}, so the weights beside it may already "
                f"include it: if so pass adapter=False (--no-adapter), and if not adapter={self.name!r} (--adapter)"
            )
        self.has_own_adapter = present
        return folder if present else None


class _StoredWeights:
    """The checkpoint's own tensors, found as transformers finds them."""

    def __init__(self, name: str, declared: Config, shards: Shards) -> None:
        self._name, self._declared, self._shards = name, declared, shards
        shapes = tensor_shapes(replace(declared, tied_head=False))
        self._names = {key: found for key in shapes if (found := self._spelling(key))}
        if declared.tied_head and (either := self._names.get(EMBEDDING) or self._names.get(HEAD)):
            self._names = dict.fromkeys((EMBEDDING, HEAD), either) | self._names
        for key, stored in self._names.items():
            shards.check(stored, shapes[key])
        if missing := [stored_name(declared, *key) for key in tensor_shapes(declared) if key not in self._names]:
            raise ValueError(f"model {name!r} lacks tensor {missing[0]} ({len(missing)} missing in all)")

    @cached_property
    def config(self) -> Config:
        """A stored head that differs from the embedding overrules tie_word_embeddings."""
        embedding, head = self._names[EMBEDDING], self._names[HEAD]
        if not self._declared.tied_head or embedding == head:
            return self._declared
        return replace(self._declared, tied_head=np.array_equal(self._shards.read(embedding), self._shards.read(head)))

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        if (role, layer) not in self._names:
            raise ValueError(f"model {self._name!r} has no tensor with role {role!r} and layer {layer!r}")
        return self._shards.read(self._names[role, layer])

    def unused(self) -> list[str]:
        """Early checkpoints also store RoPE's frequencies, which follow from the config."""
        return sorted(name for name in {*self._shards} - {*self._names.values()} if ".rotary_emb." not in name)

    def _spelling(self, key: TensorKey) -> str | None:
        """A model that was saved without its head has no "model." in its names."""
        name = stored_name(self._declared, *key)
        return next((form for form in (name, name.removeprefix("model.")) if form in self._shards), None)


def _warn(notice: str) -> None:
    warnings.warn(notice, RuntimeWarning, stacklevel=2)


def text_files(folder: Folder) -> dict[str, Path]:
    return _found_files(folder, TEXT_FILES) | _files_if_known(folder, RARE_TEXT_FILES)


def _files_if_known(folder: Folder, filenames: tuple[str, ...]) -> dict[str, Path]:
    """Offline, these count as absent unless they are known to exist: caches are often filled without asking."""
    files: dict[str, Path] = {}
    for name in filenames:
        with suppress(UnknownFileError):
            files |= _found_files(folder, (name,))
    return files


def _found_files(folder: Folder, filenames: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name in filenames if (path := folder.find(name))}


def required_file(folder: Folder, filename: str) -> Path:
    """If the file is missing, those that are there may say why."""
    if path := folder.find(filename):
        return path
    others = folder.filenames()
    has_weights = _WHOLE in others or _INDEX in others
    if ADAPTER_CONFIG in others and not has_weights:
        raise ValueError(
            f"{folder.name!r} is an adapter without its base model, which it names as {named_base(folder)!r:.120}: "
            f"load that, with adapter={folder.name!r} (--adapter)"
        )
    if any(name.lower().endswith(".gguf") for name in others) and not has_weights:
        raise ValueError(f"model {folder.name!r} has only GGUF weights, and {GGUF_REMEDY}")
    note = "" if filename == _CONFIG else " (weights are read from safetensors only)"
    raise ValueError(f"model {folder.name!r} has no {filename}{note}")


def shard_names(folder: Folder) -> list[str]:
    config = required_file(folder, _CONFIG)
    index: Path | None
    if (named := read_json_object(config).get("transformers_weights")) is None:
        # What is at hand is looked at first, so that a cached model needs no request for the other layout.
        index = None if folder.at_hand(_WHOLE) else folder.find(_INDEX)
    elif _is_beside(named, ".safetensors"):
        return [named]
    elif _is_beside(named, ".safetensors.index.json"):
        index = required_file(folder, named)
    else:
        raise ValueError(f"{config}: transformers_weights is {named!r:.80}, not a safetensors file or index beside it")
    if index is None:
        return [_WHOLE]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not _is_beside(name, ".safetensors"):
            raise ValueError(f"{index} names {name!r:.80}, which is not a .safetensors file beside it")
    return sorted(set(weight_map.values()))


def _is_beside(name: object, suffix: str) -> bool:
    is_plain = isinstance(name, str) and name.isprintable() and len(name) < 256 and Path(name).name == name
    return is_plain and str(name).endswith(suffix)

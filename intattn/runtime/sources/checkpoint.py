"""A float checkpoint in the transformers layout, read one tensor at a time without torch."""

import os
import warnings
from functools import cached_property

import numpy as np

from ...files import read_json_object
from ..architectures.config import Config
from ..architectures.families import FAMILIES
from ..architectures.family import Settings
from ..architectures.reading import read_config
from ..architectures.wrappers import is_wrapper, wrapped
from ..identity import AdapterName
from ..text.assets import TextAssets
from .files import TEMPLATE_FILES, files_if_known, fingerprint, open_shards, read_settings, shard_names, text_files
from .hub import Folder, UnknownFileError, locate
from .lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Adapted,
    Adapter,
    AdapterChoice,
    LocatedAdapter,
    locate_adapter,
    named_base,
)
from .weights import StoredWeights, WeightSource

_GENERATION = "generation_config.json"


def _declared_config(folder: Folder, settings: Settings, context: int | None) -> Config:
    """What the config files say. It fetches nothing large, so an unsupported model is refused at little cost."""
    generation = folder.find(_GENERATION)
    try:
        config = read_config(settings, read_json_object(generation) if generation else None, context)
    except ValueError as error:
        raise ValueError(f"model {folder.name!r}: {error}") from None
    config.checked_context(context)
    return config


class Checkpoint:
    """Made by `Checkpoint.open`, which checks the configs and every tensor's header but reads no weights."""

    def __init__(self, folder: Folder, adapter: LocatedAdapter = None, context: int | None = None) -> None:
        self.name, self.revision = folder.name, folder.commit
        self.has_own_adapter: bool | None = None  # known only once it was looked for, and found fit to use
        settings = read_settings(folder)
        config = _declared_config(folder, settings, context)
        self.is_text_half = is_wrapper(settings)
        names = wrapped(FAMILIES[config.family].names) if self.is_text_half else FAMILIES[config.family].names
        self._text_files = text_files(folder)
        self.adapter_folder = chosen = (self._adapter_beside(folder) if adapter is None else adapter) or None
        # Before the base weights are fetched.
        self._adapter = Adapter(chosen, config, names, is_wrapped=self.is_text_half) if chosen else None
        self.adapter = AdapterName(chosen.name, chosen.commit) if chosen else None
        files = shard_names(folder, settings)
        self._stored = StoredWeights(self.name, config, names, open_shards(folder, files))
        if settings.get("auto_map") and (unused := self._stored.unused()):
            raise ValueError(
                f"model {self.name!r} has code of its own (auto_map), and tensors that {config.family} has no use for, "
                f"such as {unused[0]!r:.120}"
            )
        self.fingerprint = fingerprint(folder.stamp([_GENERATION, *self._text_files, *files]), chosen)

    @classmethod
    def open(
        cls,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        adapter: AdapterChoice = None,
        context: int | None = None,
    ) -> "Checkpoint":
        """A hub model that is already cached is used as it is, without asking for a newer commit."""
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"model must be a hub name or a folder, not {type(name_or_folder).__name__}")
        return cls(locate(os.fspath(name_or_folder), revision), locate_adapter(adapter), context)

    @property
    def config(self) -> Config:
        return self._weights.config

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """A new array: float32 if it was merged, else in the stored dtype. A tied model's head is its embedding."""
        return self._weights.tensor(role, layer)

    @cached_property
    def text_assets(self) -> TextAssets:
        text = TextAssets.from_files(self._text_files)
        own = files_if_known(self._adapter.folder, TEMPLATE_FILES) if self._adapter else {}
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


def _warn(notice: str) -> None:
    warnings.warn(notice, RuntimeWarning, stacklevel=2)

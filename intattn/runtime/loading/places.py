"""What a caller's arguments name: a file or a checkpoint, and which of its conversions."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ... import tiers
from ..architectures.config import WEIGHTS
from ..architectures.encoder_config import AnyConfig
from ..formats.model_reader import ModelReader, holds_encoder
from ..sources.encoder_checkpoint import declares_encoder
from ..sources.files import GGUF_REMEDY
from ..sources.hub import locate
from ..sources.lora import AdapterChoice, name_and_revision
from ..tables.versions import MODEL_PRECISIONS

Location = str | os.PathLike[str]


class Choices(NamedTuple):
    """Those of `load`. None is the model's own, or the default."""

    revision: str | None = None
    weights: str | None = None
    precision: str | None = None
    adapter: AdapterChoice = None
    context: int | None = None
    tier: str | None = None
    threads: int | None = None

    def checked(self) -> "Choices":
        """What can be refused before any download."""
        for name, value, known in (
            ("weights", self.weights, WEIGHTS),
            ("a model's precision", self.precision, MODEL_PRECISIONS),
        ):
            if value is not None and not (isinstance(value, str) and value in known):
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r:.40}")
        return self._replace(tier=tiers.select(self.tier).name, threads=tiers.thread_count(self.threads))

    def check_file(self, path: Path, reader: ModelReader) -> None:
        """A converted file can change neither its weights nor its adapter."""
        config: AnyConfig = reader.config
        if self.context is not None:
            reader.config.checked_context(self.context)
        if not self._wants_adapter_of(reader):
            held = "no adapter" if reader.adapter is None else f"adapter {str(reader.adapter)!r:.200}"
            raise ValueError(f"{path} was converted with {held}, which cannot be changed: load its checkpoint instead")
        if self.weights not in (None, held := config.weights):
            raise ValueError(f"{path} holds {held} weights, which cannot be changed: load its checkpoint instead")

    def _wants_adapter_of(self, reader: ModelReader) -> bool:
        merged = reader.adapter
        if self.adapter is None or self.adapter is False:
            return self.adapter is None or merged is None
        name, revision = name_and_revision(self.adapter)
        return (
            merged is not None and _full_path(name) == _full_path(merged.name) and revision in (None, merged.revision)
        )


def converted_file(model: Location, revision: str | None = None) -> Path | None:
    """The path, if `model` names a file and not a folder or a hub repository."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a hub name, a folder or a file, not {type(model).__name__}")
    path = os.path.expanduser(model)
    if _is_gguf(path):
        raise ValueError(f"{os.fspath(model)!r:.200} names a GGUF file, and {GGUF_REMEDY}")
    if path.endswith(".safetensors") and not os.path.exists(path):
        raise ValueError(f"cannot load model {os.fspath(model)!r}: no such file")
    if not os.path.isfile(path):
        return None
    if revision is not None:
        raise ValueError(f"revision applies to hub models only, and {path} is a file")
    return Path(path)


def is_encoder(model: Location, revision: str | None = None) -> bool:
    """It fetches only small files."""
    path = converted_file(model)
    return holds_encoder(path) if path else declares_encoder(locate(os.fspath(model), revision))


def _is_gguf(path: str) -> bool:
    """A file goes by its first bytes, since some tools store it under its hash."""
    if not os.path.isfile(path):
        return path.lower().endswith(".gguf") and not os.path.isdir(path)
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _full_path(place: str) -> str:
    return os.path.abspath(os.path.expanduser(place))

"""From a hub name, a checkpoint folder or a converted file to a model that runs."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .. import tiers
from ..files import replacing
from .checkpoint.convert import convert
from .checkpoint.hub import Folder, locate
from .checkpoint.lora import AdapterChoice, LocatedAdapter, locate_adapter, name_and_revision
from .checkpoint.reader import GGUF_REMEDY, Checkpoint, declared_config
from .checkpoint.weights import WeightSource
from .config import Config
from .conversion_cache import ConversionCache
from .engine.engine import Engine
from .formats.model_file import ModelReader, is_model_file, model_digest, write_model
from .formats.tensors import Tensors, check_ranges
from .identity import AdapterName, Identity
from .model import Model
from .progress import progress
from .text.assets import TextAssets

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Location = str | os.PathLike[str]


class Parts(NamedTuple):
    """What a `Model` is made of."""

    engine: Engine
    text: TextAssets
    identity: Identity


def load(
    model: Location = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    adapter: AdapterChoice = None,
    context: int | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Opens a hub name, a checkpoint folder or a converted file. A checkpoint is converted once, and cached.

    `adapter` is a LoRA folder or hub name to merge in; False leaves out one that lies beside the checkpoint.
    """
    parts = load_parts(model, revision=revision, adapter=adapter, context=context, tier=tier, threads=threads)
    return Model(*parts, context)


def load_parts(
    model: Location,
    *,
    revision: str | None,
    adapter: AdapterChoice = None,
    context: int | None = None,
    tier: str | None,
    threads: int | None,
) -> Parts:
    """`context` is no part of the result. A bad one is refused before weights are fetched or converted."""
    tier, threads = tiers.select(tier).name, tiers.thread_count(threads)  # refused before any download
    if path := converted_file(model):
        if revision is not None:
            raise ValueError(f"revision applies to hub models only, and {path} is a file")
        with _reader(path) as reader:
            reader.config.checked_context(context)
            _check_merged_adapter(path, reader.adapter, adapter)
        return _read(path, tier, threads)
    located_adapter = locate_adapter(adapter)
    return _through_cache(locate(os.fspath(model), revision), located_adapter, context, tier, threads)


def from_source(
    source: WeightSource,
    *,
    name: str,
    text: TextAssets | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Converts in memory, silently, and writes nothing."""
    text = text or TextAssets()
    tensors = _bounded(convert(source, tiers.backend(tier), tiers.thread_count(threads)), name)
    identity = Identity(name, None, model_digest(source.config, tensors, text), None)
    return Model(_consume(source.config, tensors, tier, threads), text, identity)


def convert_to_file(
    model: Location,
    output: Location,
    *,
    revision: str | None,
    adapter: AdapterChoice = None,
    tier: str | None,
    threads: int | None,
) -> Identity:
    tier, threads, path = tiers.select(tier).name, tiers.thread_count(threads), Path(output).expanduser()
    if converted_file(model):
        raise ValueError(f"{model} is a file; only a hub name or a checkpoint folder can be converted")
    # A checkpoint's weights have the same suffix, so a slip could destroy them.
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_model_file(path))):
        raise ValueError(f"{output} exists and is not an intattn model file, so it is not replaced")
    with replacing(path) as file:  # opened first, so that a bad path costs no download
        source = Checkpoint.open(model, revision, adapter)
        digest = _write(file, source, source.text_assets, _convert(source, tier, threads))
    return _identity(source, digest, os.path.abspath(path))


def converted_file(model: Location) -> Path | None:
    """The path, if `model` names a file and not a folder or a hub repository."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a hub name, a folder or a file, not {type(model).__name__}")
    path = os.path.expanduser(model)
    if _is_gguf(path):
        raise ValueError(f"{os.fspath(model)!r:.200} names a GGUF file, and {GGUF_REMEDY}")
    if path.endswith(".safetensors") and not os.path.exists(path):
        raise ValueError(f"cannot load model {os.fspath(model)!r}: no such file")
    return Path(path) if os.path.isfile(path) else None


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("INTATTN_CACHE") or os.path.join(home, "intattn"))))


def _is_gguf(path: str) -> bool:
    """A file goes by its first bytes, since some tools store it under its hash."""
    if not os.path.isfile(path):
        return path.lower().endswith(".gguf") and not os.path.isdir(path)
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _check_merged_adapter(path: Path, merged: AdapterName | None, wanted: AdapterChoice) -> None:
    """A converted file can neither gain an adapter nor lose one."""
    if wanted is None or (wanted is False and merged is None):
        return
    if wanted is not False:
        name, revision = name_and_revision(wanted)
        if merged and _same_place(name, merged.name) and revision in (None, merged.revision):
            return
    held = "no adapter" if merged is None else f"adapter {str(merged)!r:.200}"
    raise ValueError(f"{path} was converted with {held}, which cannot be changed: load its checkpoint instead")


def _same_place(first: str, second: str) -> bool:
    return os.path.abspath(os.path.expanduser(first)) == os.path.abspath(os.path.expanduser(second))


@contextmanager
def _reader(path: Path) -> Iterator[ModelReader]:
    try:
        with path.open("rb") as file:
            yield ModelReader(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _read(path: Path, tier: str, threads: int) -> Parts:
    with _reader(path) as reader:
        engine = Engine(reader.config, reader, tier, threads)
    identity = Identity(reader.name, reader.revision, reader.digest, os.path.abspath(path), reader.adapter)
    return Parts(engine, reader.text, identity)


def _through_cache(folder: Folder, adapter: LocatedAdapter, context: int | None, tier: str, threads: int) -> Parts:
    cache = ConversionCache(cache_folder(), folder)
    commit_entry = cache.commit_entry(adapter)
    parts = _read_entry(commit_entry, tier, threads) if commit_entry else None
    if parts is None:
        declared_config(folder).checked_context(context)
        source = Checkpoint(folder, adapter)
        entry = cache.entry(source.fingerprint)
        parts = _read_entry(entry, tier, threads) if entry != commit_entry else None
        parts = parts or _write_entry(entry, source, tier, threads)
        if source.known_without_adapter:
            cache.note_no_adapter()
    # A folder has many spellings, and the entry holds the first that was used.
    merged = parts.identity.adapter and parts.identity.adapter._replace(name=(adapter or folder).name)
    return parts._replace(identity=parts.identity._replace(name=folder.name, adapter=merged))


def _read_entry(path: Path, tier: str, threads: int) -> Parts | None:
    try:
        return _read(path, tier, threads) if os.path.isfile(path) else None
    except ValueError as error:
        warnings.warn(f"converting again, since the cached {error}", RuntimeWarning, stacklevel=5)
        return None


def _write_entry(path: Path, source: Checkpoint, tier: str, threads: int) -> Parts:
    text, tensors = source.text_assets, _convert(source, tier, threads)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            identity = _identity(source, _write(file, source, text, tensors), str(path))
    except OSError as error:
        notice = f"the conversion is not cached ({error.strerror}); set INTATTN_CACHE to a folder that can be written"
        warnings.warn(notice, RuntimeWarning, stacklevel=5)
        identity = _identity(source, model_digest(source.config, tensors, text), None)
    return Parts(_consume(source.config, tensors, tier, threads), text, identity)


def _write(file: BinaryIO, source: Checkpoint, text: TextAssets, tensors: Tensors) -> str:
    return write_model(
        file, source.config, tensors, text, name=source.name, revision=source.revision, adapter=source.adapter
    )


def _identity(source: Checkpoint, digest: str, path: str | None) -> Identity:
    return Identity(source.name, source.revision, digest, path, source.adapter)


def _convert(source: Checkpoint, tier: str, threads: int) -> Tensors:
    with progress(f"Converting {source.name} to integers") as advance:
        return _bounded(convert(source, tiers.backend(tier), threads, advance), source.name)


def _bounded(tensors: Tensors, name: str) -> Tensors:
    """What a reader would refuse is neither run nor written."""
    try:
        for item in tensors.items():
            check_ranges(*item)
    except ValueError as error:
        raise ValueError(f"model {name!r} is beyond the integer formats: {error}") from None
    return tensors


def _consume(config: Config, tensors: Tensors, tier: str | None, threads: int | None) -> Engine:
    """Empties `tensors`, so that each matrix is freed once it is packed."""
    return Engine(config, ((name, tensors.pop(name)) for name in list(tensors)), tier, threads)

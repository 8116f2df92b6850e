"""From a hub name, a checkpoint folder or a converted file to a model that runs."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import tiers
from ..files import replacing
from ..fixed import ARITHMETIC_VERSION
from .checkpoint.convert import convert
from .checkpoint.reader import Checkpoint
from .checkpoint.weights import WeightSource
from .config import Config
from .engine.engine import Engine
from .formats.model_file import ModelReader, is_model_file, model_digest, write_model
from .formats.tensors import Tensors, check_ranges
from .identity import Identity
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
    context: int | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Opens a hub name, a checkpoint folder or a converted file. A checkpoint is converted once, and cached."""
    return Model(*load_parts(model, revision=revision, tier=tier, threads=threads), context)


def load_parts(model: Location, *, revision: str | None, tier: str | None, threads: int | None) -> Parts:
    tier, threads = tiers.select(tier).name, tiers.thread_count(threads)  # refused before any download
    if path := converted_file(model):
        if revision is not None:
            raise ValueError(f"revision applies to hub models only, and {path} is a file")
        return _read(path, tier, threads)
    return _through_cache(Checkpoint.open(model, revision), tier, threads)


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
    model: Location, output: Location, *, revision: str | None, tier: str | None, threads: int | None
) -> Identity:
    tier, threads, path = tiers.select(tier).name, tiers.thread_count(threads), Path(output).expanduser()
    if converted_file(model):
        raise ValueError(f"{model} is a file; only a hub name or a checkpoint folder can be converted")
    # A checkpoint's weights have the same suffix, so a slip could destroy them.
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_model_file(path))):
        raise ValueError(f"{output} exists and is not an intattn model file, so it is not replaced")
    with replacing(path) as file:  # opened first, so that a bad path costs no download
        source = Checkpoint.open(model, revision)
        text, tensors = source.text_assets, _convert(source, tier, threads)
        digest = write_model(file, source.config, tensors, text, name=source.name, revision=source.revision)
    return Identity(source.name, source.revision, digest, os.path.abspath(path))


def converted_file(model: Location) -> Path | None:
    """The path, if `model` names a file and not a folder or a hub repository."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a hub name, a folder or a file, not {type(model).__name__}")
    path = os.path.expanduser(model)
    if path.endswith(".safetensors") and not os.path.exists(path):
        raise ValueError(f"cannot load model {os.fspath(model)!r}: no such file")
    return Path(path) if os.path.isfile(path) else None


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("INTATTN_CACHE") or os.path.join(home, "intattn"))))


@contextmanager
def _reader(path: Path) -> Iterator[ModelReader]:
    try:
        with path.open("rb") as file:
            yield ModelReader(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _read(path: Path, tier: str, threads: int) -> Parts:
    with _reader(path) as reader:
        engine = Engine(reader.config, reader.tensors(), tier, threads)
    return Parts(
        engine,
        reader.text,
        Identity(reader.name, reader.revision, reader.digest, os.path.abspath(path), reader.adapter),
    )


def _through_cache(source: Checkpoint, tier: str, threads: int) -> Parts:
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII).lstrip(".")[:64] or "model"
    path = cache_folder() / f"{label}-{source.fingerprint}-f1a{ARITHMETIC_VERSION}.safetensors"
    if os.path.isfile(path):
        try:
            engine, text, identity = _read(path, tier, threads)
            return Parts(engine, text, identity._replace(name=source.name))  # a folder has many spellings
        except ValueError as error:
            warnings.warn(f"converting again, since the cached {error}", RuntimeWarning, stacklevel=4)
    text, tensors = source.text_assets, _convert(source, tier, threads)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            digest = write_model(file, source.config, tensors, text, name=source.name, revision=source.revision)
        identity = Identity(source.name, source.revision, digest, str(path))
    except OSError as error:
        notice = f"the conversion is not cached ({error.strerror}); set INTATTN_CACHE to a folder that can be written"
        warnings.warn(notice, RuntimeWarning, stacklevel=4)
        identity = Identity(source.name, source.revision, model_digest(source.config, tensors, text), None)
    return Parts(_consume(source.config, tensors, tier, threads), text, identity)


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

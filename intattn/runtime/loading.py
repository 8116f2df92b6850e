"""From a hub name, a checkpoint folder or a converted file to a model that runs."""

import os
import warnings
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .. import tiers
from ..checks import integer
from ..files import replacing
from .checkpoint.hub import Folder, locate
from .checkpoint.lora import AdapterChoice, LocatedAdapter, locate_adapter, name_and_revision
from .checkpoint.outliers import int8_trouble
from .checkpoint.reader import GGUF_REMEDY, Checkpoint, declared_config
from .checkpoint.weights import WeightSource
from .config import WEIGHTS, Config, Weights
from .conversion_cache import ConversionCache, cache_folder, read_entry, write_entry
from .derived import check_export
from .encoding.checkpoint import EncoderCheckpoint, declares_encoder
from .encoding.convert import Converted
from .engine.engine import Engine
from .formats.model_file import (
    ModelReader,
    holds_encoder,
    is_model_file,
    model_digest,
    opened_encoder,
    opened_model,
    write_model,
)
from .formats.tensors import Tensors
from .formats.versions import MODEL_PRECISIONS, PLAIN_PRECISION
from .identity import AdapterName, Identity, digest_at
from .model import Model
from .progress import progress
from .recipe import Recipe
from .text.assets import TextAssets

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Location = str | os.PathLike[str]

_DECODER_FACTS = ("weights", "family", "vocab", "context", "layers", "hidden", "heads", "kv_heads", "head_dim")
_ENCODER_FACTS = ("family", "vocab", "max_tokens", "layers", "hidden", "heads", "pooling", "output", "dimensions")


class Parts(NamedTuple):
    """What a `Model` is made of."""

    engine: Engine
    text: TextAssets
    identity: Identity


def load(
    model: Location = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    weights: str | None = None,
    precision: str | None = None,
    adapter: AdapterChoice = None,
    context: int | None = None,
    draft: Location | Model | None = None,
    memory: int | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Opens a hub name, a checkpoint folder or a converted file. A checkpoint is converted once, and cached.

    `weights` is "int8", or one of "fit8", "fit6" and "fit4", which take minutes to fit. A converted file has its own.
    `precision` is "int8" or "fast", which gives other bits from the same weights. A converted file has its own default.
    `adapter` is a LoRA folder or hub name to merge in; False leaves out one that lies beside the checkpoint.
    `draft` is a smaller model with the same vocabulary, whose guesses speed up decoding and change no result.
    `memory` is the bytes for keys and values, a named draft's included. Requests wait rather than pass it.
    """
    _checked_weights(weights)
    memory = None if memory is None else integer(memory, "memory (in bytes)", 1, 2**62)
    if not isinstance(draft, str | os.PathLike | Model | None):
        raise TypeError(f"draft must be a Model, a hub name, a folder or a file, not {type(draft).__name__}")
    # The draft first, since a wrong name should not wait for a fit.
    parts_of = partial(load_parts, precision=precision, tier=tier, threads=threads)
    guesser = draft if isinstance(draft, Model | None) else parts_of(draft, revision=None)
    parts = parts_of(model, revision=revision, weights=weights, adapter=adapter, context=context)
    if isinstance(guesser, Parts):
        return Model(*parts, context, Model(*guesser), memory, shares_memory=True)
    return Model(*parts, context, guesser, memory)


def load_parts(
    model: Location,
    *,
    revision: str | None,
    weights: str | None = None,
    precision: str | None = None,
    adapter: AdapterChoice = None,
    context: int | None = None,
    tier: str | None,
    threads: int | None,
) -> Parts:
    """`context` is no part of the result. A bad one is refused before weights are fetched or converted."""
    tier, threads = tiers.select(tier).name, tiers.thread_count(threads)  # refused before any download
    chosen = _checked_weights(weights)
    check_precision(precision)
    if path := converted_file(model):
        refuse_revision(path, revision)
        with opened_model(path) as reader:
            reader.config.checked_context(context)
            _check_merged_adapter(path, reader.adapter, adapter)
            if weights not in (None, held := reader.config.weights):
                raise ValueError(f"{path} holds {held} weights, which cannot be changed: load its checkpoint instead")
        parts = _read(path, precision, tier, threads)
        return parts._replace(identity=parts.identity._replace(file=os.fspath(model)))
    located_adapter, recipe = locate_adapter(adapter), Recipe(chosen, tier, threads)
    return _through_cache(locate(os.fspath(model), revision), located_adapter, context, recipe, precision)


def from_source(
    source: WeightSource,
    *,
    name: str,
    text: TextAssets | None = None,
    weights: Weights = "int8",
    precision: str = PLAIN_PRECISION,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Converts in memory, silently, and writes nothing."""
    text = text or TextAssets()
    recipe = Recipe(weights, tiers.select(tier).name, tiers.thread_count(threads))
    config, tensors = recipe.config(source), recipe.tensors(source, name, text, lambda done, total: None)
    digest = digest_at(precision, model_digest(config, tensors, text), text.amendments)
    identity = Identity(name, None, digest, None, weights=weights, precision=precision)
    return Model(recipe.consume(config, tensors, precision), text, identity)


def convert_to_file(
    model: Location,
    output: Location,
    *,
    revision: str | None,
    weights: str | None = None,
    precision: str | None = None,
    adapter: AdapterChoice = None,
    tier: str | None,
    threads: int | None,
) -> Identity:
    recipe = Recipe(_checked_weights(weights), tiers.select(tier).name, tiers.thread_count(threads))
    check_precision(precision)
    precision = precision or PLAIN_PRECISION
    if converted_file(model):
        raise ValueError(f"{model} is a file; only a hub name or a checkpoint folder can be converted")
    path = replaceable_path(output)
    with replacing(path) as file:  # opened first, so that a bad path costs no download
        folder = locate(os.fspath(model), revision)
        if declares_encoder(folder):
            if recipe.weights != "int8" or adapter:
                raise ValueError(f"{folder.name!r} is an encoder, which takes neither weights nor an adapter")
            digest = Converted(EncoderCheckpoint(folder), recipe.tier, recipe.threads).write(file, precision)
            return Identity(folder.name, folder.commit, digest, os.path.abspath(path), precision=precision)
        source = Checkpoint(folder, locate_adapter(adapter))
        digest = _write(file, source, recipe.config(source), _convert(source, recipe), precision)
    identity = _identity(source, recipe, digest, os.path.abspath(path), precision)
    return identity.with_amendments(source.text_assets.amendments)


def replaceable_path(output: Location) -> Path:
    """Where a model file may be written. A checkpoint's weights have the same suffix, so a slip could destroy them."""
    path = Path(output).expanduser()
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_model_file(path))):
        raise ValueError(f"{output} exists and is not an intattn model file, so it is not replaced")
    return path


def describe_file(model: Location, threads: int | None, precision: str | None = None) -> dict[str, Any]:
    """What a converted file holds. All of it is read, so its digest is checked, but no weights are kept."""
    if (path := converted_file(model)) is None:
        raise ValueError(f"{os.fspath(model)} is not a model file; `intattn convert` writes one from a checkpoint")
    check_precision(precision)
    reader: ModelReader
    with opened_encoder(path, precision) if holds_encoder(path) else opened_model(path, precision) as reader:
        reader.check(tiers.thread_count(threads))
    config, text = reader.config, reader.text
    identity = Identity(
        reader.name, reader.revision, reader.digest, None, export=reader.export, precision=reader.precision
    )
    if isinstance(config, Config):
        identity = identity.with_amendments(text.amendments)
        check_export(identity._replace(file=str(path)), config, text)
    facts = {"name": reader.name, "revision": reader.revision, "adapter": reader.adapter and str(reader.adapter)}
    sizes = _DECODER_FACTS if isinstance(config, Config) else _ENCODER_FACTS
    return {
        **facts,
        "not_checked": [name for name, claim in facts.items() if claim is not None],  # no digest covers them
        "digest": identity.full_digest or identity.digest,
        **({"amendments": sorted(text.amendments)} if text.amendments else {}),
        **({"export": reader.export} if reader.export else {}),
        "format": reader.version,
        "bytes": path.stat().st_size,
        "precision": reader.precision,
        **{name: getattr(config, name) for name in sizes},
        "text": [name for name in ("tokenizer_json", "chat_template") if getattr(text, name) is not None],
        "config": asdict(config),
    }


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


def refuse_revision(path: Path, revision: str | None) -> None:
    if revision is not None:
        raise ValueError(f"revision applies to hub models only, and {path} is a file")


def check_precision(precision: object) -> None:
    """None is the model's own."""
    if precision is not None and not (isinstance(precision, str) and precision in MODEL_PRECISIONS):
        raise ValueError(f"a model's precision must be one of {', '.join(MODEL_PRECISIONS)}, not {precision!r:.40}")


def _checked_weights(weights: object) -> Weights:
    for known in WEIGHTS:
        if (weights if weights is not None else "int8") == known:
            return known
    raise ValueError(f"weights must be one of {', '.join(WEIGHTS)}, not {weights!r:.40}")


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


def _read(path: Path, precision: str | None, tier: str, threads: int) -> Parts:
    with opened_model(path, precision) as reader:
        engine = Engine(reader.config, reader, tier, threads, reader.precision)
    source, weights = os.path.abspath(path), reader.config.weights
    identity = Identity(reader.name, reader.revision, reader.digest, source, reader.adapter, weights)
    return Parts(engine, reader.text, identity._replace(export=reader.export, precision=reader.precision))


def _through_cache(
    folder: Folder, adapter: LocatedAdapter, context: int | None, recipe: Recipe, precision: str | None
) -> Parts:
    """One entry serves every precision."""
    read = partial(_read, precision=precision, tier=recipe.tier, threads=recipe.threads)
    cache = ConversionCache(cache_folder(), folder, recipe.weights)
    commit_entry = cache.commit_entry(adapter)
    parts = read_entry(commit_entry, read) if commit_entry else None
    if parts is None:
        declared_config(folder).checked_context(context)
        source = Checkpoint(folder, adapter)
        entry = cache.entry(source.fingerprint)
        parts = read_entry(entry, read) if entry != commit_entry else None
        parts = parts or _write_entry(entry, source, recipe, precision or PLAIN_PRECISION)
        if source.has_own_adapter is not None:
            cache.note_adapter(source.has_own_adapter)
    # A folder has many spellings, and the entry holds the first that was used.
    merged = parts.identity.adapter and parts.identity.adapter._replace(name=(adapter or folder).name)
    return parts._replace(identity=parts.identity._replace(name=folder.name, adapter=merged))


def _write_entry(path: Path, source: Checkpoint, recipe: Recipe, precision: str) -> Parts:
    text, config, tensors = source.text_assets, recipe.config(source), _convert(source, recipe)
    written = write_entry(path, lambda file: _write(file, source, config, tensors, PLAIN_PRECISION))
    digest = digest_at(precision, written or model_digest(config, tensors, text), text.amendments)
    identity = _identity(source, recipe, digest, str(path) if written else None, precision)
    return Parts(recipe.consume(config, tensors, precision), text, identity)


def _write(file: BinaryIO, source: Checkpoint, config: Config, tensors: Tensors, precision: str) -> str:
    text, name, revision, adapter = source.text_assets, source.name, source.revision, source.adapter
    return write_model(file, config, tensors, text, name=name, revision=revision, adapter=adapter, precision=precision)


def _identity(source: Checkpoint, recipe: Recipe, digest: str, path: str | None, precision: str) -> Identity:
    return Identity(source.name, source.revision, digest, path, source.adapter, recipe.weights, precision=precision)


def _convert(source: Checkpoint, recipe: Recipe) -> Tensors:
    is_plain = recipe.weights == "int8"
    task = f"Converting {source.name} to integers" if is_plain else f"Fitting {recipe.weights} weights to {source.name}"
    text = source.text_assets  # first, since a fault in it should not wait for the weights
    with progress(task, is_long=not is_plain) as advance:
        tensors = recipe.tensors(source, source.name, text, advance)
    if is_plain and (cause := int8_trouble(source)):
        remedy = 'weights="fit8" (--weights fit8) copes with that'
        warnings.warn(f"int8 will be inaccurate on {source.name!r}: {cause}; {remedy}", RuntimeWarning, stacklevel=6)
    return tensors

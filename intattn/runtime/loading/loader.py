"""From a hub name, a checkpoint folder or a converted file to a model or an encoder that runs."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ... import tiers
from ...backend import Array
from ...checks import integer
from ..architectures.config import Config
from ..architectures.encoder_config import AnyConfig, EncoderConfig
from ..architectures.reading import DEFAULT_ENCODER, DEFAULT_MODEL
from ..conversion.recipe import Conversion, Recipe, default_precision
from ..encoder import Encoder
from ..engine.encoder_engine import EncoderEngine
from ..engine.engine import Engine
from ..engine.packing import TensorStream
from ..formats.model_layout import hashes_of, model_digest
from ..formats.model_reader import ModelReader, opened_file, read_header
from ..identity import AdapterName, Identity, digest_at
from ..model import Model
from ..sources.hub import locate
from ..sources.lora import AdapterChoice, locate_adapter
from ..sources.weights import WeightSource
from ..tables.versions import PLAIN_PRECISION
from ..text.assets import TextAssets
from ..text.encoder_text import EncoderText
from .cache import ConversionCache, write_entry
from .converting import Converter
from .entries import cache_folder, find_by_digest, hold_for, keep_for_pickles, remove_replaced
from .places import Choices, Location, converted_file

Result = TypeVar("Result")


class Opened(NamedTuple):
    """What a `Model` or an `Encoder` is made of."""

    engine: Any  # an Engine or an EncoderEngine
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

    `weights` is "int8" or "even8", or one of "fit8", "fit6" and "fit4", which take minutes to fit.
    `precision` is "int8" or "fast", which gives other bits from the same weights.
    Both defaults follow from the checkpoint. A converted file has its own weights, and its own default precision.
    `adapter` is a LoRA folder or hub name to merge in; False leaves out one that lies beside the checkpoint.
    `draft` is a smaller model with the same vocabulary, whose guesses speed up decoding and change no result.
    `memory` is the bytes for the caches, a named draft's included. Requests wait rather than pass it.
    """
    choices = Choices(revision, weights, precision, adapter, context, tier, threads).checked()._asdict()
    memory = None if memory is None else integer(memory, "memory (in bytes)", 1, 2**62)
    if isinstance(draft, Model | None):
        return Model(*open_model(model, **choices), context, draft, memory)
    if not isinstance(draft, str | os.PathLike):
        raise TypeError(f"draft must be a Model, a hub name, a folder or a file, not {type(draft).__name__}")
    # The draft first, since a wrong name should not wait for a fit.
    guesser = Model(*open_model(draft, precision=precision, tier=tier, threads=threads))
    return Model(*open_model(model, **choices), context, guesser, memory, shares_memory=True)


def load_encoder(
    model: Location = DEFAULT_ENCODER,
    *,
    revision: str | None = None,
    weights: str | None = None,
    precision: str | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Encoder:
    """Opens a hub name, a checkpoint folder or a converted file. A checkpoint is converted once, and cached.

    `weights` is "int8" or "even8". The default is the second only for a checkpoint on which the first would be poor.
    `precision` is "int8" or "fast", which gives other bits from the same weights. A converted file has its own default.
    """
    choices = Choices(revision, weights, precision, tier=tier, threads=threads)
    engine, text, identity = open_model(model, EncoderConfig, **choices._asdict())
    return Encoder(engine, EncoderText(text, engine.config), identity)


def open_model(model: Location, kind: type[AnyConfig] = Config, **options: Any) -> Opened:
    """`options` are `Choices`. A bad `context` is refused before weights are fetched or converted."""
    choices = Choices(**options).checked()

    def in_memory(converter: Converter, conversion: Conversion) -> Opened:
        source = converter.source
        return _in_memory(conversion, source.text_assets, choices, source.name, source.revision, source.adapter)

    return through_file(model, choices, kind, partial(_read, kind, choices), in_memory)


class Found(NamedTuple):
    """The file that holds a model, and what only the way to it tells."""

    path: Path
    precision: str
    names: dict[str, Any]  # of an Identity


def through_file(
    model: Location,
    choices: Choices,
    kind: type[AnyConfig],
    read: Callable[[Found], Result],
    uncached: Callable[[Converter, Conversion], Result],
) -> Result:
    """Reads the model's own file or its entry in the cache, which it makes if need be. One serves every precision."""
    if path := converted_file(model, choices.revision):
        header = read_header(path, kind)
        choices.check_file(path, header)
        return read(
            Found(path, choices.precision or header.precision, {"file": os.fspath(model)} if kind is Config else {})
        )
    adapter = locate_adapter(choices.adapter)
    folder = locate(os.fspath(model), choices.revision)

    def read_entry(entry: Path, header: ModelReader) -> Result:
        # A folder has many spellings, and the entry holds the first that was used.
        merged = header.adapter and header.adapter._replace(name=(adapter or folder).name)
        precision = choices.precision or default_precision(header.config)
        result = read(Found(entry, precision, {"name": folder.name, "adapter": merged}))
        remove_replaced(entry)
        return result

    cache = ConversionCache(cache_folder(), folder, kind, choices)
    if (result := cache.read_commit(adapter if kind is Config else False, read_entry)) is not None:
        return result
    converter = Converter(kind, folder, adapter, choices)
    source = converter.source
    if (result := cache.read(source.adapter_folder, source.fingerprint, read_entry)) is None:
        with converter.conversion() as conversion:
            entry = cache.entry(source.adapter_folder, source.fingerprint, conversion.config, converter.makes_default)
            if not write_entry(entry, lambda file: converter.write(file, conversion, PLAIN_PRECISION)):
                return uncached(converter, conversion)
        result = read_entry(entry, read_header(entry, kind))
    cache.note_adapter(source.has_own_adapter)
    return result


def from_source(
    source: WeightSource,
    *,
    name: str,
    text: TextAssets | None = None,
    weights: str | None = None,
    precision: str | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Model:
    """Converts in memory, silently, and writes nothing."""
    choices, text = (
        Choices(weights=weights, precision=precision, tier=tier, threads=threads).checked(),
        text or TextAssets(),
    )
    recipe = Recipe(source, name, text, choices.tier, choices.threads)
    return Model(*_in_memory(recipe.conversion(weights or recipe.default_weights()), text, choices, name))


def prepare_pickle(identity: Identity) -> None:
    if identity.source is None:
        raise TypeError(f"{identity.name} cannot be pickled: it was made in memory, and has no file to refer to")
    keep_for_pickles(Path(identity.source))


def reopen(identity: Identity, tier: str, threads: int, kind: type[AnyConfig]) -> Opened:
    """What a pickle refers to, with the pickle's own names. If its file is gone, the cache may have another like it."""
    path = Path(str(identity.source))
    if not path.exists():
        path = next(find_by_digest(identity.digest, identity.precision), path)
    known_tier = tier if tier in tiers.available_tiers() else None
    engine, text, found = open_model(path, kind, precision=identity.precision, tier=known_tier, threads=threads)
    full_digest = found.with_amendments(text.amendments).full_digest if kind is Config else None
    if found.digest != identity.digest or identity.full_digest not in (None, full_digest):
        raise ValueError(
            f"{identity.source} no longer holds the {'model' if kind is Config else 'encoder'} that was pickled"
        )
    keep_for_pickles(path)
    return Opened(engine, text, identity._replace(source=str(path)))


def _engine(config: AnyConfig, tensors: TensorStream, choices: Choices, precision: str) -> Engine | EncoderEngine:
    if isinstance(config, Config):
        return Engine(config, tensors, choices.tier, choices.threads, precision)
    return EncoderEngine(config, tensors, choices.tier, choices.threads, precision)


def _read(kind: type[AnyConfig], choices: Choices, found: Found) -> Opened:
    with opened_file(found.path, kind, found.precision) as reader:
        engine = _engine(reader.config, reader, choices, reader.precision)
    hold_for(engine, found.path)
    return Opened(engine, reader.text, reader.identity._replace(**found.names))


def _in_memory(
    conversion: Conversion,
    text: TextAssets,
    choices: Choices,
    name: str,
    revision: str | None = None,
    adapter: AdapterName | None = None,
) -> Opened:
    config, hashes = conversion.config, dict[str, str]()

    def hashed() -> Iterator[tuple[str, Array]]:
        for tensors in conversion.tensors():
            hashes.update(hashes_of(tensors))
            yield from tensors.items()

    precision = choices.precision or default_precision(config)
    engine = _engine(config, hashed(), choices, precision)
    digest = digest_at(precision, model_digest(config, hashes, text), text.amendments)
    return Opened(engine, text, Identity(name, revision, digest, None, adapter, config.weights, precision=precision))

"""Writing a model's file, writing its export for C and the page, and describing either."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from ... import tiers
from ...backend import Array
from ...writing import replacing
from ..architectures.config import Config
from ..architectures.encoder_config import EncoderConfig
from ..conversion.derived import check_export, derived_tensors
from ..conversion.recipe import default_precision
from ..formats.model_layout import export_digest, hashes_of
from ..formats.model_reader import is_model_file, opened_file, whole_tensor
from ..formats.model_writer import ModelWriter
from ..formats.tensors import DERIVED
from ..identity import Identity
from ..sources.encoder_checkpoint import declares_encoder
from ..sources.hub import locate
from ..sources.lora import locate_adapter
from .converting import Converter
from .loader import Found, through_file
from .places import Choices, Location, converted_file

_DECODER_FACTS = ("weights", "family", "vocab", "context", "layers", "hidden", "heads", "kv_heads", "head_dim")
_EXPERT_FACTS = ("experts", "active_experts")
_ENCODER_FACTS = ("family", "vocab", "max_tokens", "layers", "hidden", "heads", "pooling", "output", "dimensions")


def convert_to_file(model: Location, output: Location, **options: Any) -> Identity:
    """`options` are `Choices`."""
    choices = Choices(**options).checked()
    if converted_file(model):
        raise ValueError(f"{model} is a file; only a hub name or a checkpoint folder can be converted")
    path = _replaceable_path(output)
    with replacing(path) as file:  # opened first, so that a bad path costs no download
        folder = locate(os.fspath(model), choices.revision)
        kind = EncoderConfig if declares_encoder(folder) else Config
        converter = Converter(kind, folder, locate_adapter(choices.adapter), choices)
        with converter.conversion() as conversion:
            precision = choices.precision or default_precision(conversion.config)
            digest = converter.write(file, conversion, precision)
    source, place = converter.source, os.path.abspath(path)
    identity = Identity(
        source.name, source.revision, digest, place, source.adapter, converter.weights, precision=precision
    )
    return identity.with_amendments(source.text_assets.amendments) if kind is Config else identity


def export_to_file(model: Location, output: Location, **options: Any) -> tuple[Identity, str]:
    """Takes whatever `load` takes, through the same cache. Returns the model, and the export's digest."""
    choices, path = Choices(**options).checked(), _replaceable_path(output)

    def copy(found: Found) -> tuple[Identity, str]:
        with opened_file(found.path, Config, found.precision) as reader:
            reader.check(tiers.thread_count(choices.threads))  # which gives the text that the derived tensors need
            identity, text = reader.identity._replace(**found.names), reader.text
            derived = derived_tensors(reader.config, text)
            label = {name: getattr(identity, name) for name in ("name", "revision", "adapter", "precision")}
            writer = ModelWriter(file, reader.config, text, derived=derived, **label)

            def keep(name: str, pieces: Iterator[Array]) -> None:
                tensor = whole_tensor(name, pieces)
                writer.add({} if name.startswith(DERIVED) else {name: tensor})

            reader.read(keep, tiers.thread_count(choices.threads))
        written = identity._replace(digest=writer.finish(), source=str(path.absolute()))
        return written.with_amendments(text.amendments), export_digest(written.digest, hashes_of(derived))

    def refuse(*_: object) -> NoReturn:
        raise ValueError("the conversion could not be cached: set INTATTN_CACHE, or export a converted file")

    with replacing(path) as file:  # opened first, so that a bad path costs no download
        return through_file(model, choices, Config, copy, refuse)


def describe_file(model: Location, threads: int | None, precision: str | None = None) -> dict[str, Any]:
    """What a converted file holds. All of it is read, so its digest is checked, but no weights are kept."""
    if (path := converted_file(model)) is None:
        raise ValueError(f"{os.fspath(model)} is not a model file; `intattn convert` writes one from a checkpoint")
    choices = Choices(precision=precision, threads=threads).checked()
    with opened_file(path, None, choices.precision) as reader:
        reader.check(tiers.thread_count(choices.threads))
    config, text, identity = reader.config, reader.text, reader.identity
    if isinstance(config, EncoderConfig):
        sizes = _ENCODER_FACTS + ("labels",) * bool(config.labels)
    else:
        identity, sizes = (
            identity.with_amendments(text.amendments),
            _DECODER_FACTS + _EXPERT_FACTS * bool(config.experts),
        )
        check_export(identity._replace(file=str(path)), config, text)
    facts = {"name": reader.name, "revision": reader.revision, "adapter": reader.adapter and str(reader.adapter)}
    return {
        **facts,
        "not_checked": [name for name, claim in facts.items() if claim is not None],  # no digest covers them
        "digest": identity.full_digest or identity.digest,
        **({"amendments": sorted(text.amendments)} if text.amendments else {}),
        **({"export": reader.export} if reader.export else {}),
        "format": reader.version,
        "bytes": path.stat().st_size,
        "precision": reader.precision,
        **identity.choices,
        **{name: getattr(config, name) for name in sizes},
        "text": [name for name in ("tokenizer_json", "chat_template") if getattr(text, name) is not None],
        "config": asdict(config),
    }


def _replaceable_path(output: Location) -> Path:
    """Where a model file may be written. A checkpoint's weights have the same suffix, so a slip could destroy them."""
    path = Path(output).expanduser()
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_model_file(path))):
        raise ValueError(f"{output} exists and is not an intattn model file, so it is not replaced")
    return path

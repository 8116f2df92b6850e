"""From a hub name, a checkpoint folder or a converted file to an encoder that runs."""

import os
from pathlib import Path

from .. import tiers
from .checkpoint.hub import Folder, locate
from .conversion_cache import ConversionCache, cache_folder, read_entry, write_entry
from .encoder import Encoder
from .encoding.checkpoint import EncoderCheckpoint, declares_encoder
from .encoding.convert import Converted
from .encoding.engine import EncoderEngine
from .encoding.text import EncoderText
from .formats.model_file import holds_encoder, model_digest, opened_encoder
from .formats.versions import PLAIN_PRECISION
from .identity import Identity, digest_at
from .loading import Location, check_precision, converted_file, refuse_revision

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def load_encoder(
    model: Location = DEFAULT_ENCODER,
    *,
    revision: str | None = None,
    precision: str | None = None,
    tier: str | None = None,
    threads: int | None = None,
) -> Encoder:
    """Opens a hub name, a checkpoint folder or a converted file. A checkpoint is converted once, and cached.

    `precision` is "int8" or "fast", which gives other bits from the same weights. A converted file has its own default.
    """
    check_precision(precision)
    tier, threads = tiers.select(tier).name, tiers.thread_count(threads)  # refused before any download
    if path := converted_file(model):
        refuse_revision(path, revision)
        return _read(path, None, precision, tier, threads)
    return _through_cache(locate(os.fspath(model), revision), precision, tier, threads)


def is_encoder(model: Location, revision: str | None = None) -> bool:
    """It fetches config.json at most."""
    path = converted_file(model)
    return holds_encoder(path) if path else declares_encoder(locate(os.fspath(model), revision))


def _read(path: Path, name: str | None, precision: str | None, tier: str, threads: int) -> Encoder:
    with opened_encoder(path, precision) as reader:
        engine = EncoderEngine(reader.config, reader, tier, threads, reader.precision)
    source = os.path.abspath(path)
    identity = Identity(name or reader.name, reader.revision, reader.digest, source, precision=reader.precision)
    return Encoder(engine, EncoderText(reader.text, reader.config), identity)


def _through_cache(folder: Folder, precision: str | None, tier: str, threads: int) -> Encoder:
    def read(path: Path) -> Encoder:
        # A folder has many spellings, and the entry holds the first.
        return _read(path, folder.name, precision, tier, threads)

    cache = ConversionCache(cache_folder(), folder, "encoder")
    commit_entry = cache.commit_entry(False)
    if commit_entry and (found := read_entry(commit_entry, read)):
        return found
    source = EncoderCheckpoint(folder)
    entry = cache.entry(source.fingerprint)
    if entry != commit_entry and (found := read_entry(entry, read)):
        return found
    converted = Converted(source, tier, threads)
    written = write_entry(entry, converted.write)
    plain_digest = written or model_digest(source.config, converted.tensors, converted.assets)
    precision = precision or PLAIN_PRECISION
    digest = digest_at(precision, plain_digest, converted.assets.amendments)
    identity = Identity(source.name, source.revision, digest, str(entry) if written else None, precision=precision)
    engine = EncoderEngine(source.config, converted.tensors.items(), tier, threads, precision)
    return Encoder(engine, converted.text, identity)

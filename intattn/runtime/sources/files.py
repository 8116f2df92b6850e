"""Which files a checkpoint has, and why one may be missing."""

import hashlib
from contextlib import suppress
from pathlib import Path

from ...files import read_json_object
from ..architectures.family import Settings
from ..text.assets import RARE_TEXT_FILES, TEXT_FILES, TOOL_TEMPLATE_FILE
from .hub import Folder, UnknownFileError
from .lora import ADAPTER_CONFIG, ADAPTER_FILES, LocatedAdapter, named_base
from .shards import Shards

GGUF_REMEDY = "GGUF cannot be read: load the safetensors checkpoint that it was made from"
CONFIG = "config.json"
TEMPLATE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE_FILE)

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fingerprint(model_stamp: str, adapter: LocatedAdapter) -> str:
    """Changes whenever a file that conversion reads does."""
    stamps = [model_stamp, adapter.stamp(ADAPTER_FILES + TEMPLATE_FILES) if adapter else None]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]


def read_settings(folder: Folder) -> Settings:
    return read_json_object(required_file(folder, CONFIG))


def open_shards(folder: Folder, names: list[str]) -> Shards:
    return Shards(f"model {folder.name!r}", (required_file(folder, name) for name in names))


def text_files(folder: Folder) -> dict[str, Path]:
    return _found_files(folder, TEXT_FILES) | files_if_known(folder, RARE_TEXT_FILES)


def files_if_known(folder: Folder, filenames: tuple[str, ...]) -> dict[str, Path]:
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
    note = "" if filename == CONFIG else " (weights are read from safetensors only)"
    raise ValueError(f"model {folder.name!r} has no {filename}{note}")


def shard_names(folder: Folder, settings: Settings) -> list[str]:
    index: Path | None
    if (named := settings.get("transformers_weights")) is None:
        # What is at hand is looked at first, so that a cached model needs no request for the other layout.
        index = None if folder.at_hand(_WHOLE) else folder.find(_INDEX)
    elif _is_beside(named, ".safetensors"):
        return [named]
    elif _is_beside(named, ".safetensors.index.json"):
        index = required_file(folder, named)
    else:
        config = required_file(folder, CONFIG)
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

"""An encoder's float checkpoint, read one tensor at a time without torch."""

from typing import Protocol

import numpy as np

from ...files import read_json_object
from ..checkpoint.hub import Folder
from ..checkpoint.lora import ADAPTER_CONFIG
from ..checkpoint.reader import fingerprint, required_file, shard_names, text_files
from ..checkpoint.shards import Shards
from ..encoder_config import ENCODER_FAMILIES, EncoderConfig
from ..text.assets import TextAssets
from .families import is_head, shape_fields, stored_names, tensor_shapes
from .framing import reframed
from .modules import DROPPED_HEAD, Modules

_SETTINGS_FILES = ("tokenizer_config.json", "config.json")


class EncoderSource(Protocol):
    """A checkpoint, or an encoder made from a formula."""

    config: EncoderConfig

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        """One tensor of `tensor_shapes(config)`, as float32, float16 or bfloat16."""
        ...


def declares_encoder(folder: Folder) -> bool:
    return read_json_object(required_file(folder, "config.json")).get("model_type") in ENCODER_FAMILIES


class EncoderCheckpoint:
    """Checks the configs before it fetches the weights, and then every tensor's header."""

    def __init__(self, folder: Folder) -> None:
        self.name, self.revision = folder.name, folder.commit
        settings, modules = read_json_object(required_file(folder, "config.json")), Modules(folder)
        try:
            shape = shape_fields(settings)
            self.config = EncoderConfig(**shape, **modules.fields(settings, shape))
        except (TypeError, ValueError) as error:  # in a file, a wrong type is a wrong value
            raise ValueError(f"model {self.name!r}: {error}") from None
        if ADAPTER_CONFIG in folder.filenames():
            raise ValueError(f"model {self.name!r} has an {ADAPTER_CONFIG}: merge the adapter into the encoder first")
        self._text_files = text_files(folder)
        if "tokenizer.json" not in self._text_files:
            raise ValueError(f"model {self.name!r} has no tokenizer.json; transformers' save_pretrained writes one")
        files = shard_names(folder)
        self._shards = Shards(f"model {self.name!r}", (required_file(folder, name) for name in files))
        for key, expected in tensor_shapes(self.config).items():
            self._shards.check(self._stored_name(*key), expected)
        if not (modules.names_pooling or self.config.ranks) and (head := sorted(filter(is_head, self._shards))):
            raise ValueError(f"model {self.name!r} has the tensor {head[0]!r:.120}, {DROPPED_HEAD}")
        self.fingerprint = fingerprint(folder.stamp({*self._text_files, *modules.filenames, *files}), False)

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        return self._shards.read(self._stored_name(role, layer))

    def text_assets(self) -> TextAssets:
        files = self._text_files
        settings, model = (read_json_object(files[name]) if name in files else {} for name in _SETTINGS_FILES)
        try:
            return reframed(TextAssets.from_files(files), settings, model, 2 if self.config.ranks else 1)
        except ValueError as error:
            raise ValueError(f"model {self.name!r}: {error}") from None

    def _stored_name(self, role: str, layer: int | None) -> str:
        names = stored_names(self.config, role, layer)
        for name in names:
            if name in self._shards:
                return name
        raise ValueError(f"model {self.name!r} lacks tensor {names[0]}")

"""An encoder's float checkpoint, read one tensor at a time without torch."""

from typing import Protocol

import numpy as np

from ...files import read_json_object
from ..checkpoint.hub import Folder
from ..checkpoint.lora import ADAPTER_CONFIG
from ..checkpoint.reader import fingerprint, found_files, required_file, shard_names
from ..checkpoint.shards import Shards
from ..encoder_config import ENCODER_FAMILIES, EncoderConfig
from ..text.assets import TEXT_FILES, TextAssets
from .families import shape_fields, stored_names, tensor_shapes
from .modules import Modules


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
        self._text_files = found_files(folder, TEXT_FILES)
        if "tokenizer.json" not in self._text_files:
            raise ValueError(f"model {self.name!r} has no tokenizer.json; transformers' save_pretrained writes one")
        files = shard_names(folder)
        self._shards = Shards(f"model {self.name!r}", (required_file(folder, name) for name in files))
        for key, expected in tensor_shapes(self.config).items():
            self._shards.check(self._stored_name(*key), expected)
        self.fingerprint = fingerprint(folder.stamp({*TEXT_FILES, *modules.filenames, *files}), False)

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        return self._shards.read(self._stored_name(role, layer))

    def text_assets(self) -> TextAssets:
        return TextAssets.from_files(self._text_files)

    def _stored_name(self, role: str, layer: int | None) -> str:
        names = stored_names(self.config, role, layer)
        for name in names:
            if name in self._shards:
                return name
        raise ValueError(f"model {self.name!r} lacks tensor {names[0]}")

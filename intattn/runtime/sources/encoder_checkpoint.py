"""An encoder's float checkpoint, read one tensor at a time without torch."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from ...files import read_json_object
from ..architectures.encoder_config import EncoderConfig
from ..architectures.families import ENCODER_FAMILIES
from ..architectures.reading import encoder_shape, is_encoder_type
from ..text.assets import TextAssets
from ..text.framing import reframed
from .files import CONFIG, fingerprint, open_shards, read_settings, shard_names, text_files
from .hub import Folder
from .lora import ADAPTER_CONFIG
from .modules import DROPPED_HEAD, Modules
from .weights import StoredWeights

_SETTINGS_FILES = ("tokenizer_config.json", CONFIG)
# The body, with a prefix or without, and the heads of pretraining, which no one expects in a vector.
_BODY_PARTS = ("bert.", "roberta.", "embeddings.", "encoder.", "pooler.", "cls.", "lm_head.")


def _settings(folder: Folder) -> dict[str, object]:
    """Early saves of sentence-transformers have the body in a folder of its own, and another config.json or none."""
    if (path := folder.find(CONFIG)) is None or "model_type" not in read_json_object(path):
        with suppress(ValueError):  # the fault to name is then that of config.json
            folder = Modules(folder).body
    return read_settings(folder)


def declares_encoder(folder: Folder) -> bool:
    return is_encoder_type(_settings(folder))


class EncoderCheckpoint:
    """Checks the configs before it fetches the weights, and then every tensor's header."""

    adapter = adapter_folder = has_own_adapter = None
    is_text_half = False

    def __init__(self, folder: Folder) -> None:
        self.name, self.revision = folder.name, folder.commit
        settings = _settings(folder)
        try:
            shape, modules = encoder_shape(settings), Modules(folder)
            self.config = EncoderConfig(**shape, **modules.fields(settings, shape))
        except (TypeError, ValueError) as error:  # in a file, a wrong type is a wrong value
            raise ValueError(f"model {self.name!r}: {error}") from None
        body = modules.body
        if body is not folder and read_settings(body) != settings:
            raise ValueError(f"model {self.name!r} has another {CONFIG} in its Transformer module than beside it")
        if ADAPTER_CONFIG in folder.filenames() or body.at_hand(ADAPTER_CONFIG):
            raise ValueError(f"model {self.name!r} has an {ADAPTER_CONFIG}: merge the adapter into the encoder first")
        self._text_files = text_files(body)
        if "tokenizer.json" not in self._text_files:
            raise ValueError(f"model {self.name!r} has no tokenizer.json; transformers' save_pretrained writes one")
        files = shard_names(body, settings)
        shards = open_shards(body, files)
        self._stored = StoredWeights(self.name, self.config, ENCODER_FAMILIES[self.config.family].names, shards)
        heads = sorted(name for name in shards if not name.startswith(_BODY_PARTS))
        if heads and not (modules.names_pooling or self.config.ranks):
            raise ValueError(f"model {self.name!r} has the tensor {heads[0]!r:.120}, {DROPPED_HEAD}")
        self.fingerprint = fingerprint(
            folder.stamp({*modules.filenames, *map(modules.in_body, (*self._text_files, *files))}), False
        )

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        return self._stored.tensor(role, layer)

    @cached_property
    def text_assets(self) -> TextAssets:
        files = self._text_files
        settings, model = (read_json_object(files[name]) if name in files else {} for name in _SETTINGS_FILES)
        try:
            return reframed(TextAssets.from_files(files), settings, model, 2 if self.config.ranks else 1)
        except ValueError as error:
            raise ValueError(f"model {self.name!r}: {error}") from None

"""An encoder's float checkpoint, read one tensor at a time without torch."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...files import read_json_object
from ..architectures.encoder_config import IS_DECODER, EncoderConfig
from ..architectures.encoder_reading import encoder_family, encoder_shape, is_classifier
from ..architectures.reading import is_encoder_type
from ..architectures.wrappers import is_wrapper
from ..text.assets import TextAssets
from ..text.classes import class_name, splits_like_bert
from ..text.framing import check_truncation, reframed
from ..text.word_pieces import WORD_PIECES_FILE, word_piece_tokenizer
from .files import CONFIG, fingerprint, open_shards, read_settings, required_file, shard_names, text_files
from .hub import Folder
from .lora import ADAPTER_CONFIG
from .modules import DROPPED_HEAD, Modules, names_a_pooling
from .weights import StoredWeights

_TO_EMBED = "To embed with it, save it with sentence-transformers and a Pooling module"
# The body, with a prefix or without, and the heads of pretraining, which no one expects in a vector.
_BODY_PARTS = ("embeddings.", "emb_ln.", "encoder.", "transformer.", "layers.", "final_norm.", "pooler.")
_PRETRAINING_PARTS = ("cls.", "lm_head.", "vocab_", "head.", "decoder.")


def _settings(folder: Folder) -> dict[str, Any]:
    """Early saves of sentence-transformers have the body in a folder of its own, and another config.json or none."""
    if (path := folder.find(CONFIG)) is None or "model_type" not in read_json_object(path):
        with suppress(ValueError):  # the fault to name is then that of config.json
            folder = Modules(folder).body
    return read_settings(folder)


def declares_encoder(folder: Folder) -> bool:
    """A language model's layers count if a classifier or a pooling follows them."""
    settings = _settings(folder)
    return is_encoder_type(settings) or is_classifier(settings) or names_a_pooling(folder)


class EncoderCheckpoint:
    """Checks the configs before it fetches the weights, and then every tensor's header."""

    adapter = adapter_folder = has_own_adapter = None

    def __init__(self, folder: Folder) -> None:
        self.name, self.revision = folder.name, folder.commit
        self._settings = settings = _settings(folder)
        self.is_text_half = is_wrapper(settings)
        try:
            names = encoder_family(settings).names
            if not declares_encoder(folder):
                raise ValueError(f"model_type {settings['model_type']!r} is {IS_DECODER}. {_TO_EMBED}")
            shape, modules = encoder_shape(settings), Modules(folder)
            self.config = EncoderConfig(**modules.fields(settings, shape))
        except (TypeError, ValueError) as error:  # in a file, a wrong type is a wrong value
            raise ValueError(f"model {self.name!r}: {error}") from None
        body = modules.body
        if body is not folder and read_settings(body) != settings:
            raise ValueError(f"model {self.name!r} has another {CONFIG} in its Transformer module than beside it")
        if ADAPTER_CONFIG in folder.filenames() or body.at_hand(ADAPTER_CONFIG):
            raise ValueError(f"model {self.name!r} has an {ADAPTER_CONFIG}: merge the adapter into the encoder first")
        self._text_files = text_files(body)
        self._word_pieces = None if "tokenizer.json" in self._text_files else self._word_piece_file(body)
        files = shard_names(body, settings)
        shards = open_shards(body, files)
        usual = (*filter(None, names.prefixes), *_BODY_PARTS, *_PRETRAINING_PARTS)
        heads = sorted(name for name in shards if not name.startswith(usual))
        dense_files = [f"{place}/model.safetensors" for place in modules.dense_places]
        for index, filename in enumerate(dense_files):
            shards.add(required_file(folder, filename), f"{filename}: ")
            names = names._replace(ends=names.ends | {f"dense_{index}": f"{filename}: linear"})
        self._stored = StoredWeights(self.name, self.config, names, shards)
        if heads and self.config.embeds and not modules.names_pooling:
            raise ValueError(f"model {self.name!r} has the tensor {heads[0]!r:.120}, {DROPPED_HEAD}")
        in_body = (*self._text_files, *files, *([WORD_PIECES_FILE] if self._word_pieces else []))
        self.fingerprint = fingerprint(
            folder.stamp({*modules.filenames, *dense_files, *map(modules.in_body, in_body)}), False
        )

    def _word_piece_file(self, body: Folder) -> Path:
        if splits_like_bert(self._tokenizer_class) and (path := body.find(WORD_PIECES_FILE)):
            return path
        raise ValueError(f"model {self.name!r} has no tokenizer.json; transformers' save_pretrained writes one")

    @cached_property
    def _tokenizer_settings(self) -> dict[str, Any]:
        return read_json_object(path) if (path := self._text_files.get("tokenizer_config.json")) else {}

    @property
    def _tokenizer_class(self) -> str:
        return class_name(self._tokenizer_settings, self._settings)

    def tensor(self, role: str, layer: int | None = None) -> np.ndarray:
        return self._stored.tensor(role, layer)

    @cached_property
    def text_assets(self) -> TextAssets:
        settings = self._tokenizer_settings
        try:
            assets = TextAssets.from_files(self._text_files)
            if self._word_pieces:
                made = word_piece_tokenizer(self._word_pieces, self._tokenizer_class, assets.special_tokens)
                assets = TextAssets.from_files(self._text_files, made)
            check_truncation(assets, settings)
            if self.config.decoder:
                return assets
            return reframed(assets, settings, self._settings, 1 if self.config.embeds else 2)
        except ValueError as error:
            raise ValueError(f"model {self.name!r}: {error}") from None

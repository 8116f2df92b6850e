"""A model file's one fixed layout, and its digests. docs/model-file.md specifies them.

The safetensors library can open the file, but is not used here: it maps files, which keeps their pages resident beside
the packed weights, and it does not promise the same bytes from one version to the next.
"""

import hashlib
import math
from typing import Any

import numpy as np

from ...fixed import ARITHMETIC_VERSION
from ..architectures.config import Config
from ..architectures.encoder_config import AnyConfig, is_encoder_config
from ..tables.fields import Fields, lowest_version
from ..tables.versions import ENCODER_FILE_FIELDS, MODEL_FILE_FIELDS, canonical_json
from ..text.assets import TextAssets
from .tensors import DERIVED, Tensors, derived_schema, schema

_DTYPES = {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}  # in file order, which aligns every tensor
NUMPY_DTYPES = {code: np.dtype(name).newbyteorder("<") for name, code in _DTYPES.items()}
TEXT = "text"
TOKEN_BYTES = DERIVED + "token_bytes"


def _sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def stored_bytes(tensor: np.ndarray) -> memoryview:
    return np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data


def file_table(config: AnyConfig, text_bytes: int, token_bytes: int) -> dict[str, dict[str, Any]]:
    """The safetensors entry of each tensor, in file order. Only an exported file has token bytes."""
    tensors = schema(config)
    tensors[TEXT] = "uint8", (text_bytes,)
    if token_bytes and isinstance(config, Config):
        tensors |= derived_schema(config, token_bytes)
    table, end = {}, 0
    for name in sorted(tensors, key=lambda name: (list(_DTYPES).index(tensors[name][0]), name)):
        dtype, shape = tensors[name]
        start, end = end, end + np.dtype(dtype).itemsize * math.prod(shape)
        table[name] = {"dtype": _DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    return table


def file_header(fields: dict[str, Any], table: dict[str, Any]) -> bytes:
    """With its length and padding. The checksum covers all the rest of it, and through the digest, the tensors."""

    def encode(checksum: str) -> bytes:
        text = canonical_json({"__metadata__": {"intattn": canonical_json(fields | {"checksum": checksum})}} | table)
        text += " " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text.encode()

    return encode(_sha256(encode("0" * 64)))


def digest_of_hashes(stored_config: dict[str, Any], hashes: dict[str, str], amendments: dict[str, Any]) -> str:
    own = {name: sha for name, sha in hashes.items() if not name.startswith(DERIVED)}
    covered = {"arithmetic": ARITHMETIC_VERSION, "config": stored_config, "tensors": own}
    if amendments and is_encoder_config(stored_config):
        covered["text_amendments"] = amendments
    return _sha256(canonical_json(covered).encode())


def export_digest(digest: str, hashes: dict[str, str]) -> str:
    """Covers the model's digest and the derived tensors, and so all that decides a result in C."""
    derived = {name: sha for name, sha in hashes.items() if name.startswith(DERIVED)}
    return _sha256(canonical_json({"model": digest, "tensors": derived}).encode())


def tensor_hash(tensor: np.ndarray) -> str:
    return _sha256(stored_bytes(tensor))


def text_tensor(text: TextAssets) -> np.ndarray:
    return np.frombuffer(text.to_bytes(), np.uint8)


def model_digest(config: AnyConfig, hashes: dict[str, str], text: TextAssets) -> str:
    """At the plain precision. It covers all that decides what token ids give, and an encoder's amendments too."""
    return digest_of_hashes(config.to_stored(), hashes | {TEXT: tensor_hash(text_tensor(text))}, text.amendments)


def hashes_of(tensors: Tensors) -> dict[str, str]:
    return {name: tensor_hash(tensor) for name, tensor in tensors.items()}


def known_fields(fields: dict[str, Any]) -> Fields:
    is_encoder = isinstance(fields.get("config"), dict) and is_encoder_config(fields["config"])
    return ENCODER_FILE_FIELDS if is_encoder else MODEL_FILE_FIELDS


def file_version(fields: dict[str, Any]) -> int:
    return lowest_version(fields, known_fields(fields))

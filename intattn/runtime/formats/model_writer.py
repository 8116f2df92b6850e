"""Writing a model file, a tensor at a time and in any order."""

import threading
from typing import Any, BinaryIO

import numpy as np

from ...fixed import ARITHMETIC_VERSION
from ..architectures.encoder_config import AnyConfig
from ..identity import AdapterName, digest_at
from ..tables.limits import MAX_HEADER_BYTES
from ..tables.versions import PLAIN_PRECISION
from ..text.assets import TextAssets
from .model_layout import (
    TEXT,
    TOKEN_BYTES,
    digest_of_hashes,
    export_digest,
    file_header,
    file_table,
    file_version,
    stored_bytes,
    tensor_hash,
    text_tensor,
)
from .tensors import Tensors


class ModelWriter:
    """Each tensor goes straight to its place, and the header last. With `derived` tensors, the file is an export."""

    def __init__(
        self,
        file: BinaryIO,
        config: AnyConfig,
        text: TextAssets,
        *,
        name: str,
        revision: str | None,
        adapter: AdapterName | None = None,
        precision: str = PLAIN_PRECISION,
        derived: Tensors | None = None,
    ) -> None:
        self._file, self._seeking, self._hashes = file, threading.Lock(), dict[str, str]()
        self._amendments, self._precision = text.amendments, precision
        unknown, own = "0" * 64, {TEXT: text_tensor(text)} | (derived or {})
        self._metadata: dict[str, Any] = {"arithmetic": ARITHMETIC_VERSION, "config": config.to_stored()}
        self._metadata |= {"digest": unknown, "name": name, "revision": revision}
        optional = {"adapter": adapter and adapter._asdict(), "text_amendments": text.amendments}
        optional |= {"precision": precision != PLAIN_PRECISION and precision, "export": derived and unknown}  # type: ignore[dict-item]
        self._metadata |= {field: value for field, value in optional.items() if value}
        self._metadata["format"] = file_version(self._metadata)
        self._table = file_table(config, len(own[TEXT]), len(own.get(TOKEN_BYTES, ())))
        self._data_start = len(file_header(self._metadata, self._table))
        if self._data_start - 8 > MAX_HEADER_BYTES:
            raise ValueError(f"model {name!r:.200} needs a header past the limit of {MAX_HEADER_BYTES} bytes")
        self.add(own)

    def add(self, tensors: Tensors) -> None:
        """Threads may call it at once."""
        for name, tensor in tensors.items():
            self._hashes[name] = tensor_hash(tensor)
            self._write(name, tensor)

    def finish(self) -> str:
        """Returns the model's digest."""
        assert self._hashes.keys() == self._table.keys()
        self._metadata["digest"] = digest_of_hashes(self._metadata["config"], self._hashes, self._amendments)
        digest = digest_at(self._precision, self._metadata["digest"], self._amendments)
        if "export" in self._metadata:
            self._metadata["export"] = export_digest(digest, self._hashes)
        self._file.seek(0)
        self._file.write(file_header(self._metadata, self._table))
        return digest

    def _write(self, name: str, tensor: np.ndarray) -> None:
        start, end = self._table[name]["data_offsets"]
        assert tensor.nbytes == end - start, name
        with self._seeking:
            self._file.seek(self._data_start + start)
            self._file.write(stored_bytes(tensor))

"""The converted model on disk: a safetensors file with one fixed layout. docs/model-file.md specifies it.

The safetensors library can open the file, but is not used here: it maps files, which keeps their pages resident beside
the packed weights, and it does not promise the same bytes from one version to the next.
"""

import hashlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np

from ...backend import ROW_MULTIPLE, padded_width
from ...fixed import ARITHMETIC_VERSION
from ..config import Config
from ..encoder_config import IS_DECODER, IS_ENCODER, EncoderConfig, is_encoder_config
from ..identity import AdapterName, digest_at
from ..text.assets import TextAssets
from .encoder_tensors import encoder_schema
from .fields import Fields, check_fields, lowest_version, refuse_newer
from .limits import MAX_HEADER_BYTES
from .tensors import DERIVED, Tensors, check_ranges, derived_schema, schema
from .versions import (
    ENCODER_FILE_FIELDS,
    MODEL_FILE_FIELDS,
    MODEL_FILE_VERSIONS,
    PLAIN_PRECISION,
    canonical_json,
    check_version,
)

PIECE_BYTES = 1 << 20  # stays in cache from reading to packing, and is work enough that threads seldom meet in Python

# Takes a tensor's name and all its pieces, and gives what is to be kept of it.
Keeper = Callable[[str, Iterator[np.ndarray]], Any]
AnyConfig = Config | EncoderConfig
Kind = TypeVar("Kind", Config, EncoderConfig)

_SIGNATURE = b'{"__metadata__":{"intattn":'  # follows the header's length
_DTYPES = {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}  # in file order, which aligns every tensor
_NUMPY_DTYPES = {code: np.dtype(name).newbyteorder("<") for name, code in _DTYPES.items()}
_TEXT = "text"
_TOKEN_BYTES = DERIVED + "token_bytes"


class DamagedFileError(ValueError):
    """The file is not what its writer wrote, or not what the format allows."""


class OtherKindError(ValueError):
    """The file holds an encoder where a language model is wanted, or the reverse."""


def _sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _stored(tensor: np.ndarray) -> memoryview:
    return np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data


def _table(config: AnyConfig, text_bytes: int, token_bytes: int) -> dict[str, dict[str, Any]]:
    """The safetensors entry of each tensor, in file order. Only an exported file has token bytes."""
    tensors = schema(config) if isinstance(config, Config) else encoder_schema(config)
    tensors[_TEXT] = "uint8", (text_bytes,)
    if token_bytes and isinstance(config, Config):
        tensors |= derived_schema(config, token_bytes)
    table, end = {}, 0
    for name in sorted(tensors, key=lambda name: (list(_DTYPES).index(tensors[name][0]), name)):
        dtype, shape = tensors[name]
        start, end = end, end + np.dtype(dtype).itemsize * math.prod(shape)
        table[name] = {"dtype": _DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    return table


def _header(fields: dict[str, Any], table: dict[str, Any]) -> bytes:
    """With its length and padding. The checksum covers all the rest of it, and through the digest, the tensors."""

    def encode(checksum: str) -> bytes:
        text = canonical_json({"__metadata__": {"intattn": canonical_json(fields | {"checksum": checksum})}} | table)
        text += " " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text.encode()

    return encode(_sha256(encode("0" * 64)))


def _digest(stored_config: dict[str, Any], hashes: dict[str, str], amendments: dict[str, Any]) -> str:
    own = {name: sha for name, sha in hashes.items() if not name.startswith(DERIVED)}
    covered = {"arithmetic": ARITHMETIC_VERSION, "config": stored_config, "tensors": own}
    if amendments and is_encoder_config(stored_config):
        covered["text_amendments"] = amendments
    return _sha256(canonical_json(covered).encode())


def _export_digest(digest: str, hashes: dict[str, str]) -> str:
    derived = {name: sha for name, sha in hashes.items() if name.startswith(DERIVED)}
    return _sha256(canonical_json({"model": digest, "tensors": derived}).encode())


def _hashes(tensors: Tensors) -> dict[str, str]:
    return {name: _sha256(_stored(tensor)) for name, tensor in tensors.items()}


def _with_text(tensors: Tensors, text: TextAssets) -> Tensors:
    return tensors | {_TEXT: np.frombuffer(text.to_bytes(), np.uint8)}


def model_digest(config: AnyConfig, tensors: Tensors, text: TextAssets) -> str:
    """At the plain precision. It covers all that decides what token ids give, and an encoder's amendments too."""
    return _digest(config.to_stored(), _hashes(_with_text(tensors, text)), text.amendments)


def export_digest(digest: str, derived: Tensors) -> str:
    """Covers the model's digest and the derived tensors, and so all that decides a result in C."""
    return _export_digest(digest, _hashes(derived))


def _known_fields(fields: dict[str, Any]) -> Fields:
    is_encoder = isinstance(fields.get("config"), dict) and is_encoder_config(fields["config"])
    return ENCODER_FILE_FIELDS if is_encoder else MODEL_FILE_FIELDS


def _lowest_version(fields: dict[str, Any]) -> int:
    return lowest_version(fields, _known_fields(fields))


def write_model(
    file: BinaryIO,
    config: AnyConfig,
    tensors: Tensors,
    text: TextAssets,
    *,
    name: str,
    revision: str | None,
    adapter: AdapterName | None = None,
    precision: str = PLAIN_PRECISION,
) -> str:
    """Returns the model's digest. With derived tensors among `tensors`, it writes an exported file."""
    plain_digest = model_digest(config, tensors, text)
    digest = digest_at(precision, plain_digest, text.amendments)
    fields: dict[str, Any] = {"arithmetic": ARITHMETIC_VERSION, "config": config.to_stored(), "digest": plain_digest}
    fields |= {"name": name, "revision": revision}
    if adapter:
        fields["adapter"] = adapter._asdict()
    if precision != PLAIN_PRECISION:
        fields["precision"] = precision
    if text.amendments:
        fields["text_amendments"] = text.amendments
    if derived := {name: tensor for name, tensor in tensors.items() if name.startswith(DERIVED)}:
        fields["export"] = export_digest(digest, derived)
    tensors = _with_text(tensors, text)
    table = _table(config, len(tensors[_TEXT]), len(derived.get(_TOKEN_BYTES, ())))
    header = _header(fields | {"format": _lowest_version(fields)}, table)
    if len(header) - 8 > MAX_HEADER_BYTES:
        raise ValueError(f"model {name!r:.200} needs a header past the limit of {MAX_HEADER_BYTES} bytes")
    file.write(header)
    for key in table:
        file.write(_stored(tensors[key]))
    return digest


def is_model_file(path: Path) -> bool:
    """Whether it starts as one, whatever its version or condition."""
    with path.open("rb") as file:
        return file.read(8 + len(_SIGNATURE))[8:] == _SIGNATURE


def holds_encoder(path: Path) -> bool:
    with suppress(OtherKindError), opened_encoder(path):
        return True
    return False


def whole_tensor(name: str, pieces: Iterable[np.ndarray]) -> np.ndarray:
    """A `Keeper`. Each piece of a matrix is overwritten by the next."""
    kept = [piece.copy() if piece.ndim > 1 else piece for piece in pieces]
    return kept[0] if len(kept) == 1 else np.concatenate(kept)


def opened_model(path: Path, precision: str | None = None) -> AbstractContextManager["ModelReader[Config]"]:
    return _opened(path, Config, precision)


def opened_encoder(path: Path, precision: str | None = None) -> AbstractContextManager["ModelReader[EncoderConfig]"]:
    return _opened(path, EncoderConfig, precision)


@contextmanager
def _opened(path: Path, kind: type[Kind], precision: str | None) -> Iterator["ModelReader[Kind]"]:
    try:
        with path.open("rb") as file:
            yield ModelReader(file, str(path), kind, precision)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


class ModelReader(Generic[Kind]):
    """Checks the header on creation, and the rest as `read` streams it. `text` is set once that has ended.

    The digests are those at `precision`, which is the file's own unless another is asked for.
    """

    config: Kind
    text: TextAssets
    export: str | None = None  # an export's digest, which is set with `text`

    def __init__(self, file: BinaryIO, path: str, kind: type[Kind], precision: str | None = None) -> None:
        self._file, self._path = file, path
        self._seeking = threading.Lock()
        self._size = os.fstat(file.fileno()).st_size
        header = self._read_header()
        fields, table = self._parse(header)
        self._check_header(header, fields, table)
        self.name: str = fields["name"]
        self.revision: str | None = fields["revision"]
        self.version: int = fields["format"]
        self._stored_config = fields["config"]
        self._amendments = fields.get("text_amendments", {})
        self._plain_digest, self._stored_export = fields["digest"], fields.get("export")
        self._own_precision = fields.get("precision", PLAIN_PRECISION)
        self.precision: str = precision or self._own_precision
        self.digest = self._digest_at(self.precision)
        if is_encoder_config(self._stored_config) != (kind is EncoderConfig):
            raise OtherKindError(f"{path} holds {IS_ENCODER if kind is Config else IS_DECODER}")
        try:
            self.config = kind.from_json(json.dumps(self._stored_config))
        except ValueError as error:
            raise self._corrupted(error) from None
        self.adapter = AdapterName(**fields["adapter"]) if "adapter" in fields else None
        if kind is EncoderConfig and (self._stored_export is not None or self.adapter):
            raise self._corrupted("an encoder has neither an export nor an adapter")
        if fields["format"] != _lowest_version(fields):
            raise self._corrupted(f"its fields are not those of format version {fields['format']}")
        self._table, self._data_start = self._checked(table), len(header)
        expected = len(header) + self._table[_TEXT]["data_offsets"][1]
        self._require(expected)
        if self._size > expected:
            raise self._corrupted(f"it has {self._size} bytes, but should end after {expected}")

    def read(self, keep: Keeper, threads: int) -> dict[str, Any]:
        """What `keep` makes of each tensor, on up to `threads` threads. The digest is checked after the last.

        A matrix comes in runs of a multiple of ROW_MULTIPLE rows, each overwritten by the next. Any other tensor comes
        whole. A piece is within the kernels' bounds when it is given.
        """
        results = dict(zip(self._table, self._read_tensors(keep, threads), strict=True))
        hashes = {name: sha for name, (_, sha) in results.items()}
        if _digest(self._stored_config, hashes, self._amendments) != self._plain_digest:
            raise self._corrupted("its tensors do not match its digest")
        if self._stored_export is not None:
            if _export_digest(self._digest_at(self._own_precision), hashes) != self._stored_export:
                raise self._corrupted("its derived tensors do not match its export digest")
            self.export = _export_digest(self.digest, hashes)
        tensors = {name: kept for name, (kept, _) in results.items() if not name.startswith(DERIVED)}
        try:
            self.text = TextAssets.from_bytes(tensors.pop(_TEXT), self._amendments)
        except ValueError as error:
            raise self._corrupted(error) from None
        return tensors

    def check(self, threads: int) -> None:
        """`read`, keeping nothing."""
        self.read(lambda name, pieces: sum(map(len, pieces)), threads)

    def _digest_at(self, precision: str) -> str:
        return digest_at(precision, self._plain_digest, self._amendments)

    def _read_tensors(self, keep: Keeper, threads: int) -> list[tuple[Any, str]]:
        """In file order, so that of several faults the same one is reported, whichever was met first."""
        if threads > 1:
            with suppress(RuntimeError):  # no thread can start: the process is at its limit, or is exiting
                pool, ended = futures.ThreadPoolExecutor(threads), threading.Event()
                try:
                    return list(pool.map(partial(self._read_tensor, keep, ended), self._table))
                finally:
                    ended.set()  # after a fault or Ctrl-C, each thread finishes only the piece that it has
                    pool.shutdown(cancel_futures=True)
        return [self._read_tensor(keep, threading.Event(), name) for name in self._table]

    def _read_tensor(self, keep: Keeper, ended: threading.Event, name: str) -> tuple[Any, str]:
        """What is kept, and the hash of the very bytes that it was made from."""
        hasher = hashlib.sha256()

        def checked(piece: np.ndarray) -> np.ndarray:
            if ended.is_set():
                raise futures.CancelledError
            hasher.update(piece.data)
            try:
                if name != _TEXT:
                    check_ranges(name, piece)
            except ValueError as error:
                raise self._corrupted(error) from None
            return piece.astype(piece.dtype.newbyteorder("="), copy=False)

        pieces = map(checked, self._pieces(self._table[name]))
        kept = b"".join(piece.data for piece in pieces) if name == _TEXT else keep(name, pieces)
        return kept, hasher.hexdigest()

    def _pieces(self, entry: dict[str, Any]) -> Iterator[np.ndarray]:
        rows, *width = entry["shape"]
        run = min(rows, padded_width(PIECE_BYTES // width[0], ROW_MULTIPLE)) if width else rows
        buffer = np.empty((run, *width), _NUMPY_DTYPES[entry["dtype"]])
        offset = self._data_start + entry["data_offsets"][0]
        for first in range(0, rows, run):
            piece = buffer[: rows - first]
            unfilled = piece.data.cast("B")
            while unfilled:
                count = self._read_at(offset, unfilled)
                if not count:
                    raise DamagedFileError(f"{self._path} is truncated: it shrank while it was read")
                offset, unfilled = offset + count, unfilled[count:]
            yield piece

    def _read_at(self, offset: int, buffer: memoryview) -> int:
        """Copies, since a mapped file could change after it was hashed, or kill the process by shrinking."""
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)  # type: ignore[attr-defined]

    def _corrupted(self, cause: object) -> DamagedFileError:
        return DamagedFileError(f"{self._path} is corrupted: {cause}")

    def _require(self, size: int) -> None:
        if self._size < size:
            raise DamagedFileError(f"{self._path} is truncated: it has {self._size} bytes, and needs at least {size}")

    def _read_header(self) -> bytes:
        start = self._file.read(8 + len(_SIGNATURE))
        if not _SIGNATURE.startswith(start[8:]):
            raise DamagedFileError(
                f"{self._path} is not an intattn model file, or its start is corrupted (load a checkpoint by folder)"
            )
        self._require(8 + len(_SIGNATURE))
        length = int.from_bytes(start[:8], "little")
        if not len(_SIGNATURE) < length <= MAX_HEADER_BYTES:
            raise self._corrupted(f"its header claims {length} bytes")
        self._require(8 + length)
        return start + self._file.read(length - len(_SIGNATURE))

    def _parse(self, header: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            table = json.loads(header[8:])
            fields = dict(json.loads(table.pop("__metadata__")["intattn"]))
        except (KeyError, TypeError, ValueError, RecursionError):
            raise self._corrupted("its header is not valid JSON") from None
        # Versions come first, since a newer format may change all the rest.
        for kind, known in (("format", MODEL_FILE_VERSIONS), ("arithmetic", (ARITHMETIC_VERSION,))):
            if type(fields.get(kind)) is int:
                check_version(self._path, kind, fields[kind], known)
        return fields, table

    def _check_header(self, header: bytes, fields: dict[str, Any], table: dict[str, Any]) -> None:
        """The checksum comes first, so that a damaged name is not taken for a later release's field."""
        if _header(fields, table) != header:
            raise self._corrupted("its header does not match its checksum")
        refuse_newer(self._path, fields, _known_fields(fields))
        try:
            check_fields("its header", fields, _known_fields(fields))
        except ValueError as error:
            raise self._corrupted(error) from None

    def _checked(self, table: dict[str, Any]) -> dict[str, dict[str, Any]]:
        token_bytes = 0 if self._stored_export is None else self._length(table, _TOKEN_BYTES, 1)
        expected: dict[str, dict[str, Any]] = _table(self.config, self._length(table, _TEXT, 2), token_bytes)
        for name in (*expected, *table):
            if table.get(name) != expected.get(name):
                raise self._corrupted(f"tensor {name!r:.60} does not have the type, shape or place its config implies")
        return expected

    def _length(self, table: dict[str, Any], name: str, least: int) -> int:
        """Of a tensor whose length the config leaves open."""
        match table.get(name):
            case {"shape": [int(length)]} if length >= least:
                return length
        raise self._corrupted(f"it has no {name} tensor")

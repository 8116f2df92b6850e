"""Reading a model file: its header first, and then its tensors in checked pieces."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...backend import ROW_MULTIPLE, padded_width
from ...fixed import ARITHMETIC_VERSION
from ..architectures.config import Config
from ..architectures.encoder_config import IS_DECODER, IS_ENCODER, AnyConfig, EncoderConfig, is_encoder_config
from ..identity import AdapterName, Identity, digest_at
from ..tables.fields import check_fields, refuse_newer
from ..tables.limits import MAX_HEADER_BYTES
from ..tables.versions import (
    MODEL_FILE_VERSIONS,
    PLAIN_PRECISION,
    check_version,
)
from ..text.assets import TextAssets
from .model_layout import (
    NUMPY_DTYPES,
    TEXT,
    TOKEN_BYTES,
    digest_of_hashes,
    export_digest,
    file_header,
    file_table,
    file_version,
    known_fields,
)
from .tensors import DERIVED, check_ranges

PIECE_BYTES = 1 << 20  # stays in cache from reading to packing, and is work enough that threads seldom meet in Python

# Takes a tensor's name and all its pieces, and gives what is to be kept of it.
Keeper = Callable[[str, Iterator[np.ndarray]], Any]

_SIGNATURE = b'{"__metadata__":{"intattn":'  # follows the header's length


class DamagedFileError(ValueError):
    """The file is not what its writer wrote, or not what the format allows."""


def is_model_file(path: Path) -> bool:
    """Whether it starts as one, whatever its version or condition."""
    with path.open("rb") as file:
        return file.read(8 + len(_SIGNATURE))[8:] == _SIGNATURE


def read_header(path: Path, kind: type[AnyConfig] | None = None) -> "ModelReader":
    """Its file is closed again, so it gives no tensors."""
    with opened_file(path, kind) as reader:
        return reader


def holds_encoder(path: Path) -> bool:
    return isinstance(read_header(path).config, EncoderConfig)


def whole_tensor(name: str, pieces: Iterable[np.ndarray]) -> np.ndarray:
    """A `Keeper`. Each piece of a matrix is overwritten by the next."""
    kept = [piece.copy() if piece.ndim > 1 else piece for piece in pieces]
    return kept[0] if len(kept) == 1 else np.concatenate(kept)


@contextmanager
def opened_file(
    path: Path, kind: type[AnyConfig] | None = Config, precision: str | None = None
) -> Iterator["ModelReader"]:
    """`kind` is that of its config, or None for either."""
    with ExitStack() as stack:
        with _reading(path):
            reader = ModelReader(stack.enter_context(path.open("rb")), str(path), kind, precision)
        yield reader


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


class ModelReader:
    """Checks the header on creation, and the rest as `read` streams it. `text` is set once that has ended.

    The digests are those at `precision`, which is the file's own unless another is asked for.
    """

    config: Any  # a Config or an EncoderConfig
    text: TextAssets
    export: str | None = None  # an export's digest, which is set with `text`

    def __init__(self, file: BinaryIO, path: str, kind: type[AnyConfig] | None, precision: str | None = None) -> None:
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
        self.amendments = fields.get("text_amendments", {})
        self._plain_digest, self._stored_export = fields["digest"], fields.get("export")
        self._own_precision = fields.get("precision", PLAIN_PRECISION)
        self.precision: str = precision or self._own_precision
        self.digest = self.digest_at(self.precision)
        wanted, kind = kind, EncoderConfig if is_encoder_config(self._stored_config) else Config
        if wanted not in (None, kind):
            raise ValueError(f"{path} holds {IS_DECODER if kind is Config else IS_ENCODER}")
        try:
            self.config = kind.from_json(json.dumps(self._stored_config))
        except ValueError as error:
            raise self._corrupted(error) from None
        self.adapter = AdapterName(**fields["adapter"]) if "adapter" in fields else None
        if kind is EncoderConfig and (self._stored_export is not None or self.adapter):
            raise self._corrupted("an encoder has neither an export nor an adapter")
        if fields["format"] != file_version(fields):
            raise self._corrupted(f"its fields are not those of format version {fields['format']}")
        self._table, self._data_start = self._checked(table), len(header)
        expected = len(header) + self._table[TEXT]["data_offsets"][1]
        self._require(expected)
        if self._size > expected:
            raise self._corrupted(f"it has {self._size} bytes, but should end after {expected}")

    @property
    def identity(self) -> Identity:
        """It has the export's digest once the file has been read."""
        names = self.name, self.revision, self.digest, os.path.abspath(self._path), self.adapter, self.config.weights
        return Identity(*names, export=self.export, precision=self.precision)

    def read(self, keep: Keeper, threads: int) -> dict[str, Any]:
        """What `keep` makes of each tensor, on up to `threads` threads. The digest is checked after the last.

        A matrix comes in runs of a multiple of ROW_MULTIPLE rows, each overwritten by the next. Any other tensor comes
        whole. A piece is within the kernels' bounds when it is given.
        """
        results = dict(zip(self._table, self._read_tensors(keep, threads), strict=True))
        hashes = {name: sha for name, (_, sha) in results.items()}
        if digest_of_hashes(self._stored_config, hashes, self.amendments) != self._plain_digest:
            raise self._corrupted("its tensors do not match its digest")
        if self._stored_export is not None:
            if export_digest(self.digest_at(self._own_precision), hashes) != self._stored_export:
                raise self._corrupted("its derived tensors do not match its export digest")
            self.export = export_digest(self.digest, hashes)
        tensors = {name: kept for name, (kept, _) in results.items() if not name.startswith(DERIVED)}
        try:
            self.text = TextAssets.from_bytes(tensors.pop(TEXT), self.amendments)
        except ValueError as error:
            raise self._corrupted(error) from None
        return tensors

    def check(self, threads: int) -> None:
        """`read`, keeping nothing."""
        self.read(lambda name, pieces: sum(map(len, pieces)), threads)

    def digest_at(self, precision: str) -> str:
        return digest_at(precision, self._plain_digest, self.amendments)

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
                if name != TEXT:
                    check_ranges(name, piece)
            except ValueError as error:
                raise self._corrupted(error) from None
            return piece.astype(piece.dtype.newbyteorder("="), copy=False)

        pieces = map(checked, self._pieces(self._table[name]))
        kept = b"".join(piece.data for piece in pieces) if name == TEXT else keep(name, pieces)
        return kept, hasher.hexdigest()

    def _pieces(self, entry: dict[str, Any]) -> Iterator[np.ndarray]:
        rows, *width = entry["shape"]
        run = min(rows, padded_width(PIECE_BYTES // width[0], ROW_MULTIPLE)) if width else rows
        buffer = np.empty((run, *width), NUMPY_DTYPES[entry["dtype"]])
        offset = self._data_start + entry["data_offsets"][0]
        for first in range(0, rows, run):
            piece = buffer[: rows - first]
            unfilled = piece.data.cast("B")
            while unfilled:
                with _reading(self._path):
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
        if file_header(fields, table) != header:
            raise self._corrupted("its header does not match its checksum")
        refuse_newer(self._path, fields, known_fields(fields))
        try:
            check_fields("its header", fields, known_fields(fields))
        except ValueError as error:
            raise self._corrupted(error) from None

    def _checked(self, table: dict[str, Any]) -> dict[str, dict[str, Any]]:
        token_bytes = 0 if self._stored_export is None else self._length(table, TOKEN_BYTES, 1)
        expected: dict[str, dict[str, Any]] = file_table(self.config, self._length(table, TEXT, 2), token_bytes)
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

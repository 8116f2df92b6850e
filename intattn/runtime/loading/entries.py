"""The cache's folder as a whole: what it holds, what may go, and removing that."""

import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from ...fixed import ARITHMETIC_VERSION
from ..formats.model_reader import ModelReader, read_header

CONVERTER_VERSION = 5  # raised when the same files convert otherwise, or are refused

# The origin stands for a checkpoint's place and its adapter's, and the key for what those held. Versions before 4 had
# no origin.
_NAME = re.compile(
    r"(?P<label>.+?)(-o(?P<origin>[0-9a-f]{12}))?-(?P<key>[0-9a-f]{32})(-[a-z0-9]+)*-c(?P<version>\d+)a\d+\.safetensors"
)
_PICKLED = ".pickled"  # ends the name of an empty file beside an entry that a pickle refers to


def cache_folder() -> Path:
    local = os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else None
    home = os.environ.get("XDG_CACHE_HOME") or local or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("INTATTN_CACHE") or os.path.join(home, "intattn"))))


def entry_name(label: str, origin: str, key: str, variants: list[str]) -> str:
    return "-".join([label, f"o{origin}", key, *variants, f"c{CONVERTER_VERSION}a{ARITHMETIC_VERSION}.safetensors"])


def _header(path: Path) -> ModelReader | None:
    """None if it is damaged, or a later release's."""
    with suppress(ValueError):
        return read_header(path)
    return None


class Entry:
    def __init__(self, path: Path, name: re.Match[str]) -> None:
        self.path, self.label, self.origin, self.key = path, name["label"], name["origin"], name["key"]
        self.version = int(name["version"])
        self._marker = path.with_name(path.name + _PICKLED)

    @classmethod
    def at(cls, path: Path) -> "Entry | None":
        return cls(path, name) if (name := _NAME.fullmatch(path.name)) else None

    @cached_property
    def header(self) -> ModelReader | None:
        return _header(self.path)

    @property
    def is_pickled(self) -> bool:
        return self._marker.exists()

    def keep_for_pickles(self) -> None:
        with suppress(OSError):  # where it cannot be marked, it cannot be removed either
            self._marker.touch()

    @property
    def is_loaded(self) -> bool:
        """By any process. Its model could yet be pickled. On Windows, removing it fails by itself."""
        try:
            with self.path.open("rb") as file:
                _lock(file, "LOCK_EX")
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def is_replaced_by(self, newer: "Entry") -> bool:
        """Whether its checkpoint has changed since, or the converter. Without an origin, only the same model tells."""
        if self.origin:
            is_later = newer.version > self.version or (newer.version == self.version and newer.key != self.key)
            return self.origin == newer.origin and is_later
        if self.label != newer.label or not newer.origin or not self.header or not newer.header:
            return False
        return (self.header.digest, self.header.amendments) == (newer.header.digest, newer.header.amendments)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._marker.unlink(missing_ok=True)


def entries(folder: Path | None = None) -> list[Entry]:
    """Only what a conversion has written."""
    paths = sorted((folder or cache_folder()).glob("*.safetensors"))
    return [entry for path in paths if path.is_file() and (entry := Entry.at(path))]


def _cached(path: Path) -> Entry | None:
    return Entry.at(path) if path.parent == cache_folder() else None


def _lock(file: BinaryIO, kind: str) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, getattr(fcntl, kind) | fcntl.LOCK_NB)


def keep_for_pickles(path: Path) -> None:
    if entry := _cached(path):
        entry.keep_for_pickles()


def hold_for(owner: object, path: Path) -> None:
    """Keeps an entry from being removed unasked while the owner lives."""
    if _cached(path):
        with suppress(OSError):  # some file systems have no locks
            file = path.open("rb")
            weakref.finalize(owner, file.close)
            _lock(file, "LOCK_SH")


def remove_replaced(path: Path) -> None:
    """Those that the sound and current entry at `path` replaces, unless a model or a pickle still needs them."""
    if (current := Entry.at(path)) is None:
        return
    for entry in entries(path.parent):
        if entry.is_replaced_by(current) and not (entry.is_pickled and entry.origin) and not entry.is_loaded:
            if not entry.origin:  # its release marked no pickles, so the same model must serve any
                current.keep_for_pickles()
            with suppress(OSError):
                entry.remove()


def find_by_digest(digest: str, precision: str) -> Iterator[Path]:
    """By their headers, which only reading all of a file confirms."""
    for path in sorted(cache_folder().glob("*.safetensors")):
        if path.is_file() and (header := _header(path)) and header.digest_at(precision) == digest:
            yield path

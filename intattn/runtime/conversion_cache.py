"""Where the conversions of one checkpoint are kept."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, TypeVar

from ..files import replacing
from ..fixed import ARITHMETIC_VERSION
from .checkpoint.hub import Folder
from .checkpoint.lora import LocatedAdapter
from .checkpoint.reader import fingerprint

# Raised when the same files convert otherwise, or are refused. Older entries stay, since pickles refer to them.
_CONVERTER_VERSION = 3

Entry = TypeVar("Entry")


def cache_folder() -> Path:
    local = os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else None
    home = os.environ.get("XDG_CACHE_HOME") or local or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("INTATTN_CACHE") or os.path.join(home, "intattn"))))


def _warn_caller(notice: str) -> None:
    """At the line that called a loader, however deep that loader is."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    own = list(takewhile(lambda name: name.startswith("intattn."), modules))
    warnings.warn(notice, RuntimeWarning, stacklevel=len(own) + 1)


def read_entry(path: Path, read: Callable[[Path], Entry]) -> Entry | None:
    """None if it is missing or damaged."""
    try:
        return read(path) if os.path.isfile(path) else None
    except ValueError as error:
        _warn_caller(f"converting again, since the cached {error}")
        return None


def write_entry(path: Path, write: Callable[[BinaryIO], str]) -> str | None:
    """The digest that `write` gives, or None if the cache cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            return write(file)
    except OSError as error:
        remedy = "set INTATTN_CACHE to a folder that can be written"
        _warn_caller(f"the conversion is not cached ({error.strerror}); {remedy}")
        return None


class ConversionCache:
    def __init__(self, root: Path, checkpoint: Folder, weights: str = "int8") -> None:
        self._root, self._checkpoint = root, checkpoint
        label = re.sub(r"[^\w.-]", "_", Path(checkpoint.name).name, flags=re.ASCII)
        self._label = label.lstrip(".")[:64] or "model"
        self._format = "" if weights == "int8" else f"-{weights}"

    def entry(self, key: str) -> Path:
        """`key` is a `Checkpoint.fingerprint`."""
        return self._root / f"{self._label}-{key}{self._format}-c{_CONVERTER_VERSION}a{ARITHMETIC_VERSION}.safetensors"

    def commit_entry(self, adapter: LocatedAdapter) -> Path | None:
        """A hub commit's entry is found without any of its files. A folder's is not."""
        if self._checkpoint.commit is None:
            return None
        if adapter is None:
            noted = [has_one for has_one in (False, True) if os.path.isfile(self._adapter_note(has_one))]
            if not noted:
                return None
            adapter = noted[0] and self._checkpoint
        return self.entry(fingerprint(self._checkpoint.stamp(()), adapter))

    def note_adapter(self, has_one: bool) -> None:
        """Records whether a hub commit carries an adapter, and so which of its entries is the default one."""
        if self._checkpoint.commit is not None:
            with suppress(OSError):  # it only saves the next load a look at the hub's cache
                self._adapter_note(has_one).touch()

    def _adapter_note(self, has_one: bool) -> Path:
        suffix = "own-adapter" if has_one else "no-adapter"
        return self._root / f"{self._label}-{fingerprint(self._checkpoint.stamp(()), False)}.{suffix}"

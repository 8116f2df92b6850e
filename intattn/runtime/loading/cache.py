"""Where the conversions of one checkpoint are kept."""

import hashlib
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product, takewhile
from pathlib import Path
from typing import BinaryIO, TypeVar

from ...writing import replacing
from ..architectures.config import Config
from ..architectures.encoder_config import AnyConfig
from ..formats.model_reader import ModelReader, read_header
from ..sources.files import fingerprint
from ..sources.hub import Folder
from ..sources.lora import LocatedAdapter
from .entries import entry_name
from .places import Choices

Result = TypeVar("Result")


def _warn_caller(notice: str) -> None:
    """At the line that called a loader, however deep that loader is."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    own = list(takewhile(lambda name: name.startswith("intattn."), modules))
    warnings.warn(notice, RuntimeWarning, stacklevel=len(own) + 1)


def write_entry(path: Path, write: Callable[[BinaryIO], object]) -> bool:
    """Whether the cache could be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            write(file)
    except OSError as error:
        remedy = "set INTATTN_CACHE to a folder that can be written"
        _warn_caller(f"the conversion is not cached ({error.strerror}); {remedy}")
        return False
    return True


class ConversionCache:
    """A checkpoint's default conversion has no format in its name, so it is found without asking which that is."""

    def __init__(self, root: Path, checkpoint: Folder, kind: type[AnyConfig], choices: Choices) -> None:
        self._root, self._checkpoint, self._kind, self._choices = root, checkpoint, kind, choices
        label = re.sub(r"[^\w.-]", "_", Path(checkpoint.name).name, flags=re.ASCII)
        self._label = label.lstrip(".")[:64] or "model"
        self._damaged: set[Path] = set()

    def entry(self, adapter: LocatedAdapter, key: str, config: AnyConfig, is_default: bool) -> Path:
        """`key` is a checkpoint's `fingerprint`."""
        is_long = isinstance(config, Config) and not config.is_conversion_for(None)
        return self._path(adapter, key, None if is_default else config.weights, is_long)

    def read(self, adapter: LocatedAdapter, key: str, read: Callable[[Path, ModelReader], Result]) -> Result | None:
        """`read` gets the entry and its header. None if it is missing or damaged."""
        for path in self._present(adapter, key):
            try:
                header = read_header(path, self._kind)
                if self._serves(header.config):
                    return read(path, header)
            except ValueError as error:
                self._damaged.add(path)
                _warn_caller(f"converting again, since the cached {error}")
        return None

    def read_commit(self, adapter: LocatedAdapter, read: Callable[[Path, ModelReader], Result]) -> Result | None:
        """A hub commit's entry is found without any of its files. A folder's is not."""
        if self._checkpoint.commit is None:
            return None
        if adapter is None:
            noted = [has_one for has_one in (False, True) if os.path.isfile(self._adapter_note(has_one))]
            if not noted:
                return None
            adapter = noted[0] and self._checkpoint
        return self.read(adapter, fingerprint(self._checkpoint.stamp(()), adapter), read)

    def note_adapter(self, has_one: bool | None) -> None:
        """Records whether a hub commit carries an adapter, and so which of its entries is the default one."""
        if has_one is not None and self._checkpoint.commit is not None:
            with suppress(OSError):  # it only saves the next load a look at the hub's cache
                self._adapter_note(has_one).touch()

    def _present(self, adapter: LocatedAdapter, key: str) -> Iterator[Path]:
        forms = product(dict.fromkeys((None, self._choices.weights)), (False, True))
        paths = (self._path(adapter, key, weights, is_long) for weights, is_long in forms)
        return (path for path in paths if os.path.isfile(path) and path not in self._damaged)

    def _serves(self, config: AnyConfig) -> bool:
        if self._choices.weights not in (None, config.weights):
            return False
        return not isinstance(config, Config) or config.is_conversion_for(self._choices.context)

    def _path(self, adapter: LocatedAdapter, key: str, weights: str | None, is_long: bool) -> Path:
        origin = hashlib.sha256(ascii([self._checkpoint.place, adapter.place if adapter else None]).encode())
        variants = [self._kind is not Config and "encoder", weights, is_long and "long"]
        return self._root / entry_name(self._label, origin.hexdigest()[:12], key, [name for name in variants if name])

    def _adapter_note(self, has_one: bool) -> Path:
        suffix = "own-adapter" if has_one else "no-adapter"
        return self._root / f"{self._label}-{fingerprint(self._checkpoint.stamp(()), False)}.{suffix}"

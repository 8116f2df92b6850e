"""Where `--receipt` writes. It replaces a receipt, and nothing else."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import read_json_object, replacing
from ..runtime.formats.receipt import RECEIPT_FORMAT
from .stdio import STDERR, STDOUT, same_file


def check_destination(name: str) -> None:
    """Call it before the work, so that a mistyped path does not cost a long reply."""
    stream = _stream(name)
    if stream is None:
        _check_replaceable(Path(name))
    elif isinstance(stream, int):
        try:
            os.write(stream, b"")
        except (OSError, OverflowError):
            raise ValueError(f"cannot write the receipt to {name}: it is not open for writing") from None


def write_receipt(name: str, receipt: Mapping[str, Any]) -> None:
    check_destination(name)  # again, since a reply may take minutes
    stream = _stream(name)
    with replacing(Path(name)) if stream is None else open(stream, "wb", closefd=isinstance(stream, Path)) as file:
        file.write(json.dumps(receipt).encode() + b"\n")


def _stream(name: str) -> int | Path | None:
    """A pipe, a device or an inherited descriptor. Opening the last by its name would lose the shell's `>>`."""
    path = Path(name)
    if name == "-" or same_file(name, STDOUT):
        return STDOUT
    if same_file(name, STDERR):
        return STDERR
    if path.name.isdecimal() and same_file(str(path.parent), "/dev/fd"):
        return int(path.name)
    return path if path.is_fifo() or path.is_char_device() else None


def _check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write the receipt to {path}: it is not a regular file")
    if path.exists() and path.stat().st_size and not _is_receipt(path):
        raise ValueError(f"{path} exists and is not a receipt, so it is not replaced")
    folder = Path(os.path.realpath(path)).parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write the receipt to {path}: {folder} is not a writable folder")


def _is_receipt(path: Path) -> bool:
    """Of any version, and true or not. A log of several is not one."""
    try:
        return read_json_object(path).get("format") == RECEIPT_FORMAT
    except ValueError:
        return False

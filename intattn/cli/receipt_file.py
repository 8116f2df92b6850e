"""Where `--receipt` writes. It replaces a receipt or adds to a log of them, and touches nothing else."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import MAX_BYTES, decode_text, json_object, read_bytes
from ..runtime.formats.receipt import RECEIPT_FORMAT
from ..writing import is_read_only_on_windows, replacing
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


def check_log(name: str) -> None:
    path = Path(name)
    if _stream(name) is not None or not path.is_file():
        return check_destination(name)
    with path.open("r+b") as file:  # which also finds a file that cannot be written
        first = file.readline(MAX_BYTES)
    if first and not _is_receipt(first):
        raise ValueError(f"{path} exists and is not a log of receipts, so nothing is added to it")


def log_receipt(name: str, receipt: Mapping[str, Any]) -> None:
    """Adds a whole line or nothing."""
    if _stream(name) is not None:
        return write_receipt(name, receipt)
    with open(name, "a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(end - 1, 0))
        line = (b"" if file.read(1) in (b"", b"\n") else b"\n") + json.dumps(receipt).encode() + b"\n"
        if file.write(line) != len(line):
            file.truncate(end)
            raise OSError(errno.ENOSPC, f"cannot add the receipt to {name}: there is no room")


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
    if path.exists() and path.stat().st_size and not _is_receipt(read_bytes(path)):
        raise ValueError(f"{path} exists and is not a receipt, so it is not replaced")
    if is_read_only_on_windows(path):
        raise ValueError(f"cannot write the receipt to {path}: it is read-only")
    folder = Path(os.path.realpath(path)).parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write the receipt to {path}: {folder} is not a writable folder")


def _is_receipt(data: bytes) -> bool:
    """Of any version, and true or not. A log of several is not one."""
    try:
        return json_object(decode_text(data, "it"), "it", last_key_wins=True).get("format") == RECEIPT_FORMAT
    except ValueError:
        return False

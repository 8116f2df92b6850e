"""Finding saved results: in files, folders and standard input."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..runtime.audit.reading import is_model, results_in
from ..runtime.audit.saved import Saved, fault, with_receipts_attached
from ..runtime.formats.receipt import UncheckedReceiptError
from .stdio import describe, read_input

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse")
_START_BYTES = 16


def find_results(paths: list[str]) -> Iterator[Saved]:
    return with_receipts_attached(_in_paths(paths))  # a result's receipt may be in the next file


def _in_paths(paths: list[str]) -> Iterator[Saved]:
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            yield from _in_file(path)
            continue
        faults: list[OSError] = []
        files = sorted(_files_under(path, faults))
        for error in faults:
            yield _missing(str(error.filename), f"cannot read {error.filename}: {error.strerror}")
        if not (files or faults):
            yield _missing(path, f"{path} holds no file that ends in {', '.join(_SUFFIXES)}")
        for file in files:
            yield from _in_file(file)


def _files_under(folder: str, faults: list[OSError]) -> Iterator[str]:
    """Hidden ones are left out: systems and editors put their own there."""
    for parent, folders, names in os.walk(folder, onerror=faults.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        wanted = (name for name in names if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES)
        yield from (os.path.join(parent, name) for name in wanted)


def _missing(place: str, cause: str) -> Saved:
    return fault(place, UncheckedReceiptError(cause))


def _in_file(path: str) -> Iterator[Saved]:
    name = "standard input" if path == "-" else path
    try:
        yield from results_in(_start_of_model(path) or read_input(path)[0], name)
    except (MemoryError, RecursionError, ValueError) as error:
        yield _missing(name, describe(error))


def _start_of_model(path: str) -> bytes | None:
    """Its start is enough to tell it from a receipt, and all of it may be past the limit on what is read."""
    if path != "-" and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return start if is_model(start := file.read(_START_BYTES)) else None
    return None

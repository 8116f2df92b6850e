"""Finding receipts: in files, folders, JSON Lines and standard input, alone or inside the results that hold them."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..files import decode_text, json_object, text_encoding
from ..runtime.formats.receipt import ReceiptError, UncheckedReceiptError
from .stdio import read_input

_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Found(NamedTuple):
    place: str
    receipt: Any  # or the ReceiptError that says why there is none
    holder: dict[str, Any]  # the result around it, if any


def find_receipts(paths: list[str]) -> Iterator[Found]:
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            yield from _in_file(path)
            continue
        faults: list[OSError] = []
        files = sorted(_files_under(path, faults))
        for fault in faults:
            yield _missing(str(fault.filename), f"cannot read {fault.filename}: {fault.strerror}")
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


def _missing(place: str, cause: str) -> Found:
    return Found(place, UncheckedReceiptError(cause), {})


def _in_file(path: str) -> Iterator[Found]:
    try:
        data, name = read_input(path)
        if not text_encoding(data).startswith("utf-8"):
            data = decode_text(data, name).encode()
    except ValueError as error:
        yield _missing(path, str(error))
        return
    data = data.removeprefix(codecs.BOM_UTF8)
    lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    if not lines:
        yield _missing(name, f"{name} is empty: it holds no receipt")
    elif len(lines) > 1 and any(line.startswith(b"{") and line.rstrip().endswith(b"}") for _, line in lines):
        for number, line in lines:
            yield from _in_object(line, f"{name}, line {number}")
    else:
        yield from _in_object(data, name)


def _in_object(data: bytes, place: str) -> Iterator[Found]:
    try:
        value = json_object(decode_text(data, place), place)
    except ValueError as error:
        yield Found(place, ReceiptError(str(error)), {})
        return
    choices = value.get("choices")
    if "format" not in value and choices and isinstance(choices, list) and all(isinstance(c, dict) for c in choices):
        yield from (_in_result(choice, f"{place}, choice {n}") for n, choice in enumerate(choices))
    elif "format" not in value and value.keys() & {"receipt", "digest", "line"}:
        yield _in_result(value, place)
    else:
        yield Found(place, value, {})


def _in_result(result: dict[str, Any], place: str) -> Found:
    if result.get("receipt") is not None:
        return Found(place, result["receipt"], result)
    if "error" in result:
        return _missing(place, f"its request failed, so it has no receipt: {result['error']!s:.200}")
    return _missing(place, 'it is a result with no receipt: ask for one with "receipt": true')

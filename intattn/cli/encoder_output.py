"""What `intattn embed` and `intattn classify` write: a .npy file or JSON Lines, over their own results alone."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.lib import format as npy

from ..writing import replacing
from .encoder_input import Line
from .stdio import STDERR, STDOUT, same_file

# How `JsonLines` begins a line.
_RESULT = re.compile(rb'^\{"line": \d+, (?:"id": [^\n]*, )?"(?:truncated": (?:true|false), "(\w+)|error)": ', re.M)
_HEAD_BYTES = 1 << 16


class Spelling(NamedTuple):
    """Of a command's results."""

    noun: str
    key: str  # the first of `fields`
    fields: Callable[[np.ndarray], dict[str, Any]]  # of a row. A double holds a float32, so no reader rounds twice


class Encoded(NamedTuple):
    lines: list[Line]
    rows: np.ndarray  # one for each line: zeros for one that has no text
    cut: list[int]  # line numbers


class Writer(Protocol):
    def write(self, batch: Encoded) -> None: ...


class JsonLines:
    def __init__(self, file: BinaryIO, spelling: Spelling) -> None:
        self._file, self._spelling = file, spelling

    def write(self, batch: Encoded) -> None:
        cut = set(batch.cut)
        for line, row in zip(batch.lines, batch.rows, strict=True):
            result: dict[str, Any] = {"line": line.number} | ({"id": line.label[0]} if line.label else {})
            if line.error is not None:
                result["error"] = line.error
            elif line.text is not None:
                result |= {"truncated": line.number in cut} | self._spelling.fields(row)
            else:
                continue
            self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()


class Npy:
    """numpy pads a header so that the count of rows can grow in place."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._rows = file, 0

    def write(self, batch: Encoded) -> None:
        self._rows += len(batch.rows)
        header = npy.header_data_from_array_1_0(batch.rows) | {"shape": (self._rows, batch.rows.shape[1])}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header)
        self._file.seek(0, 2)
        self._file.write(batch.rows.tobytes())


def is_standard_output(name: str) -> bool:
    return name == "-" or (not _is_npy(name) and same_file(name, STDOUT))


@contextmanager
def writing(name: str, spelling: Spelling) -> Iterator[Writer]:
    if is_standard_output(name):
        yield JsonLines(sys.stdout.buffer, spelling)
        return
    _check_replaceable(Path(name), spelling)
    with replacing(Path(name)) as file:
        yield Npy(file) if _is_npy(name) else JsonLines(file, spelling)


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def _check_replaceable(path: Path, spelling: Spelling) -> None:
    if same_file(str(path), STDERR) or same_file(str(path.parent), "/dev/fd"):  # the shell may mean `>>`
        raise ValueError(f"cannot write {path}: --output takes a regular file, or - for standard output")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        is_own = _RESULT.match(head) and set(_RESULT.findall(head)) <= {b"", spelling.key.encode()}
        if head and not (head.startswith(npy.MAGIC_PREFIX) or is_own):
            raise ValueError(f"{path} exists and does not hold {spelling.noun}, so it is not replaced")

"""What `intattn embed` writes: a .npy file or JSON Lines. It replaces earlier vectors, and nothing else."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.lib import format as npy

from ..writing import replacing
from .embed_input import Line
from .stdio import STDERR, STDOUT, same_file

# How `JsonLines` begins a file.
_FIRST_RESULT = re.compile(rb'\{"line": \d+, ("id": [^\n]*, )?"(truncated": (true|false), "embedding|error)": ')
_HEAD_BYTES = 1 << 16


class Embedded(NamedTuple):
    lines: list[Line]
    vectors: np.ndarray  # a row for each line: zeros for one that has no text
    cut: list[int]  # line numbers


class Writer(Protocol):
    def write(self, batch: Embedded) -> None: ...


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, batch: Embedded) -> None:
        cut = set(batch.cut)
        for line, vector in zip(batch.lines, batch.vectors, strict=True):
            result: dict[str, Any] = {"line": line.number} | ({"id": line.label[0]} if line.label else {})
            if line.error is not None:
                result["error"] = line.error
            elif line.text is not None:  # a double holds a float32 exactly, so no reader rounds twice
                result |= {"truncated": line.number in cut, "embedding": vector.tolist()}
            else:
                continue
            self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()


class Npy:
    """numpy pads a header so that the count of rows can grow in place."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._rows = file, 0

    def write(self, batch: Embedded) -> None:
        self._rows += len(batch.vectors)
        header = npy.header_data_from_array_1_0(batch.vectors) | {"shape": (self._rows, batch.vectors.shape[1])}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header)
        self._file.seek(0, 2)
        self._file.write(batch.vectors.tobytes())


def is_standard_output(name: str) -> bool:
    return name == "-" or (not _is_npy(name) and same_file(name, STDOUT))


@contextmanager
def writing(name: str) -> Iterator[Writer]:
    if is_standard_output(name):
        yield JsonLines(sys.stdout.buffer)
        return
    _check_replaceable(Path(name))
    with replacing(Path(name)) as file:
        yield Npy(file) if _is_npy(name) else JsonLines(file)


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def _check_replaceable(path: Path) -> None:
    if same_file(str(path), STDERR) or same_file(str(path.parent), "/dev/fd"):  # the shell may mean `>>`
        raise ValueError(f"cannot write {path}: --output takes a regular file, or - for standard output")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not (head.startswith(npy.MAGIC_PREFIX) or _FIRST_RESULT.match(head)):
            raise ValueError(f"{path} exists and does not hold vectors, so it is not replaced")

"""The digest of another build of the C library: `python remote.py TIER THREADS COMMAND...`, where COMMAND runs serve.c.

The package runs as usual, but every call into C goes to that process with all the buffers that its arguments reach,
and continues with what comes back. The local extension lends its type declarations and computes nothing.

A request is the function's name in 64 bytes, then 64-bit words: whether it returns text; the number of buffers; each
buffer's size, alignment and bytes (the first holds the arguments); the number of links; and for each link the buffer
and place of a pointer, and the buffer and offset that it points to. A reply is the result, any text, and the buffers.
"""

import ctypes
import json
import struct
import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from intattn._native import ffi, lib

NAME_BYTES, ARGUMENTS = 64, 10
TEXT, HANDLE = ffi.typeof("char *"), ffi.typeof("intattn_tier *")


class Buffer(NamedTuple):
    start: int
    size: int
    pointers: tuple[int, ...] = ()  # where it holds addresses of other buffers


_buffers: dict[int, Buffer] = {}  # by the address that C is given


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _address(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


@cache
def _pointer_places(ctype: Any) -> tuple[int, ...]:
    if ctype.kind == "struct":
        return tuple(field.offset + at for _, field in ctype.fields for at in _pointer_places(field.type))
    return (0,) if ctype.kind == "pointer" and ctype is not HANDLE else ()


class NotingFFI:
    """cffi, but it notes the extent of what it allocates."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ffi, name)

    def new(self, ctype: Any, value: Any = None) -> Any:
        data = ffi.new(ctype, value)
        item, size = ffi.typeof(data).item, len(ffi.buffer(data))
        places = tuple(first + at for first in range(0, size, ffi.sizeof(item)) for at in _pointer_places(item))
        _buffers[_address(data)] = Buffer(_address(data), size, places)
        return data


def noting_pointer(array: np.ndarray | None) -> Any:
    if array is None:
        return ffi.NULL
    start, end = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    _buffers[array.ctypes.data] = Buffer(start, end - start)
    return ffi.cast("void *", array.ctypes.data)


def _links(buffers: list[Buffer]) -> Iterator[tuple[int, int, int, int]]:
    """Follows every pointer, and appends what it reaches to `buffers`."""
    for holder, buffer in enumerate(buffers):
        for at in buffer.pointers:
            if address := ctypes.c_int64.from_address(buffer.start + at).value:
                target = _buffers[address]
                if target not in buffers:
                    buffers.append(target)
                yield holder, at, buffers.index(target), address - target.start


class RemoteLibrary:
    def __init__(self, process: Any) -> None:
        self._process = process

    def __getattr__(self, name: str) -> Any:
        value = getattr(lib, name)
        return partial(self._call, name, ffi.typeof(value)) if callable(value) else value

    def _receive(self, size: int) -> bytes:
        data = self._process.stdout.read(size)
        if len(data) < size:
            sys.exit(f"the library's process ended with status {self._process.wait()}")
        return data

    def _call(self, name: str, signature: Any, *arguments: Any) -> Any:
        values = [NotingFFI().new("char[]", value) if isinstance(value, bytes) else value for value in arguments]
        words, places = ffi.new("int64_t[]", ARGUMENTS), []
        for index, (ctype, value) in enumerate(zip(signature.args, values, strict=True)):
            ffi.cast(ffi.getctype(ctype, "*"), words + index)[0] = value
            places += [8 * index + at for at in _pointer_places(ctype)]
        buffers = [Buffer(_address(words), ffi.sizeof(words), tuple(places))]
        links = list(_links(buffers))
        sent = [ctypes.string_at(buffer.start, buffer.size) for buffer in buffers]
        message = [name.encode().ljust(NAME_BYTES, b"\0"), _words(signature.result is TEXT, len(buffers))]
        for buffer, data in zip(buffers, sent, strict=True):
            message += [_words(buffer.size, 16 if buffer.start % 64 else 64), data]
        self._process.stdin.write(b"".join([*message, _words(len(links)), *(_words(*link) for link in links)]))
        self._process.stdin.flush()

        (result,) = struct.unpack("<q", self._receive(8))
        text = self._receive(result) if signature.result is TEXT else None
        for buffer, before in zip(buffers, sent, strict=True):
            after = self._receive(buffer.size)
            if after != before and not buffer.pointers:  # C writes to no struct that holds pointers
                ctypes.memmove(buffer.start, after, buffer.size)
        if text is not None:
            return ffi.new("char[]", text)
        return None if signature.result.kind == "void" else int(ffi.cast(signature.result, result))


def main(tier: str, threads: str, *command: str) -> int:
    if "intattn.tiers.binding" in sys.modules:
        sys.exit("the package has already bound the local library")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        library = RemoteLibrary(process)
        sys.modules["intattn._native"] = SimpleNamespace(ffi=NotingFFI(), lib=library)  # type: ignore[assignment]
        from intattn import golden, tiers
        from intattn.tiers import binding

        binding.pointer = noting_pointer
        report: dict[str, Any] = {"features": sorted(tiers.cpu_features())}
        if tier in ("auto", *tiers.available_tiers()):
            report |= golden.check(tier=tier, threads=int(threads)).summary()
    print(json.dumps(report))
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

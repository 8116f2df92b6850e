"""The digest of another build of the C library: `python remote.py TIER THREADS COMMAND...`, where COMMAND runs serve.c.

The package runs as usual, but every call into C goes to that process with all the buffers that its arguments reach,
and continues with what comes back. The local extension lends its type declarations and computes nothing.

That process first says how large its pointers are, since structs must be laid out again for narrower ones.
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
    item: Any = None  # its type, where that is a struct


class Layout(NamedTuple):
    size: int
    alignment: int
    scalars: tuple[tuple[int, int, int], ...]  # the place of each here and there, and its size there


_buffers: dict[int, Buffer] = {}  # by the address that C is given


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _address(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


def _members(ctype: Any) -> list[tuple[int, Any]]:
    """The place and type of each field of a struct, or item of an array."""
    if ctype.kind == "array":
        return [(index * ffi.sizeof(ctype.item), ctype.item) for index in range(ctype.length)]
    return [(field.offset, field.type) for _, field in ctype.fields] if ctype.kind == "struct" else []


@cache
def _pointer_places(ctype: Any) -> tuple[int, ...]:
    if members := _members(ctype):
        return tuple(offset + at for offset, member in members for at in _pointer_places(member))
    return (0,) if ctype.kind == "pointer" and ctype is not HANDLE else ()


@cache
def _layout(ctype: Any, pointer_bytes: int) -> Layout:
    if not (members := _members(ctype)):
        size = pointer_bytes if ctype.kind == "pointer" else ffi.sizeof(ctype)
        return Layout(size, size, ((0, 0, size),))
    end, alignment, scalars = 0, 1, []
    for offset, member in members:
        inner = _layout(member, pointer_bytes)
        start = end + -end % inner.alignment
        scalars += [(offset + here, start + there, size) for here, there, size in inner.scalars]
        end, alignment = start + inner.size, max(alignment, inner.alignment)
    return Layout(end + -end % alignment, alignment, tuple(scalars))


def _laid_out(buffer: Buffer, pointer_bytes: int) -> tuple[bytes, dict[int, int]]:
    """Its bytes for the other process, and where its fields have moved."""
    data = ctypes.string_at(buffer.start, buffer.size)
    if pointer_bytes == ffi.sizeof("void *") or not (buffer.item and buffer.pointers):
        return data, {}
    layout, stride = _layout(buffer.item, pointer_bytes), ffi.sizeof(buffer.item)
    narrow, moves = bytearray(buffer.size // stride * layout.size), {}
    for index in range(buffer.size // stride):
        for here, there, size in layout.scalars:
            source, target = index * stride + here, index * layout.size + there
            narrow[target : target + size], moves[source] = data[source : source + size], target
    return bytes(narrow), moves


def calls_header() -> str:
    """The calls.h of serve.c."""
    lines, names = [], [name for name in dir(lib) if callable(getattr(lib, name))]
    names = [name for name in names if ffi.typeof(getattr(lib, name)).result.kind != "struct"]
    for name in names:
        signature = ffi.typeof(getattr(lib, name))
        types = [{"pointer": "any_pointer", "function": "any_pointer"}.get(t.kind, t.cname) for t in signature.args]
        call = f"{name}({', '.join(f'ARGUMENT({ctype}, {index})' for index, ctype in enumerate(types))})"
        value = {"void": f"({call}, 0)", "pointer": f"(intptr_t){call}"}.get(signature.result.kind, call)
        lines.append(f"static int64_t call_{name}(const char *words) {{ (void)words; return {value}; }}")
    table = ", ".join(f'{{"{name}", call_{name}}}' for name in names)
    listing = f"static const struct {{ const char *name; any_call *call; }} CALLS[] = {{{table}}};"
    return "\n".join(["typedef void *any_pointer;", *lines, listing, ""])


class NotingFFI:
    """cffi, but it notes the extent of what it allocates."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ffi, name)

    def new(self, ctype: Any, value: Any = None) -> Any:
        data = ffi.new(ctype, value)
        item, size = ffi.typeof(data).item, len(ffi.buffer(data))
        places = tuple(first + at for first in range(0, size, ffi.sizeof(item)) for at in _pointer_places(item))
        _buffers[_address(data)] = Buffer(_address(data), size, places, item if item.kind == "struct" else None)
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
        (self._pointer_bytes,) = struct.unpack("<q", self._receive(8))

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
        links: list[tuple[int, ...]] = list(_links(buffers))
        sent, moves = zip(*(_laid_out(buffer, self._pointer_bytes) for buffer in buffers), strict=True)
        links = [(holder, moves[holder].get(at, at), *target) for holder, at, *target in links]
        message = [name.encode().ljust(NAME_BYTES, b"\0"), _words(signature.result is TEXT, len(buffers))]
        for buffer, data in zip(buffers, sent, strict=True):
            message += [_words(len(data), 16 if buffer.start % 64 else 64), data]
        self._process.stdin.write(b"".join([*message, _words(len(links)), *(_words(*link) for link in links)]))
        self._process.stdin.flush()

        (result,) = struct.unpack("<q", self._receive(8))
        text = self._receive(result) if signature.result is TEXT else None
        for buffer, before in zip(buffers, sent, strict=True):
            after = self._receive(len(before))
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

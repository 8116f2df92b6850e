"""Reading the text and JSON files that users supply, and writing files whole or not at all."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 1 << 28

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
    (b"", "UTF-8"),
)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or whatever a byte order mark announces. Line ends are kept as they are."""
    mark, encoding = next(entry for entry in _MARKS if data.startswith(entry[0]))
    try:
        text = data[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not {encoding} text: {error.reason} at byte {len(mark) + error.start}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes: it is binary, or UTF-16 or UTF-32 without a byte order mark")
    return text


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, as `decode_text` reads it. An empty file gives an empty string."""
    data = bytearray()
    try:
        with Path(path).open("rb") as file:
            while block := file.read(1 << 20):  # in blocks, since a pipe has no size to check first
                data += block
                if len(data) > MAX_BYTES:
                    raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(bytes(data), str(path))


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".intattn-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def one_line(error: BaseException) -> str:
    """A library's error message, cut to fit inside one of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__

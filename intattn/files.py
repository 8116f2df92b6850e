"""Reading the text and JSON that users supply."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

from .quoting import one_line

MAX_BYTES = 1 << 28


def text_encoding(data: bytes) -> str:
    """UTF-8, or whatever a byte order mark announces."""
    encoding = json.detect_encoding(data)
    # It names a byte order only when it guesses from NUL bytes, which is sound for JSON but not for any text.
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding


def decode_text(data: bytes, name: str) -> str:
    """The text without its byte order mark. Line ends are kept as they are."""
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        offset = len(data) - len(error.object) + error.start  # a codec may have dropped the mark
        raise ValueError(f"{name} is not {error.encoding.upper()} text: {error.reason} at byte {offset}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes: it is binary, or UTF-16 or UTF-32 without a byte order mark")
    return text


def checked_text(value: object, name: str) -> str:
    """A str can hold half a character, as JSON's escapes can spell one."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {'null' if value is None else type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: lone surrogate {value[error.start]!r}") from None
    return value


def whole_number(value: Any) -> Any:
    """Data frames write 2 as 2.0 once a column has a gap. From 2^53 on, digits may have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def copied_id(value: Any) -> Any:
    """A record's `id`, of any JSON type, for its result. NaN and the infinities, which JSON lacks, become null."""
    try:
        return json.loads(json.dumps(whole_number(value)), parse_constant=lambda _: None)
    except RecursionError:
        raise ValueError("id is nested too deeply") from None


def read_to_end(file: BinaryIO, name: str) -> bytes:
    data = bytearray()
    while block := file.read(1 << 20):  # in blocks, since a pipe has no size to check first
        data += block
        if len(data) > MAX_BYTES:
            raise ValueError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return bytes(data)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return read_to_end(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, as `decode_text` reads it. An empty file gives an empty string."""
    return decode_text(read_bytes(path), str(path))


def json_object(text: str, name: str, *, last_key_wins: bool = False) -> dict[str, Any]:
    value = json_value(text, name, last_key_wins=last_key_wins)
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not a {type(value).__name__}")
    return value


def json_value(text: str, name: str, *, last_key_wins: bool = False) -> Any:
    """A repeated key is refused by default, since readers disagree on which one counts."""
    try:
        return json.loads(text, object_pairs_hook=None if last_key_wins else _without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""  # a batch line has a number of its own
        raise ValueError(f"{name} is not valid JSON: {error.msg} ({line}column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {one_line(error)}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {key!r:.40} is repeated")
    return found


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint's file as transformers does: of a repeated key, the last one counts."""
    return json_object(read_text(path), str(path), last_key_wins=True)

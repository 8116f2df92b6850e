"""What `intattn embed` reads: a text on each line, taken as the lines arrive."""

import codecs
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..files import checked_text, json_object, text_encoding, whole_number
from .batch_file import ARRAY_REMEDY

MAX_LINE_CHARACTERS = 1 << 24

_BATCH_LINES, _BLOCK_BYTES = 512, 1 << 20
_MARK_BYTES = 4  # of the longest byte order mark

# No text holds NUL, so it can stand for the bytes that do not decode. They then cost only their own line.
codecs.register_error("intattn.nul", lambda error: ("\0", error.end))


class Line(NamedTuple):
    """With neither a text nor an error, it is a blank line among JSON Lines."""

    number: int
    text: str | None = None
    error: str | None = None
    id: str | int | None = None


class Reader:
    """With a `field` the lines are JSON objects. Without, they are texts; `is_sure` says that the user has said so."""

    def __init__(self, file: io.BufferedIOBase, name: str, field: str | None, *, is_sure: bool) -> None:
        self.name, self.bytes_read = name, 0
        self._file, self._field, self._is_sure = file, field, is_sure
        self._encoding = "utf-8"
        self._has_begun = False

    def batches(self) -> Iterator[list[Line]]:
        """A batch never waits for more input."""
        count = 0
        for texts in self._split():
            for start in range(0, len(texts), _BATCH_LINES):
                numbered = enumerate(texts[start : start + _BATCH_LINES], count + start + 1)
                yield [self._line(number, text) for number, text in numbered]
            count += len(texts)

    def _split(self) -> Iterator[list[str]]:
        """The lines that each read completes. Of one past the limit, only enough is kept to show that."""
        block = self._read()
        while 0 < len(block) < _MARK_BYTES and b"\n" not in block and (more := self._read()):
            block += more
        self._encoding = text_encoding(block)
        characters = codecs.getincrementaldecoder(self._encoding)("intattn.nul")
        decoder, begun = io.IncrementalNewlineDecoder(characters, translate=True), ""
        while True:
            lines = decoder.decode(block, final=not block).split("\n")
            lines[0] = begun if len(begun) > MAX_LINE_CHARACTERS else begun + lines[0]
            begun = lines.pop()
            yield lines
            if not block:
                break
            block = self._read()
        yield [begun] if begun else []

    def _read(self) -> bytes:
        try:
            block = self._file.read1(_BLOCK_BYTES)
        except OSError as error:
            raise ValueError(f"cannot read {self.name}: {error.strerror}") from None
        self.bytes_read += len(block)
        return block

    def _line(self, number: int, text: str) -> Line:
        if len(text) > MAX_LINE_CHARACTERS:
            return Line(number, error=f"the line is longer than the limit of {MAX_LINE_CHARACTERS} characters")
        if "\0" in text:
            encoding = self._encoding.removesuffix("-sig").upper()
            return Line(number, error=f"the line is not {encoding} text: it has NUL, or bytes of another encoding")
        text = text.removeprefix("\ufeff")  # files that were joined keep their marks
        if not self._has_begun and text.strip():
            self._has_begun = True
            self._check_kind(text.strip())
        if self._field is None:
            return Line(number, text)
        return _record(number, text, self._field) if text.strip() else Line(number)

    def _check_kind(self, first: str) -> None:
        """Else a mistake about the whole file would give vectors of its syntax, or an error for each line."""
        if self._field is not None and (first == "[" or first.startswith(("[{", "[ {"))):
            raise ValueError(f"{self.name} is one JSON array, but JSON Lines have {ARRAY_REMEDY}")
        if self._field is None and not self._is_sure and first.startswith('{"') and first.endswith("}"):
            remedy = "--field NAME embeds one of their fields, and --lines each whole line"
            raise ValueError(f"{self.name} seems to hold JSON objects: {remedy}")


def _record(number: int, text: str, field: str) -> Line:
    label: Any = None
    try:
        record = json_object(text, "the line")
        label = whole_number(record.get("id"))
        label = label if isinstance(label, str | int) else None
        if field not in record:
            raise ValueError(f"the line has no field {field!r:.40}, only {list(record)!r:.120}; --field names another")
        return Line(number, checked_text(record[field], f"the field {field!r:.40}"), id=label)
    except (TypeError, ValueError) as error:
        return Line(number, error=str(error), id=label)

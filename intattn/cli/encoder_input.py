"""What `intattn embed` and `intattn classify` read: lines of text, JSON or a table, taken as they arrive."""

import codecs
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import PurePath
from typing import Any, NamedTuple

from ..files import MAX_BYTES, checked_text, copied_id, json_object, json_value, text_encoding
from . import table

MAX_LINE_CHARACTERS = 1 << 24

_BATCH_LINES, _BLOCK_BYTES = 512, 1 << 20
_MARK_BYTES = 4  # of the longest byte order mark
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}  # by suffix, for a header that shows none
_RECORD_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS)
_OBJECT_START = re.compile(r'\{\s*(["}]|$)')
_ARRAY_START = re.compile(r'\[\s*(\{\s*"|"[^"]*"\s*,)')
_WHOLE_LINES = "--lines each whole line"

Numbered = tuple[int, str]

# No text holds NUL, so it can stand for the bytes that do not decode. They then cost only their own line.
codecs.register_error("intattn.nul", lambda error: ("\0", error.end))


class Line(NamedTuple):
    """A line or a record. With neither a text nor an error, it is a blank one among records."""

    number: int
    text: str | None = None
    error: str | None = None
    label: tuple[Any, ...] = ()  # its id, if it has one: null is an id too


class LineReader:
    """The flags, the name's suffix and the first line that is not blank say what a file holds."""

    def __init__(self, file: io.BufferedIOBase, name: str, field: str | None, *, whole_lines: bool) -> None:
        self.name, self.bytes_read = name, 0
        self.unit = "line"  # what the numbers count
        self._file, self._field, self._whole_lines = file, field, whole_lines
        self._suffix = PurePath(name).suffix.lower()
        self._encoding = "utf-8"
        self._at_hand: deque[Any] = deque()  # what has been read, and not yet taken

    def batches(self) -> Iterator[list[Line]]:
        """A batch never waits for another record."""
        batch: list[Line] = []
        for line in self._records():
            batch += [line] if line else []
            if batch and (len(batch) == _BATCH_LINES or not self._at_hand):
                yield batch
                batch = []
        if batch:
            yield batch

    def _records(self) -> Iterator[Line | None]:
        """None stands for an empty line of a table, which is no record."""
        lines, is_named_json = self._lines(), self._suffix in _JSON_SUFFIXES
        expects_records = not self._whole_lines and (self._field is not None or self._suffix in _RECORD_SUFFIXES)
        for number, text in lines:
            if text.strip():
                break
            if not expects_records:
                yield Line(number, text)
        else:
            return
        first, blank = text.strip(), range(1, number if expects_records else 0)
        rest = chain(((n, "") for n in blank), [(number, text)], lines)
        if self._whole_lines:
            yield from self._texts(rest)
        elif (_opens_array(first) and (expects_records or number == 1)) or (expects_records and first == "{"):
            yield from self._items(rest, number)
        elif not expects_records:
            self._check_is_text(first)
            yield from self._texts(rest)
        elif is_named_json or (first.startswith("{") and self._field is not None):
            yield from starmap(self._object, rest)
        else:
            yield from self._rows(text, lines)

    def _check_is_text(self, first: str) -> None:
        """Else a mistake about the whole file would give vectors of its syntax."""
        if _OBJECT_START.match(first) or _opens_array(first):
            remedy = f"--field NAME takes a field of its records, and {_WHOLE_LINES}"
            raise ValueError(f"{self.name} seems to hold JSON: {remedy}")
        for name in ("id", "text"):
            columns = table.columns_of(first, table.delimiter_of(first, name, ""))
            if len(columns) > 1 and table.place_of(name, columns) is not None:
                raise self._no_such_column(columns)

    def _texts(self, lines: Iterator[Numbered]) -> Iterator[Line]:
        for number, text in lines:
            yield Line(number, error=fault) if (fault := self._fault(text)) else Line(number, text)

    def _object(self, number: int, text: str) -> Line:
        if not text.strip():
            return Line(number)
        try:
            if fault := self._fault(text):
                raise ValueError(fault)
            return self._record(number, json_object(text, "the line"))
        except ValueError as error:
            return Line(number, error=str(error))

    def _items(self, lines: Iterator[Numbered], first: int) -> Iterator[Line]:
        """Of one JSON value, which is read whole. `first` is the line on which it starts."""
        whole = io.StringIO()
        for number, text in lines:
            if (number > first or "\0" in text) and (fault := self._fault(text)):
                raise ValueError(f"{self.name}, line {number}: {fault}")
            whole.write(f"{text}\n")
            if whole.tell() > MAX_BYTES:
                raise ValueError(f"{self.name} is one JSON value of over {MAX_BYTES} characters: write JSON Lines")
        try:
            value = json_value(whole.getvalue(), self.name)
        except ValueError as error:
            remedy = "JSON Lines have an object on each line, as jq -c writes them, and --lines takes each whole line"
            raise ValueError(f"{error}. {remedy}") from None
        self.unit, self._at_hand = "item", deque(enumerate(value if isinstance(value, list) else [value], 1))
        while self._at_hand:
            number, item = self._at_hand.popleft()
            yield self._record(number, item if isinstance(item, dict) else {self._wanted: item})

    def _rows(self, header: str, lines: Iterator[Numbered]) -> Iterator[Line | None]:
        if fault := self._fault(header):
            raise ValueError(f"{self.name}, in its header: {fault}")
        delimiter = table.delimiter_of(header, self._wanted, _DELIMITERS.get(self._suffix, ""))
        columns = table.columns_of(header, delimiter)
        if self._field is None or (wanted := table.place_of(self._field, columns)) is None:
            raise self._no_such_column(columns)
        label = table.place_of("id", columns)
        try:
            for number, cells in table.rows(lines, header, delimiter, MAX_LINE_CHARACTERS):
                yield self._row(number, cells, columns, wanted, label) if cells else None
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _row(self, number: int, cells: list[str], columns: list[str], wanted: int, id_place: int | None) -> Line:
        if fault := self._fault("".join(cells)):
            return Line(number, error=fault)
        if not "".join(cells).strip():
            return Line(number)
        if len(cells) != len(columns):
            return Line(number, error=f"the record has {len(cells)} cells, but the header has {len(columns)}")
        if len(columns) > 1 and [cell.strip() for cell in cells] == columns:
            return Line(number, error="the record repeats the header")
        label = () if id_place is None else (cells[id_place],)
        if not cells[wanted]:  # which is how a table spells null
            return Line(number, error=f"the record has nothing under {columns[wanted]!r:.40}", label=label)
        return Line(number, cells[wanted], label=label)

    def _no_such_column(self, columns: list[str]) -> ValueError:
        has = f"{self.name} starts with the columns {columns!r:.300}"
        if self._field is None:
            return ValueError(f"{has}: --field NAME takes one of them, and {_WHOLE_LINES}")
        return ValueError(f"{has}, and --field must name exactly one of them, unlike {self._field!r:.40}")

    @property
    def _wanted(self) -> str:
        return "text" if self._field is None else self._field

    def _record(self, number: int, record: dict[str, Any]) -> Line:
        label: tuple[Any, ...] = ()
        try:
            label = (copied_id(record["id"]),) if "id" in record else ()
            if (field := self._wanted) not in record:
                others = f"only {list(record)!r:.120}; --field names another"
                raise ValueError(f"the {self.unit} has no field {field!r:.40}, {others}")
            return Line(number, checked_text(record[field], f"the field {field!r:.40}"), label=label)
        except (TypeError, ValueError) as error:
            return Line(number, error=str(error), label=label)

    def _fault(self, text: str) -> str | None:
        if len(text) > MAX_LINE_CHARACTERS:
            return f"the line is longer than the limit of {MAX_LINE_CHARACTERS} characters"
        encoding = self._encoding.removesuffix("-sig").upper()
        return f"the line is not {encoding} text: it has NUL, or bytes of another encoding" if "\0" in text else None

    def _lines(self) -> Iterator[Numbered]:
        number = 0
        for texts in self._split():
            self._at_hand = deque(texts)
            while self._at_hand:
                number += 1
                yield number, self._at_hand.popleft().removeprefix("\ufeff")  # files that were joined keep their marks

    def _split(self) -> Iterator[list[str]]:
        """The lines that each read completes. Of one past the limit, only enough is kept to show that."""
        block = self._read()
        while 0 < len(block) < _MARK_BYTES and b"\n" not in block and (more := self._read()):
            block += more
        self._encoding = text_encoding(block)
        characters = codecs.getincrementaldecoder(self._encoding)("intattn.nul")
        decoder, begun = io.IncrementalNewlineDecoder(characters, translate=True), io.StringIO()
        is_first = True  # that line may be a whole JSON array, which has a higher limit
        while True:
            lines = decoder.decode(block, final=not block).split("\n")
            if begun.tell() <= (MAX_BYTES if is_first else MAX_LINE_CHARACTERS):
                begun.write(lines[0])
            if len(lines) > 1:
                lines[0], begun = begun.getvalue(), io.StringIO()
                begun.write(lines.pop())
                is_first = is_first and not any(map(str.strip, lines))
                yield lines
            if not block:
                break
            block = self._read()
        yield [begun.getvalue()] if begun.tell() else []

    def _read(self) -> bytes:
        try:
            block = self._file.read1(_BLOCK_BYTES)
        except OSError as error:
            raise ValueError(f"cannot read {self.name}: {error.strerror}") from None
        self.bytes_read += len(block)
        return block


def _opens_array(line: str) -> bool:
    """Whether it is a JSON array, or the start of one. A text may start with a bracket too."""
    try:
        return line.startswith("[") and isinstance(json.loads(line), list)
    except json.JSONDecodeError as error:
        return error.pos == len(line) or bool(_ARRAY_START.match(line))
    except (RecursionError, ValueError):
        return True

"""From a call's arguments, as they arrive in any syntax, to their JSON.

Values may be JSON's or Python's. Strings may hold raw line breaks, and half a character becomes U+FFFD.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from ...tables.forms import JSON, Syntax
from .cursor import Cursor, MalformedError, Reads

Types = Mapping[str, Collection[str]]  # the JSON types that each argument may have
Write = Callable[[str], object]

MAX_DEPTH = 64
MAX_NUMBER_CHARACTERS = 400
_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_ESCAPES = dict(zip("bfnrt\\/\"'", "\b\f\n\r\t\\/\"'", strict=True))
_HEX_DIGITS = tuple("0123456789abcdefABCDEF")
_HEX_ESCAPES = {"u": 4, "x": 2, "U": 8}
_BARE_KEY = re.compile(r"""[^\n<>=:,(){}\[\]"']*""")
_LONGEST_NULL = len("null\n")
_KINDS = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def kind_of(text: str) -> str:
    """The type of a value, from its JSON. An integer is a number."""
    return _KINDS.get(text[0], "number")


def object_in(text: str) -> str | None:
    """The JSON of the arguments in a text of their own, such as a string that holds them."""
    whole = _whole_value(text if text.strip() else "{}")
    return whole if whole and kind_of(whole) == "object" else None


def read_object(text: str) -> dict[str, Any] | None:
    return json.loads(object_in(text) or "null")


def _whole_value(text: str) -> str | None:
    cursor, written = Cursor(), list[str]()
    cursor.text, cursor.has_ended = text.strip(), True
    with suppress(MalformedError):
        next(Values(cursor, JSON).value(written.append), None)
        return "".join(written) if cursor.at == len(cursor.text) else None
    return None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Values:
    def __init__(self, cursor: Cursor, syntax: Syntax) -> None:
        self._cursor, self._syntax = cursor, syntax
        self._quotes = (*filter(None, [syntax.quote]), '"', "'")

    def members(self, write: Write, syntax: Syntax, types: Types, depth: int = 0) -> Reads[None]:
        """Writes all of an object but its last brace."""
        cursor, separator = self._cursor, ""
        before, after = ("", ":") if syntax is JSON else syntax.key.split("%s")
        yield from cursor.expect(syntax.start)
        write("{")
        while (yield from self._goes_on(syntax.end, syntax.separator if separator else "")):
            yield from cursor.expect(before)
            key = yield from self.key()
            yield from cursor.expect(after)
            label = f'{separator}"{_escaped(key)}": '
            if syntax.quote == "":
                yield from self._bare_value(write, label, types.get(key, ()))
            else:
                write(label)
                yield from self.value(write, depth + 1)
            separator = ", "

    def key(self) -> Reads[str]:
        pieces: list[str] = []
        yield from self._cursor.skip_space()
        if not (yield from self.string(pieces.append)):
            pieces.append((yield from self._cursor.run(_BARE_KEY)).rstrip())
            if not pieces[0]:
                raise MalformedError
        return "".join(pieces)

    def value(self, write: Write, depth: int = 0) -> Reads[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from cursor.skip_space()
        if (yield from cursor.sees(self._quotes)):
            write('"')
            yield from self.string(lambda text: write(_escaped(text)))
            write('"')
        elif (yield from cursor.sees("{")):
            yield from self.members(write, JSON, {}, depth)
            write("}")
        elif (yield from cursor.takes("[")):
            separator = ""
            write("[")
            while (yield from self._goes_on("]", separator)):
                write(separator)
                yield from self.value(write, depth + 1)
                separator = ", "
            write("]")
        else:
            word = yield from cursor.run(_WORD)
            is_number = len(word) <= MAX_NUMBER_CHARACTERS and _NUMBER.fullmatch(word) and math.isfinite(float(word))
            if not (is_number or word in _CONSTANTS):
                raise MalformedError
            write(_CONSTANTS.get(word, word))

    def string(self, give: Write) -> Reads[bool]:
        """Gives its text, if one comes next."""
        cursor = self._cursor
        if not (quote := (yield from cursor.takes(*self._quotes))):
            return False
        while found := (yield from cursor.until((quote,) if quote == self._syntax.quote else (quote, "\\"), give)):
            cursor.at += len(found)
            if found == "\\":
                give((yield from self._escape()))
                continue
            space = (yield from cursor.skip_space()) if quote == "'" else ""
            if quote != "'" or (yield from cursor.sees(",:)]}")) or cursor.at == len(cursor.text):
                return True
            give(quote + space)  # some templates leave an apostrophe unescaped
        raise MalformedError

    def _goes_on(self, end: str, separator: str) -> Reads[bool]:
        """Takes the separator before another item, or else the end, which may follow one too."""
        cursor = self._cursor
        for _ in range(2):
            yield from cursor.skip_space()
            if (yield from cursor.takes(end)):
                return False
            yield from cursor.expect(separator)
            separator = ""
        return True

    def _escape(self) -> Reads[str]:
        """After its backslash. One that is unknown stays, as in Python."""
        cursor, start = self._cursor, self._cursor.at
        if letter := (yield from cursor.takes(*_ESCAPES)):
            return _ESCAPES[letter]
        code = yield from self._code()
        if code is None or code > 0x10FFFF:
            cursor.at = start
            return "\\"
        after = cursor.at
        if 0xD800 <= code < 0xDC00 and (yield from cursor.takes("\\")):
            if 0xDC00 <= (low := (yield from self._code()) or 0) < 0xE000:
                return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
            cursor.at = after
        return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)

    def _code(self) -> Reads[int | None]:
        count, digits = _HEX_ESCAPES.get((yield from self._cursor.takes(*_HEX_ESCAPES)), 0), ""
        while len(digits) < count and (digit := (yield from self._cursor.takes(*_HEX_DIGITS))):
            digits += digit
        return int(digits, 16) if count and len(digits) == count else None

    def _bare_value(self, write: Write, label: str, types: Collection[str]) -> Reads[None]:
        """A string, unless it reads as another type that the argument may have. With none stated, it may have any."""
        cursor, end = self._cursor, self._syntax.after.strip()
        padding = self._syntax.after.partition(end)[0]
        is_text = "string" in types and {"string", "null"}.issuperset(types)
        held, has_begun = "", False

        def give(text: str) -> None:
            nonlocal held, has_begun
            held += text
            if has_begun or (is_text and len(held.strip()) > _LONGEST_NULL):
                certain = held.removesuffix(padding)
                write(("" if has_begun else f'{label}"') + _escaped(certain))
                held, has_begun = held[len(certain) :], True

        yield from cursor.takes(padding)
        if not (yield from cursor.until((end,), give)):
            raise MalformedError
        cursor.at += len(end)
        if has_begun:
            write('"')
            return
        text = held.removesuffix(padding)
        other = _whole_value(text)
        fits = other and kind_of(other) != "string" and (kind_of(other) in types or "string" not in types)
        write(f"{label}{other}" if fits else f'{label}"{_escaped(text)}"')

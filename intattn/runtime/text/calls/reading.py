"""Finding the calls in an answer as it arrives. Text that only looked like a call stays text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ...tables.forms import JSON, TAGGED, CallForm
from .arguments import Types, Values, object_in
from .cursor import Cursor, MalformedError, Reads
from .writing import MARKER, Call, bare_head

Kind = Literal["reasoning", "answer", "call", "arguments", "call_end"]

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
_NAME = re.compile(r"[\w.-]*", re.ASCII)
_HELD_HEAD = re.compile(bare_head(_NAME.pattern), re.ASCII)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_KEYS = ("name", "id", "type")
# Small models echo a tool's definition. Arguments that may be one are not passed on until that is known.
_DEFINITIONS = ('{"type": "object"', '{"properties": ', '{"$defs": ', '{"additionalProperties": ')


class Piece(NamedTuple):
    """A "call" has a tool's name, and its "arguments" join to their JSON. With no "call_end" after them, it failed."""

    kind: Kind
    text: str


class Calling(NamedTuple):
    """The calls that an answer may hold."""

    form: CallForm
    tools: Mapping[str, Types]
    bare: bool = False  # one that starts with a call's JSON is a call, even without the form's opening
    is_held: bool = False  # by a grammar, so only what that holds counts as a call
    alone: bool = False  # any text is under a schema, so a call cannot follow it


class _Call:
    """One that is being read. It begins once it is a tool's, and likely to be whole."""

    def __init__(self, tools: Mapping[str, Types], begin: Callable[[str], None], give: Callable[[Piece], None]) -> None:
        self._tools, self._begin, self._give = tools, begin, give
        self.name = ""
        self._written: list[str] = []  # all of its arguments but the last brace
        self._has_begun = False

    @property
    def has_arguments(self) -> bool:
        return bool(self._written)

    def write(self, text: str) -> None:
        self._written += [text] if text else []
        if self._has_begun:
            self._give(Piece("arguments", text))
        elif self.name in self._tools:
            start = "".join(self._written[:64])
            if not any(start.startswith(other) or other.startswith(start) for other in _DEFINITIONS):
                self._catch_up()

    def end(self) -> Call | None:
        self._written = self._written or ["{"]
        arguments = json.loads("".join(self._written) + "}")
        if self.name not in self._tools or (not self._has_begun and self._is_definition(arguments)):
            return None
        self._catch_up()
        self._give(Piece("arguments", "}"))
        self._give(Piece("call_end", ""))
        return Call(self.name, arguments)

    def _is_definition(self, arguments: dict[str, Any]) -> bool:
        is_schema = arguments.get("type") == "object" and isinstance(arguments.get("properties"), dict)
        return is_schema and "properties" not in self._tools[self.name]

    def _catch_up(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin(self.name)
            self._give(Piece("arguments", "".join(self._written)))


class CallReader:
    def __init__(self, calling: Calling, give: Callable[[Piece], None]) -> None:
        self._calling, self._form, self._give = calling, calling.form, give
        self._cursor = Cursor()
        self._values = Values(self._cursor, calling.form.syntax)
        # Tuned models often fall back on the commonest form.
        own = (self._form.opening, self._form.other_opening, *([] if calling.is_held else [TAGGED.opening]))
        self._openings = tuple(filter(None, dict.fromkeys(own)))
        between = f"{self._form.opening}{self._form.joiner}{self._form.end}{TAGGED.joiner}{_PYTHON_TAG}"
        self._markers = (*dict.fromkeys(MARKER.findall(between)), ";")
        self._said = 0  # the text before this has been given, or belongs to a call
        self._has_answered, self._line_break = False, ""
        self.calls: list[Call] = []
        self._reader = self._read()

    def push(self, text: str, is_last: bool) -> None:
        self._cursor.text += text
        self._cursor.has_ended = is_last
        next(self._reader, None)

    def _read(self) -> Reads[None]:
        cursor, calling = self._cursor, self._calling
        bare: tuple[str, ...] = ("{", _PYTHON_TAG) if not self._form.opening else ("{",) if calling.bare else ()
        bare += ("[",) if bare and "[" in self._form.lead and not calling.is_held else ()
        yield from cursor.skip_space()
        if found := (yield from cursor.sees((*self._openings, *bare))):
            yield from self._run_of_calls()
        later = self._openings + (("{",) if found in bare and self.calls and not calling.is_held else ())
        while (yield from cursor.until(() if calling.alone else later, self._say_certain)):
            yield from self._run_of_calls()
        self._say(len(cursor.text))

    def _say_certain(self, passed: str) -> None:
        """White space is held back, since a call may follow it."""
        if certain := passed.rstrip():
            self._say(self._cursor.at - len(passed) + len(certain))

    def _say(self, end: int) -> None:
        if end > self._said:
            self._give(Piece("answer", self._line_break + self._cursor.text[self._said : end]))
            self._said, self._has_answered, self._line_break = end, True, ""

    def _run_of_calls(self) -> Reads[None]:
        """As many as follow each other. A call of a tool that was not offered stays text, and the run goes on."""
        cursor, start = self._cursor, self._cursor.at
        resume, text_end, in_list, call = start + 1, self._said, False, None

        def begin(name: str) -> None:
            self._say(text_end)
            self._give(Piece("call", name))

        while True:
            gap = ""
            while True:
                yield from cursor.skip_space()
                if not (mark := (yield from cursor.takes(*self._markers, *(",]" if in_list else "")))):
                    break
                gap, in_list = gap + mark, in_list and mark != "]"
            if call:
                self._said = resume = cursor.at
            in_list |= bool((yield from cursor.takes("[")))
            reading = _Call(self._calling.tools, begin, self._give)
            try:
                yield from self._call(reading, cursor.at == start, in_list or self._form.opening in gap)
            except MalformedError:
                break
            if call := reading.end():
                self.calls.append(call)
                self._said, self._line_break = cursor.at, "\n" * self._has_answered
            elif self._calling.is_held:
                break
            resume = text_end = cursor.at
        cursor.at = resume
        self._say_certain(cursor.text[self._said : resume])

    def _call(self, call: _Call, is_bare: bool, is_opened: bool) -> Reads[None]:
        cursor, form = self._cursor, self._form
        yield from cursor.skip_space()
        if (yield from cursor.sees("{")):
            yield from self._json_call(call, is_bare)
            return
        if form.head.startswith("{") or not is_opened:
            raise MalformedError
        before, after = form.head.split("%s")
        yield from cursor.expect(before)
        call.name = yield from cursor.run(_NAME)
        if (yield from cursor.takes(form.id_mark)):
            yield from cursor.run(_NAME)
        yield from cursor.expect(after)
        yield from self._values.members(call.write, form.syntax, self._calling.tools.get(call.name, {}))

    def _json_call(self, call: _Call, is_bare: bool) -> Reads[None]:
        """An object with the name and the arguments. With other keys in place of the arguments, it is none."""
        cursor, values, start, has_other = self._cursor, self._values, self._cursor.at, False
        while (mark := (yield from cursor.takes(*("{" if cursor.at == start else ",}")))) != "}":
            key = yield from values.key()
            yield from cursor.expect(":")
            yield from cursor.skip_space()
            pieces: list[str] = []
            if not mark or key == "description" or (key == "name" and call.name):
                raise MalformedError
            if key == "name":
                yield from values.string(pieces.append)
                if is_bare and self._calling.is_held and not _HELD_HEAD.match(cursor.text, start):
                    raise MalformedError
                call.name = "".join(pieces)
            elif key not in _ARGUMENT_KEYS or call.has_arguments:
                yield from values.value(len)
                has_other |= key not in _OTHER_KEYS
            elif (yield from values.string(pieces.append)) or (yield from cursor.takes("null")):
                if (arguments := object_in("".join(pieces))) is None:
                    raise MalformedError
                call.write(arguments[:-1])
            else:
                yield from values.members(call.write, JSON, {})
            yield from cursor.skip_space()
        if not call.name or (has_other and not call.has_arguments):
            raise MalformedError

"""From the bytes that a user saved to results: receipts, what holds them, and streams joined into one result each."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

from ...files import decode_text, json_value, text_encoding
from ..formats.receipt import RECEIPT_FORMAT, ReceiptError, UncheckedReceiptError
from .saved import Saved, Value, fault, with_receipts_attached
from .streams import with_streams_joined

_MODEL_START = re.compile(rb".{4}\0{4}\{|GGUF", re.DOTALL)  # of safetensors, ours or a checkpoint's, or of GGUF
_EVENT_LINE = re.compile(rb"(data|event|id|retry|): ?(.*)")
_BETWEEN_INDENTED_OBJECTS = re.compile(rb"(?<=\n\})\s*(?=\{)")


class NotJsonError(ReceiptError):
    """Nothing of it can be read."""


def is_model(start: bytes) -> bool:
    return _MODEL_START.match(start) is not None


def results_in(data: bytes, name: str) -> Iterator[Saved]:
    """At least one. What cannot be read is a result whose only reply has an error in the place of its receipt."""
    if is_model(data):
        cause = f"{name} is a model file, not a receipt: give the receipt as JSON, and the model with --model"
        return iter([fault(name, UncheckedReceiptError(cause))])
    try:
        data = data if text_encoding(data).startswith("utf-8") else decode_text(data, name).encode()
    except ValueError as error:
        return iter([fault(name, UncheckedReceiptError(str(error)))])
    data = data.removeprefix(codecs.BOM_UTF8)
    results = with_receipts_attached(with_streams_joined(_with_faults_joined(_values(data, name))))
    first = next(results, fault(name, UncheckedReceiptError(f"{name} is empty: it holds no receipt")))
    could_hold_any = RECEIPT_FORMAT.encode() in data or isinstance(first.replies[0].receipt, UncheckedReceiptError)
    return chain([first], results if could_hold_any else ())


def _values(data: bytes, name: str) -> Iterator[Value]:
    lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    if not lines:
        return
    is_array = lines[0][1].lstrip().startswith(b"[")
    if is_array and isinstance(items := _parsed(data, name).content, list):
        yield from (Value(f"{name}, item {number}", item) for number, item in enumerate(items, 1))
    elif any(line.startswith(b"data:") for _, line in lines):
        yield from _events(lines, name)
    elif len(lines) > 1 and any(line.startswith(b"{") and line.rstrip().endswith(b"}") for _, line in lines):
        yield from (_parsed(line, f"{name}, line {number}") for number, line in lines)
    elif len(objects := _BETWEEN_INDENTED_OBJECTS.split(data)) > 1:  # as jq prints JSON Lines
        yield from (_parsed(text, f"{name}, item {number}") for number, text in enumerate(objects, 1))
    else:
        yield _parsed(data, name)


def _events(lines: list[tuple[int, bytes]], name: str) -> Iterator[Value]:
    """Server-sent events, with any JSON Lines among them. What else an event's lines say becomes a field of it."""
    others: dict[str, Any] = {}
    for number, line in lines:
        field, text = found.groups() if (found := _EVENT_LINE.fullmatch(line)) else (b"data", line)
        if field != b"data":
            others[field.decode() or "comment"] = text.decode(errors="replace").strip()
        elif text.strip() == b"[DONE]":
            yield Value(name, None)
        else:
            place, content = _parsed(text, f"{name}, line {number}")
            if isinstance(content, dict):
                if others.get("event") == content.get("type"):
                    others.pop("event", None)
                content |= {f"{kind}:": said for kind, said in others.items()}
            others = {}
            yield Value(place, content)


def _parsed(data: bytes, place: str) -> Value:
    try:
        return Value(place, json_value(decode_text(data, place), place))
    except ValueError as error:
        return Value(place, NotJsonError(str(error)))


def _with_faults_joined(values: Iterable[Value]) -> Iterator[Value]:
    """A run of lines that cannot be read is one fault, so that a file of another kind does not give millions."""
    for is_fault, run in groupby(values, lambda value: isinstance(value.content, NotJsonError)):
        if is_fault:
            yield _first_fault(run)
        else:
            yield from run


def _first_fault(run: Iterator[Value]) -> Value:
    (place, error), more = next(run), sum(1 for _ in run)
    return Value(place, NotJsonError(f"{error}; nor can the next {more} be read") if more else error)

"""What a result shows, beside what it should show. Each field is compared, or else listed as not checked."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...files import json_value
from ..formats.receipt import ReceiptError
from ..results.line import Json
from ..text.quoting import contrast, quoted

# To leave one of these out is to say that there is none. Any other may be left out or null, and then says nothing.
_TELLING = {"content", "text", "delta", "answer", "reasoning", "reasoning_content", "incomplete_details"}
_TELLING |= {"tool_calls", "function", "name", "arguments", "top_p", "max_output_tokens"}
_TELLING |= {"thinking", "input", "stop_sequence"}
_ARGUMENTS = ("arguments", "input")
_NOTHING: tuple[Any, ...] = (None, "", [])
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Exactly:
    """Data whose keys are no names of fields, so that one more or one fewer is a difference."""

    value: Any


class Difference(NamedTuple):
    path: str
    shown: Any
    true: Any

    def error(self) -> ReceiptError:
        both_texts = isinstance(self.shown, str) and isinstance(self.true, str)
        shown, true = contrast(self.shown, self.true) if both_texts else map(_in_brief, (self.shown, self.true))
        return ReceiptError(
            f"the result's {self.path} is not that of its receipt: it shows {shown}, but the model gives {true}"
        )


class Comparison:
    """Paths have dots between names, and no indices."""

    def __init__(self, shown: Json, expected: Json, path: str = "") -> None:
        self.differences: list[Difference] = []
        self.not_checked: set[str] = set()
        self._compare(shown, expected, path)

    def _compare(self, shown: Any, expected: Any, path: str) -> None:
        if isinstance(shown, tuple):  # the chunks of a stream disagree
            for each in shown:
                self._compare(each, expected, path)
        elif isinstance(expected, Exactly):
            if not _is_same(shown, expected.value):
                self.differences.append(Difference(path, shown, expected.value))
        elif isinstance(shown, dict) and isinstance(expected, dict):
            self._compare_fields(shown, expected, f"{path}." if path else "")
        elif isinstance(shown, list) and isinstance(expected, list) and len(shown) == len(expected):
            for one, other in zip(shown, expected, strict=True):
                self._compare(one, other, path)
        elif not (_is_same(shown, expected) or (shown in _NOTHING and expected in _NOTHING)):
            self.differences.append(Difference(path, shown, expected))

    def _compare_fields(self, shown: Json, expected: Json, prefix: str) -> None:
        self.not_checked |= {prefix + name for name in shown if name not in expected and shown[name] is not None}
        for name, true in expected.items():
            field = shown.get(name)
            if name in _ARGUMENTS and field != true:  # their JSON may be spelled anew, or parsed
                self._compare(_parsed(field), Exactly(_parsed(true)), prefix + name)
            elif name in _ARGUMENTS:
                self._compare(field, Exactly(true), prefix + name)
            elif field is not None or name in _TELLING:
                self._compare(field, true, prefix + name)


def _is_same(one: Any, other: Any) -> bool:
    """As JSON: 1 is 1.0, but it is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _parsed(arguments: Any) -> Any:
    with suppress(ValueError):
        return json_value(arguments, "the arguments") if isinstance(arguments, str) else arguments
    return arguments


def _in_brief(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, str):
        return quoted(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS)
    text = ascii(value)
    return text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)

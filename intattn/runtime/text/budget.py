"""How much work a chat template may do, and what each of its operations costs. No clock is involved."""

import re
import string
from collections.abc import Callable, ItemsView, Iterable, KeysView, Sized, ValuesView
from typing import Any

_VALUE_SIZE = 16  # what any value counts for, in characters, besides its text
_MAX_INTEGER_BITS = 1 << 12
_MAX_MESSAGES_SQUARED = 1 << 11  # more messages than this add only their size
_TEXTS = (str, bytes)
_COLLECTIONS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)


class Budget:
    """Grows with the input, and with its square: real templates look ahead, and append to one long string."""

    def __init__(self, variables: Any, messages: int) -> None:
        sizes = list(_sizes(variables))
        messages = min(messages, _MAX_MESSAGES_SQUARED)
        self._operations = 2_000_000 + 500 * len(sizes) + 16 * messages**2
        self._characters = 32_000_000 + (256 + 8 * messages) * sum(sizes)  # read or written, in all
        self._largest = 2_000_000 + 32 * sum(sizes)  # in one value

    def spend(self, operations: int, characters: int = 0) -> None:
        self._operations -= operations
        self._characters -= characters
        if self._operations < 0 or self._characters < 0:
            raise ValueError("it does too much work")

    def allow(self, size: int) -> None:
        """Checks the size of a value that is about to be made."""
        if size > self._largest:
            raise ValueError(f"it builds a value of more than {self._largest} characters")

    def read(self, value: Any) -> int:
        """Pays for going through all of a value, as printing or comparing it does, and returns its size."""
        if type(value) is str:
            self.spend(0, len(value))
            return len(value)
        total = 0
        for size in _sizes(value):  # lists that share their items can be far larger than their memory
            total += size
            self.spend(2, size)
            self.allow(total)
        return total

    def made(self, value: Any) -> Any:
        """Pays for a new value, but not for the items that it shares with others."""
        if isinstance(value, int):
            _allow_integer(value.bit_length())
        elif isinstance(value, (str, bytes, list, tuple, dict, set)):
            size = len(value) * (1 if isinstance(value, _TEXTS) else _VALUE_SIZE)
            self.allow(size)
            self.spend(0, size)
        return value

    def join(self, pieces: Iterable[str]) -> str:
        kept = []
        total = 0
        for piece in pieces:
            total += len(piece)
            self.allow(total)
            kept.append(piece)
        return self.made("".join(kept))

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            _allow_integer((left.bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, _TEXTS):
            self.allow(_formatted_size(left, self.read(right)))
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, Sized):
                    self.allow(self.read(repeated) * times)
        elif operator == "-" and isinstance(left, _COLLECTIONS):
            self.read([left, right])

    def before_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Pays for a filter, test or method. Those that can make far more than they read are checked beforehand."""
        given = self.read(arguments) if arguments else 0
        self.spend(8)
        if name in _ITEM_BY_ITEM and isinstance(subject, Sized):
            self.spend(len(subject) * (2 + given // 64))
        if name in _SHALLOW:
            return
        size = self.read(subject)
        if name in ("format", "format_map"):
            self.allow(_formatted_size(str(subject), given))
        elif name in _INSERTIONS:
            self.allow(size + _INSERTIONS[name](subject, arguments) * _widest(arguments))
        if name in _SEARCHES:
            self.spend(0, size * (given // 64))
        elif name in _QUADRATIC:
            self.spend(0, size * size // 16)


def _sizes(value: Any) -> Iterable[int]:
    """The size of a value and of each value inside it."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _TEXTS):
            yield _VALUE_SIZE + len(value)
            continue
        yield _VALUE_SIZE + (value.bit_length() // 3 if isinstance(value, int) else 0)
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, _COLLECTIONS):
            waiting += value


def _allow_integer(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise ValueError(f"it builds a number of more than {_MAX_INTEGER_BITS} bits")


def _formatted_size(pattern: str | bytes, arguments_size: int) -> int:
    """At most: every field prints all the arguments, and every number in the pattern is a width."""
    text = pattern if isinstance(pattern, str) else pattern.decode("latin-1")
    if re.search(r"[%)][-#+ .\d]*\*[.*\d]*[a-zA-Z]\b", text) or _has_nested_field(text):
        raise ValueError("it formats with a computed width")
    widths = sum(int(number) for number in re.findall(r"\d{1,12}", text))
    return len(text) + widths + (text.count("%") + text.count("{")) * arguments_size


def _has_nested_field(pattern: str) -> bool:
    try:
        return any("{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(pattern))
    except ValueError:  # a pattern for the % operator may hold any braces
        return False


def _widest(arguments: Iterable[Any]) -> int:
    """The most that one insertion adds: the largest width or the longest text among the arguments."""
    widths = [0]
    for argument in arguments:
        if isinstance(argument, int):
            widths.append(abs(argument))
        else:
            widths.append(max(_sizes(argument)) if isinstance(argument, dict) else len(str(argument)))
    return max(widths)


def _replacements(subject: Any, arguments: list[Any]) -> int:
    return subject.count(arguments[0]) if isinstance(subject, _TEXTS) and arguments else len(str(subject))


# In how many places an operation inserts an argument, or as much padding as an argument says.
_INSERTIONS: dict[str, Callable[[Any, list[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes", "tojson"), lambda *_: 1),
    **dict.fromkeys(("batch", "slice", "round"), lambda *_: _VALUE_SIZE),
    **dict.fromkeys(("expandtabs", "translate", "wordwrap", "urlize"), lambda subject, _: len(str(subject))),
    "indent": lambda subject, _: len(str(subject).splitlines()) + 1,
    "join": lambda subject, _: len(subject),
    "replace": _replacements,
}
# These do not look inside their subject's items.
_SHALLOW = {"length", "first", "last", "default", "d", "get", "items", "keys", "values", "list", "map"}
_SHALLOW |= {"select", "reject", "selectattr", "rejectattr"}
# These take a turn of a Python loop for each item, and a string's items are its characters.
_ITEM_BY_ITEM = {"map", "select", "reject", "selectattr", "rejectattr", "sort", "unique", "groupby", "min", "max"}
_ITEM_BY_ITEM |= {"batch", "slice", "sum", "join", "title", "urlencode"}
# These may compare every character with all of an argument.
_SEARCHES = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition", "startswith", "endswith"}
_QUADRATIC = {"wordwrap", "urlize", "striptags", "pprint", "encode", "decode"}

"""Everything besides the model and the prompt that decides a generation."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from ...checks import exact, integer
from ..config import MAX_CONTEXT
from ..formats.versions import FIRST_SETTINGS, stored_fields

MAX_STOPS = 64
MAX_STOP_LENGTH = 256

_INTEGERS = {"max_tokens": MAX_CONTEXT, "top_k": MAX_CONTEXT, "seed": 2**64 - 1}
_REALS = {"temperature": (0, 1e6), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.01, 100)}


@dataclass(frozen=True)
class Settings:
    """Checked, and in one spelling, so that equal requests hash alike.

    A new field joins receipts and their chain by itself. Its default must give the results of before it.
    """

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()

    @classmethod
    def checked(cls, given: dict[str, Any], *, vocab: int, stop_tokens: tuple[int, ...]) -> "Settings":
        """`stop_tokens` are the model's, which apply unless others are given."""
        if unknown := given.keys() - set(NAMES):
            raise TypeError(f"unknown setting {min(map(str, unknown))!r:.40}; the settings are {', '.join(NAMES)}")
        values = vars(cls()) | given
        for name, limit in _INTEGERS.items():
            values[name] = integer(values[name], name, 0, limit)
        for name, (low, high) in _REALS.items():
            number = exact(values[name], name)
            if not low <= number <= high:
                raise ValueError(f"{name} must be between {low:g} and {high:g}, not {values[name]!s:.40}")
            values[name] = float(number)
        values["stop"] = _stop_strings(values["stop"])
        tokens = stop_tokens if given.get("stop_tokens") is None else given["stop_tokens"]
        ids = {integer(token, "each of stop_tokens", 0, vocab - 1) for token in _items(tokens, "stop_tokens")}
        values["stop_tokens"] = tuple(sorted(ids))
        return cls(**values)

    def to_stored(self) -> dict[str, Any]:
        """As a receipt holds them, and as its chain hashes them."""
        return stored_fields(self, FIRST_SETTINGS)


NAMES = tuple(field.name for field in fields(Settings))


def _items(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else _items(stop, "stop")
    if len(strings) > MAX_STOPS:
        raise ValueError(f"stop holds {len(strings)} strings, past the limit of {MAX_STOPS}")
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop must hold strings, not {type(string).__name__}")
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise ValueError(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(string)}")
        if any("\ud800" <= character <= "\udfff" for character in string):
            raise ValueError(f"stop string {string!r:.40} is not valid Unicode")
    return tuple(sorted(set(strings)))

"""Everything besides the model and the prompt that decides a generation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ...checks import exact, integer
from ..config import MAX_CONTEXT
from ..formats.versions import FIRST_SETTINGS, stored_fields
from ..text.schemas import checked_constraint, schema_text

MAX_STOPS = 64
MAX_STOP_LENGTH = 256

_INTEGERS = {"max_tokens": MAX_CONTEXT, "top_k": MAX_CONTEXT, "seed": 2**64 - 1}
_REALS = {"temperature": (0, 1e6), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.01, 100)}
_REALS |= {"presence_penalty": (-100, 100), "frequency_penalty": (-100, 100)}
CONSTRAINTS = ("schema", "regex", "grammar")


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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # by rising token
    schema: str | None = None  # as JSON text, since the order of its keys matters
    regex: str | None = None
    grammar: str | None = None

    @classmethod
    def checked(cls, given: dict[str, Any], *, vocab: int, stop_tokens: tuple[int, ...]) -> "Settings":
        """`stop_tokens` are the model's, which apply unless others are given."""
        if unknown := given.keys() - set(NAMES):
            raise TypeError(f"unknown setting {min(map(str, unknown))!r:.40}; the settings are {', '.join(NAMES)}")
        values = vars(cls()) | given
        for name, limit in _INTEGERS.items():
            values[name] = integer(values[name], name, 0, limit)
        for name, (low, high) in _REALS.items():
            values[name] = _real(values[name], name, low, high)
        values["stop"] = _stop_strings(values["stop"])
        tokens = stop_tokens if given.get("stop_tokens") is None else given["stop_tokens"]
        ids = {integer(token, "each of stop_tokens", 0, vocab - 1) for token in _items(tokens, "stop_tokens")}
        values["stop_tokens"] = tuple(sorted(ids))
        values["logit_bias"] = _biases(values["logit_bias"], vocab)
        constraints = [name for name in CONSTRAINTS if values[name] is not None]
        for name in constraints:
            values[name] = (schema_text if name == "schema" else checked_constraint)(values[name], name)
        if len(constraints) > 1:
            raise ValueError(f"{constraints[0]} and {constraints[1]} cannot both be enforced: give one")
        if constraints and values["stop"]:
            raise ValueError(f"stop cannot go with {constraints[0]}: it could cut the reply before that is met")
        return cls(**values)

    @property
    def constraint(self) -> tuple[str, str] | None:
        """Its setting's name, and its text."""
        return next(((name, text) for name in CONSTRAINTS if (text := getattr(self, name)) is not None), None)

    def to_stored(self) -> dict[str, Any]:
        """As a receipt holds them, and as its chain hashes them."""
        return stored_fields(self, FIRST_SETTINGS)


NAMES = tuple(field.name for field in fields(Settings))


def _real(value: Any, name: str, low: float, high: float) -> float:
    number = exact(value, name)
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, not {value!s:.40}")
    return float(number)


def _biases(given: Any, vocab: int) -> tuple[tuple[int, float], ...]:
    """From a mapping, whose ids are strings if it was JSON, or from the pairs that a receipt holds."""
    pairs = list(given.items()) if isinstance(given, Mapping) else [] if given is None else given
    if not (isinstance(pairs, list | tuple) and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)):
        raise TypeError("logit_bias must be a dict from token ids to numbers")
    biases = {}
    for key, bias in pairs:
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = integer(int(key) if is_digits else key, "each token id in logit_bias", 0, vocab - 1)
        if token in biases:
            raise ValueError(f"logit_bias has token {token} twice")
        biases[token] = _real(bias, "each value of logit_bias", -100, 100)
    return tuple(sorted((token, bias) for token, bias in biases.items() if bias))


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

"""Everything besides the model and the prompt that decides a generation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...checks import exact, integer
from ...files import checked_text
from ..tables.fields import stored_fields
from ..tables.forms import Thinking
from ..tables.limits import MAX_STOP_CHARACTERS, MAX_STOP_TOKENS, MAX_STOPS, MAX_TAG_CHARACTERS
from ..tables.setting_table import CONSTRAINTS, SETTING_RULES, TAGS, SettingRule, SettingTable
from ..tables.versions import SETTING_FIELDS
from ..text.reply import Stops
from ..text.schemas.rules import checked_constraint, schema_text

NAMES = tuple(SETTING_RULES)


@dataclass(frozen=True)
class Settings(SettingTable):
    """Checked, and in one spelling, so that equal requests hash alike."""

    @classmethod
    def checked(cls, given: dict[str, Any], *, vocab: int, stop_tokens: tuple[int, ...]) -> "Settings":
        """`stop_tokens` are the model's, which apply unless others are given."""
        if unknown := given.keys() - set(NAMES):
            raise TypeError(f"unknown setting {min(map(str, unknown))!r:.40}; the settings are {', '.join(NAMES)}")
        values = vars(cls()) | given
        for name, rule in SETTING_RULES.items():
            if rule.kind == "integer":
                values[name] = integer(values[name], name, rule.low, rule.high)
            elif rule.kind == "real":
                values[name] = _real(values[name], name, rule)
        values["stop"] = _stop_strings(values["stop"])
        tokens = stop_tokens if given.get("stop_tokens") is None else given["stop_tokens"]
        values["stop_tokens"] = _stop_tokens(tokens, vocab)
        values["logit_bias"] = _biases(values["logit_bias"], vocab)
        constraints = [name for name in CONSTRAINTS if values[name] is not None]
        for name in constraints:
            values[name] = (schema_text if name == "schema" else checked_constraint)(values[name], name)
        if len(constraints) > 1:
            raise ValueError(f"{constraints[0]} and {constraints[1]} cannot both be enforced: give one")
        if constraints and values["stop"] and not (values["call_start"] and values["grammar"]):
            raise ValueError(f"stop cannot go with {constraints[0]}: it could cut the reply before that is met")
        for name in TAGS:
            if values[name] is not None and not 0 < len(checked_text(values[name], name)) <= MAX_TAG_CHARACTERS:
                raise ValueError(f"{name} must have 1 to {MAX_TAG_CHARACTERS} characters")
        if (values["think_start"] or values["thinking_budget"]) and not values["think_end"]:
            raise ValueError("think_start and thinking_budget need think_end")
        return cls(**values)

    @property
    def constraint(self) -> tuple[str, str] | None:
        """Its setting's name, and its text."""
        return next(((name, text) for name in CONSTRAINTS if (text := getattr(self, name)) is not None), None)

    @property
    def has_masks(self) -> bool:
        return bool(self.constraint or self.thinking_budget)

    @property
    def thinking(self) -> Thinking | None:
        return Thinking(self.think_start or "", self.think_end) if self.think_end else None

    @property
    def stops(self) -> Stops:
        return Stops(self.stop, self.thinking, self.call_start)

    def to_stored(self) -> dict[str, Any]:
        """As a receipt holds them, and as its chain hashes them."""
        return stored_fields(self, SETTING_FIELDS)


def checked_thinking_budget(budget: Any) -> int | None:
    """As a caller gives it, for whom zero means no thought."""
    return None if budget is None else integer(budget, "thinking_budget", 0, SETTING_RULES["thinking_budget"].high)


def _real(value: Any, name: str, rule: SettingRule) -> float:
    number = exact(value, name)
    if not rule.low <= number <= rule.high:
        raise ValueError(f"{name} must be between {rule.low:g} and {rule.high:g}, not {value!s:.40}")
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
        biases[token] = _real(bias, "each value of logit_bias", SETTING_RULES["logit_bias"])
    return tuple(sorted((token, bias) for token, bias in biases.items() if bias))


def _items(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def _stop_tokens(given: Any, vocab: int) -> tuple[int, ...]:
    tokens = _items(given, "stop_tokens")
    if len(tokens) > MAX_STOP_TOKENS:
        raise ValueError(f"stop_tokens holds {len(tokens)} ids, past the limit of {MAX_STOP_TOKENS}")
    return tuple(sorted({integer(token, "each of stop_tokens", 0, vocab - 1) for token in tokens}))


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else _items(stop, "stop")
    if len(strings) > MAX_STOPS:
        raise ValueError(f"stop holds {len(strings)} strings, past the limit of {MAX_STOPS}")
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop must hold strings, not {type(string).__name__}")
        if not 0 < len(string) <= MAX_STOP_CHARACTERS:
            raise ValueError(f"each stop string must have 1 to {MAX_STOP_CHARACTERS} characters, not {len(string)}")
        if any("\ud800" <= character <= "\udfff" for character in string):
            raise ValueError(f"stop string {string!r:.40} is not valid Unicode")
    return tuple(sorted(set(strings)))

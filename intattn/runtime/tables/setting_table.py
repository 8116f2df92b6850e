"""The settings of a reply, a row each. native/tools/make_formats.py writes them out for C and the page.

A new row joins receipts and their chain by itself. Its default is zero or empty, and gives the results of before it.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .limits import MAX_CONTEXT


class SettingRule(NamedTuple):
    kind: str  # as versions.py names them
    default: Any
    low: Any = None  # of a number, or of each bias
    high: Any = None
    since: int = 1  # the receipt version that brought it


def _row(*rule: Any, since: int = 1) -> Any:
    row = SettingRule(*rule)._replace(since=since)
    return field(default=row.default, metadata={"rule": row})


@dataclass(frozen=True)
class SettingTable:
    max_tokens: int = _row("integer", 256, 0, MAX_CONTEXT)
    temperature: float = _row("real", 0.0, 0, 1e6)
    top_k: int = _row("integer", 0, 0, MAX_CONTEXT)
    top_p: float = _row("real", 1.0, 0, 1)
    min_p: float = _row("real", 0.0, 0, 1)
    repetition_penalty: float = _row("real", 1.0, 0.01, 100)
    seed: int = _row("integer", 0, 0, 2**64 - 1)
    stop: tuple[str, ...] = _row("texts", ())
    stop_tokens: tuple[int, ...] = _row("integers", ())
    presence_penalty: float = _row("real", 0.0, -100, 100, since=2)
    frequency_penalty: float = _row("real", 0.0, -100, 100, since=2)
    logit_bias: tuple[tuple[int, float], ...] = _row("biases", (), -100, 100, since=2)  # by rising token
    schema: str | None = _row("text", None, since=2)  # as JSON text, since the order of its keys matters
    regex: str | None = _row("text", None, since=2)
    grammar: str | None = _row("text", None, since=2)
    thinking_budget: int = _row("integer", 0, 0, MAX_CONTEXT, since=3)  # in tokens; zero for no limit
    # A chat sets these from its model's forms. A thought is free of the constraint, and both parts of stop strings.
    think_start: str | None = _row("text", None, since=3)  # None where the prompt has opened the thought
    think_end: str | None = _row("text", None, since=3)
    call_start: str | None = _row("text", None, since=3)


SETTING_RULES: dict[str, SettingRule] = {row.name: row.metadata["rule"] for row in fields(SettingTable)}
CONSTRAINTS = ("schema", "regex", "grammar")
TAGS = ("think_start", "think_end", "call_start")

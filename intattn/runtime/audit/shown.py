"""What kind of result holds a receipt, and what it shows that the receipt does not decide."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ..results.line import Json
from ..text.calls.arguments import Types, kind_of, read_object
from .saved import Found

PARTS = ("answer", "reasoning", "tool_calls")
# Their keys are no fields.
_USERS_DATA = ("arguments", "input", "tools", "tool_choice", "metadata", "format", "top_logprobs")


class Shown:
    """The kind of a reply's holder. It may be of several at once, and must then be true as each."""

    def __init__(self, found: Found) -> None:
        self.holder = holder = found.holder
        self.events = list(found.events)
        self.is_response = holder.get("output") is not None or holder.get("object") == "response" or bool(self.events)
        self.is_chat = holder.get("message") is not None or holder.get("delta") is not None
        self.is_message = holder.get("content") is not None or holder.get("type") == "message"
        self.is_served_chat = self.is_chat or self.is_response or self.is_message
        self.is_completion = "index" in holder and not self.is_served_chat
        self.has_parts = self.is_served_chat or any(holder.get(name) is not None for name in PARTS)

    @cached_property
    def has_logprobs(self) -> bool:
        return any(self._named("logprobs")) or self.width > 0

    @cached_property
    def width(self) -> int:
        """The most likeliest tokens that any position shows."""
        widths = [0]
        for rows in self._named("top_logprobs"):
            if isinstance(rows, list) and (self.is_completion or rows is self.holder.get("top_logprobs")):
                widths += [len(row) for row in rows if isinstance(row, list | dict)]
            elif isinstance(rows, list):
                widths.append(len(rows))
        return max(widths)

    @cached_property
    def tools(self) -> dict[str, Types]:
        """Those that it calls, with the types that their arguments have."""
        tools: dict[str, defaultdict[str, set[str]]] = {}
        for call in self._having("name"):
            if isinstance(call["name"], str):
                types = tools.setdefault(call["name"], defaultdict(set))
                for key, value in _arguments(call.get("arguments", call.get("input"))).items():
                    types[key].add(kind_of(json.dumps(value, default=str)))
        return {name: dict(types) for name, types in tools.items()}

    def table_column(self, name: str) -> list[Any]:
        table = self.holder.get("logprobs")
        column = table.get(name) if self.is_completion and isinstance(table, dict) else None
        return column if isinstance(column, list) else []

    def scores_prompt(self, reply_tokens: int) -> bool:
        return any(len(self.table_column(name)) > reply_tokens for name in ("tokens", "token_logprobs"))

    def _named(self, name: str) -> Iterator[Any]:
        return (holder[name] for holder in self._having(name))

    def _having(self, name: str) -> Iterator[Json]:
        """Each object with a field of that name, at any depth."""
        unseen: list[Any] = [self.holder, self.events]
        while unseen:
            value = unseen.pop()
            if isinstance(value, dict):
                yield from [value] if name in value else []
                unseen += [field for key, field in value.items() if key not in _USERS_DATA]
            elif isinstance(value, list | tuple):
                unseen += value


def _arguments(shown: Any) -> Json:
    """A stream may have sent the start of a call that then failed."""
    if isinstance(shown, str):
        return next(filter(None, (read_object(shown + end) for end in ("", "}", '"}'))), {})
    return shown if isinstance(shown, dict) else {}

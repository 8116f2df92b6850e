"""Between Arrow's columns and a row's values.

Arrow gives a column one type for a whole block, so a cell may carry marks of its neighbours. None may reach a result.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from ..files import json_value, whole_number

Row = Mapping[str, Any]

_FIRST_KEYS = ("role", "content", "type", "text")
_REPLY_FIELDS: tuple[str, ...] = (
    "text",
    "tokens",
    "finish_reason",
    "digest",
    "prompt_tokens",
    "logprobs",
    "top_logprobs",
)
_REPLY_FIELDS += ("answer", "reasoning", "tool_calls")


def check_batch(batch: Any, inputs: Iterable[str], outputs: Iterable[str]) -> None:
    if not isinstance(batch, pa.Table):
        raise TypeError(
            f'batch must be a pyarrow.Table, not {type(batch).__name__}: give map_batches batch_format="pyarrow", '
            "since the other formats change the values and types of columns that have gaps"
        )
    for name in inputs:
        if name not in batch.column_names:
            raise ValueError(f"the batch has no column {name!r:.80}, only {batch.column_names!r:.400}")
    for name in outputs:
        if name in batch.column_names:
            raise ValueError(f"the batch has a column {name!r:.80} already: prefix= gives the new columns other names")


def with_columns(batch: pa.Table, rows: list[Row], types: Mapping[str, pa.DataType], prefix: str) -> pa.Table:
    """A value that a row lacks is null. No type is inferred, so all blocks have the same."""
    for name, kind in types.items():
        batch = batch.append_column(prefix + name, pa.array([row.get(name) for row in rows], kind))
    return batch


def cell(batch: pa.Table, column: str, index: int) -> Any:
    """Read one by one, since a string that is not UTF-8 would fail its whole column."""
    value = batch[column][index].as_py()
    if value is None:
        raise ValueError(f"{column} is null")
    return value


def whole(value: Any) -> Any:
    """One fraction makes floats of all the integers in its block."""
    return list(map(whole, value)) if isinstance(value, list) else whole_number(value)


def messages_of(value: Any, column: str) -> Any:
    """From JSON text, which holds any chat exactly, or from structs that hold only text."""
    if isinstance(value, str):
        return json_value(value, column)
    if not isinstance(value, list):
        return value  # the model names the fault
    return [_own_fields(message, f"{column}[{index}]") for index, message in enumerate(value)]


def _own_fields(struct: Any, where: str) -> Any:
    """A struct has the keys of all in its block, in the order first seen, and null for those that it lacked."""
    if not isinstance(struct, dict):
        return struct
    fields: dict[str, Any] = {}
    for key in dict.fromkeys([*_FIRST_KEYS, *sorted(struct)]):
        value = struct.get(key)
        if key == "content" and isinstance(value, list):
            fields[key] = [_own_fields(part, f"{where}['content'][{index}]") for index, part in enumerate(value)]
        elif isinstance(value, str):
            fields[key] = value
        elif value is not None:
            raise TypeError(f"{where}[{key!r:.40}] is not text, so Arrow may have changed it: give the chat as JSON")
    return fields


def reply_columns(batch: pa.Table, receipts: str) -> dict[str, str]:
    """The columns that a stage wrote beside this one of receipts, by their fields' names.

    `digest` marks them: without it, a column such as `text` may be anything. So may the `logprobs` beside a `total`,
    which are those of a score.
    """
    prefix, names = receipts.removesuffix("receipt"), set(batch.column_names)
    if prefix == receipts or f"{prefix}digest" not in names:
        return {}
    names -= {f"{prefix}logprobs"} if f"{prefix}total" in names else set()
    return {field: prefix + field for field in _REPLY_FIELDS if prefix + field in names}


def shown_reply(batch: pa.Table, columns: Mapping[str, str], index: int) -> dict[str, Any]:
    """A row's reply as `generate --json` would print it."""
    fields = {field: batch[column][index].as_py() for field, column in columns.items()}
    if isinstance(fields.get("tool_calls"), str):
        fields["tool_calls"] = json_value(fields["tool_calls"], columns["tool_calls"])
    return json.loads(json.dumps(fields, default=lambda value: list(value) if isinstance(value, bytes) else str(value)))


def message_of(error: Exception) -> str:
    """It may quote a lone surrogate, which no column can hold."""
    text = f"out of memory: {error}".removesuffix(": ") if isinstance(error, MemoryError) else str(error)
    return text.encode(errors="backslashreplace").decode()

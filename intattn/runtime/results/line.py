"""What `generate --json` prints, and each line of a batch."""

from typing import Any

from ..decoding.generation import Generation

Json = dict[str, Any]


def result_fields(result: Generation) -> Json:
    names = ("text", "tokens", "finish_reason", "digest", "prompt_tokens", "logprobs", "reasoning", "tool_calls")
    fields = {name: getattr(result, name) for name in names if getattr(result, name) is not None}
    if result.answer != result.text:
        fields["answer"] = result.answer
    if result.top_logprobs is not None:
        rows = result.top_logprobs
        fields["top_logprobs"] = [[other._asdict() | {"bytes": list(other.bytes)} for other in row] for row in rows]
    return fields

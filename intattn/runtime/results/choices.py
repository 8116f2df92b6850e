"""The parts of the answers that hold `choices`: chat completions and completions."""

import json
from collections.abc import Iterable, Sequence

from ..decoding.generation import Generation
from ..model import Model
from .line import Json
from .logprobs import Row, entries

CHAT, CHAT_CHUNK, COMPLETION = "chat.completion", "chat.completion.chunk", "text_completion"


def model_fields(model: Model) -> Json:
    return {"model": model.name, "system_fingerprint": model.full_digest}


def ending(result: Generation) -> Json:
    has_called = result.tool_calls and result.finish_reason == "stop"
    return {"finish_reason": "tool_calls" if has_called else result.finish_reason, "digest": result.digest}


def usage(results: Sequence[Generation], n: int) -> Json:
    """Each prompt has `n` of the results, and counts once."""
    read = sum(result.prompt_tokens for result in results[::n])
    written = sum(result.completion_tokens for result in results)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def message(result: Generation) -> Json:
    made = calls(result)
    fields: Json = {"role": "assistant", "content": result.answer or (None if made else ""), "refusal": None}
    fields |= {"reasoning_content": result.reasoning} if result.reasoning else {}
    return fields | ({"tool_calls": made} if made else {})


def calls(result: Generation) -> list[Json]:
    """With their arguments as JSON text."""
    made = []
    for call in result.tool_calls or ():
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        made.append(call | {"function": call["function"] | {"arguments": arguments}})
    return made


def streamed_calls(result: Generation) -> list[Json]:
    return [{"index": index} | call for index, call in enumerate(calls(result))]


def chat_logprobs(model: Model, rows: Iterable[Row]) -> Json:
    return {"content": entries(model, rows), "refusal": None}

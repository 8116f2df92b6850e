"""The parts of the answers that hold `choices`: chat completions and completions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ..decoding.generation import Generation
from ..model import Model
from ..text.calls.reading import Piece
from .calls import CallOrder, calls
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


class ChatDeltas:
    """Those of one choice of a stream."""

    def __init__(self, order: CallOrder) -> None:
        self._order, self._index = order, -1

    def of(self, pieces: Iterable[Piece], result: Generation | None) -> Iterator[Json]:
        for kind, text in chain(self._order.at_once(pieces), self._order.at_the_end(result) if result else ()):
            if kind == "call":
                self._index += 1
                call = {"id": self._order.next_id(), "type": "function", "function": {"name": text, "arguments": ""}}
                yield {"tool_calls": [{"index": self._index} | call]}
            elif kind == "arguments":
                yield {"tool_calls": [{"index": self._index, "function": {"arguments": text}}]}
            elif text:
                yield {"content" if kind == "answer" else "reasoning_content": text}


def chat_logprobs(model: Model, rows: Iterable[Row]) -> Json:
    return {"content": entries(model, rows), "refusal": None}

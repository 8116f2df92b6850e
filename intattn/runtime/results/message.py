"""An answer of /v1/messages, and the events that build it."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain

from ..decoding.generation import Generation
from ..model import Model
from ..text.calls.reading import Piece
from .calls import CallOrder
from .line import Json

# For each kind of piece: its block's type, its delta's, and the field that holds the text in that.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "answer": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
HEAD = {"type": "message", "role": "assistant"}


class MessageWriter:
    def __init__(self, order: CallOrder) -> None:
        self._order, self._open, self._pieces = order, Json(), list[str]()
        self.content: list[Json] = []  # the blocks that are done

    def events(self, pieces: Iterable[Piece], result: Generation | None) -> Iterator[Json]:
        for kind, text in chain(self._order.at_once(pieces), self._order.at_the_end(result) if result else ()):
            if kind not in _BLOCKS or _BLOCKS[kind][0] != self._open.get("type"):
                yield from self._end_block(is_whole=kind == "call_end")
                yield from self._start_block(kind, text)
            if kind in _BLOCKS:
                self._pieces.append(text)
                yield self._event("delta", delta={"type": _BLOCKS[kind][1], _BLOCKS[kind][2]: text})
        if result:
            yield from self._end_block(is_whole=False)

    def _start_block(self, kind: str, text: str) -> Iterator[Json]:
        if kind == "call":
            self._open = {"type": "tool_use", "id": self._order.next_id(), "name": text, "input": {}}
        elif kind == "reasoning":
            self._open = {"type": "thinking", "thinking": "", "signature": ""}
        elif kind == "answer":
            self._open = {"type": "text", "text": ""}
        if self._open:
            yield self._event("start", content_block=self._open)

    def _end_block(self, is_whole: bool) -> Iterator[Json]:
        """A call that is not whole keeps the text of its arguments."""
        if self._open:
            yield self._event("stop")
            text, kind = "".join(self._pieces), self._open["type"]
            self.content.append(
                self._open | {"input" if kind == "tool_use" else kind: json.loads(text) if is_whole else text}
            )
            self._open, self._pieces = {}, []

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.content)} | fields


def ending(model: Model, result: Generation) -> Json:
    if result.finish_reason != "stop":
        is_full = len(result.tokens) < result.receipt["settings"]["max_tokens"]
        return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
    stop = None if result.tool_calls else _stop_string(model, result)
    return {
        "stop_reason": "tool_use" if result.tool_calls else "stop_sequence" if stop else "end_turn",
        "stop_sequence": stop,
    }


def usage(prompt_tokens: int, cached: int, written: int) -> Json:
    read = {"input_tokens": prompt_tokens - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return read | {"output_tokens": written}


def _stop_string(model: Model, result: Generation) -> str | None:
    """The one that the text was cut at. The text may lack a space that its first token starts with."""
    spelled = b"".join(map(model.token_bytes, result.tokens)).decode(errors="replace")
    rests = [
        text.removeprefix(result.text) for text in (spelled, spelled.removeprefix(" ")) if text.startswith(result.text)
    ]
    return next((stop for rest in rests for stop in result.receipt["settings"]["stop"] if rest.startswith(stop)), None)

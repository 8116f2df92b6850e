"""An answer of /v1/responses, and the events that build it."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from ..decoding.generation import Generation
from ..model import Model
from ..text.calls.reading import Piece
from .calls import CallOrder
from .line import Json
from .logprobs import Row, entries


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}"} | fields


class ResponseWriter:
    """`given` holds the fields that do not follow from the reply: the id, the model, and the request's own."""

    def __init__(self, model: Model, given: Json) -> None:
        self._model, self._given, self._id = model, given, given.get("id")
        self.order = CallOrder(None)  # which may be replaced before the first piece
        self._call: Json = {}  # the item of the one that is being written
        self._output: list[Json] = []  # the items that are done
        self._open: str | None = None  # the kind of text that is being written, if no call is
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._result: Generation | None = None

    def opening(self) -> list[Json]:
        return [_event(kind, response=self.response()) for kind in ("created", "in_progress")]

    def events(self, pieces: Iterable[Piece], rows: Iterable[Row], result: Generation | None) -> Iterator[Json]:
        """For what is new of the reply. `result` comes with the last of it."""
        self._logprobs += entries(self._model, rows)
        for piece in self.order.at_once(pieces):
            yield from self._take(piece)
        if result:
            self._result = result
            if not (result.answer or result.tool_calls):
                yield from self._write("output_text", "")
            yield from self._end_text()
            for piece in self.order.at_the_end(result):
                yield from self._take(piece)

    def closing(self) -> Json:
        return _event(self._status(), response=self.response())

    def response(self) -> Json:
        result, status = self._result, self._status()
        response = self._given | {"object": "response", "status": status, "error": None, "store": False}
        response |= {"incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None}
        response |= {"output": self._output[:]}
        return response | ({"usage": self._usage(result), "digest": result.digest} if result else {"usage": None})

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._end_text()
            self._open, self._pieces = kind, []
            yield _event("output_item.added", output_index=len(self._output), item=self._item([], "in_progress"))
            yield self._in_part("content_part.added", part=self._part("", []))
        self._pieces.append(text)
        fields: Json = {"delta": text}
        if kind == "output_text":
            fields["logprobs"], self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        yield self._in_part(f"{kind}.delta", **fields)

    def _end_text(self) -> Iterator[Json]:
        if self._open is None:
            return
        part = self._part("".join(self._pieces), self._logprobs)
        yield self._in_part(f"{self._open}.done", **{name: part[name] for name in ("text", "logprobs") if name in part})
        yield self._in_part("content_part.done", part=part)
        is_cut = self._status() == "incomplete" and (self._open == "output_text" or not self._has_answer())
        yield self._done(self._item([part], "incomplete" if is_cut else "completed"))
        self._open = None

    def _take(self, piece: Piece) -> Iterator[Json]:
        kind, text = piece
        if self._call and kind != "arguments":
            yield from self._end_call("completed" if kind == "call_end" else "incomplete")
        if kind == "call":
            yield from self._end_text()
            self._call = {"type": "function_call", "id": self._item_id(), "call_id": self.order.next_id(), "name": text}
            item, self._pieces = self._call | {"arguments": "", "status": "in_progress"}, []
            yield _event("output_item.added", output_index=len(self._output), item=item)
        elif kind == "arguments":
            self._pieces.append(text)
            yield self._in_call("delta", delta=text)
        elif text:
            yield from self._write("output_text" if kind == "answer" else "reasoning_text", text)

    def _end_call(self, status: str) -> Iterator[Json]:
        call, self._call, arguments = self._call, {}, "".join(self._pieces)
        yield self._in_call("done", name=call["name"], arguments=arguments)
        yield self._done(call | {"arguments": arguments, "status": status})

    def _in_call(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item_id(), "output_index": len(self._output)}
        return _event(f"function_call_arguments.{kind}", **place, **fields)

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return _event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        extra = {"annotations": [], "logprobs": logprobs} if self._open == "output_text" else {}
        return {"type": self._open, "text": text} | extra

    def _item(self, content: list[Json], status: str) -> Json:
        is_message = self._open == "output_text"
        kind: Json = {"type": "message", "role": "assistant"} if is_message else {"type": "reasoning", "summary": []}
        return kind | {"id": self._item_id(), "status": status, "content": content}

    def _item_id(self) -> str:
        return f"{self._id}_{len(self._output)}"

    def _in_part(self, kind: str, **fields: object) -> Json:
        return _event(kind, item_id=self._item_id(), output_index=len(self._output), content_index=0, **fields)

    def _has_answer(self) -> bool:
        return bool(self._result and self._result.answer)

    def _status(self) -> str:
        if self._result is None:
            return "in_progress"
        return "completed" if self._result.finish_reason == "stop" else "incomplete"

    def _usage(self, result: Generation) -> Json:
        return {
            "input_tokens": result.prompt_tokens,
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thinking_tokens(result)},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        }

    def _thinking_tokens(self, result: Generation) -> int:
        """Those up to the end of the thinking's closing tag."""
        if result.reasoning is None or (form := self._model.tokenizer.thinking) is None:
            return 0
        spelled = [self._model.token_bytes(token) for token in result.tokens]
        thinking = len(b"".join(b"".join(spelled).partition(form.end.encode())[:2]))
        return sum(start < thinking for start in accumulate(map(len, spelled[:-1]), initial=0))

"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import Iterator
from itertools import accumulate, count

from ..runtime.decoding.generation import Generation
from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from ..runtime.text.parts import END_THINK
from .exchange import Exchange, Json, call_arguments, event
from .response_input import LOGPROBS, ResponseBody
from .worker import Update


class Response(Exchange):
    """An answer that is not streamed is what the events would have built."""

    id_prefix = "resp_"

    def __init__(self, model: Model, body: ResponseBody) -> None:
        super().__init__(model, body)
        self._body, self._numbers = body, count()
        self._output: list[Json] = []  # the items that are done
        self._open: str | None = None  # the kind of text that is being written
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._result: Generation | None = None

    def add_to(self, batch: Batch) -> None:
        body, messages = self._body, self._body.messages()
        limit = self.model.config.context if body.max_output_tokens is None else body.max_output_tokens
        options = body.settings() | body.chat_options(messages) | body.text.format.settings()
        options |= {"max_tokens": limit, "logprobs": LOGPROBS in body.include, "top_logprobs": body.top_logprobs}
        self.order.streams.append(batch.add_chat(messages, **options))

    def whole(self, updates: list[Update]) -> Json:
        for _ in self.chunks(updates[0]):
            pass
        return self._response()

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def chunks(self, update: Update) -> Iterator[str]:
        self._logprobs += self.token_entries(update.logprobs)
        self._result = result = update.result
        if update.reasoning:
            yield from self._write("reasoning_text", update.reasoning)
        if update.answer or (result and not (result.answer or result.tool_calls)):
            yield from self._write("output_text", update.answer)
        if result:
            yield from self._end_text()
            for call in result.tool_calls or ():
                yield from self._call(call)

    def closing(self) -> Iterator[str]:
        yield self._event(self._status(), response=self._response())

    def failure(self, body: Json) -> str:
        return event(body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)})

    def _write(self, kind: str, text: str) -> Iterator[str]:
        if self._open != kind:
            yield from self._end_text()
            self._open, self._pieces = kind, []
            yield self._event("output_item.added", output_index=len(self._output), item=self._item([], "in_progress"))
            yield self._in_part("content_part.added", part=self._part("", []))
        self._pieces.append(text)
        fields: Json = {"delta": text}
        if kind == "output_text":
            fields["logprobs"], self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        yield self._in_part(f"{kind}.delta", **fields)

    def _end_text(self) -> Iterator[str]:
        if self._open is None:
            return
        part = self._part("".join(self._pieces), self._logprobs)
        yield self._in_part(f"{self._open}.done", **{name: part[name] for name in ("text", "logprobs") if name in part})
        yield self._in_part("content_part.done", part=part)
        is_cut = self._status() == "incomplete" and (self._open == "output_text" or not self._has_answer())
        yield self._done(self._item([part], "incomplete" if is_cut else "completed"))
        self._open = None

    def _call(self, call: Json) -> Iterator[str]:
        index, name, arguments = len(self._output), call["function"]["name"], call_arguments(call)
        item = {"type": "function_call", "id": self._item_id(), "call_id": call["id"], "name": name}
        yield self._event(
            "output_item.added", output_index=index, item=item | {"arguments": "", "status": "in_progress"}
        )
        place = {"item_id": item["id"], "output_index": index}
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield self._event("function_call_arguments.done", **place, name=name, arguments=arguments)
        yield self._done(item | {"arguments": arguments, "status": "completed"})

    def _done(self, item: Json) -> str:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        extra = {"annotations": [], "logprobs": logprobs} if self._open == "output_text" else {}
        return {"type": self._open, "text": text} | extra

    def _item(self, content: list[Json], status: str) -> Json:
        is_message = self._open == "output_text"
        kind: Json = {"type": "message", "role": "assistant"} if is_message else {"type": "reasoning", "summary": []}
        return kind | {"id": self._item_id(), "status": status, "content": content}

    def _item_id(self) -> str:
        return f"{self.id}_{len(self._output)}"

    def _in_part(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=self._item_id(), output_index=len(self._output), content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields)

    def _has_answer(self) -> bool:
        return bool(self._result and self._result.answer)

    def _status(self) -> str:
        if self._result is None:
            return "in_progress"
        return "completed" if self._result.finish_reason == "stop" else "incomplete"

    def _response(self) -> Json:
        body, result, status = self._body, self._result, self._status()
        asked = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")
        response = {"id": self.id, "object": "response", "created_at": self.created, "status": status, "error": None}
        response |= {"model": self.model.name, "system_fingerprint": self.model.digest, "store": False}
        response |= {name: getattr(body, name) for name in (*asked, "tool_choice")}
        response |= {"tools": body.tools or [], "text": body.text.model_dump(by_alias=True, exclude_unset=True)}
        response |= {"incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None}
        response |= {"output": self._output}
        return response | ({"usage": self._usage(result)} | self.proof(result) if result else {"usage": None})

    def _usage(self, result: Generation) -> Json:
        """Cached tokens are not counted, since an answer must not depend on what others have asked."""
        return {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thinking_tokens(result)},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        }

    def _thinking_tokens(self, result: Generation) -> int:
        """Those up to the end of the thinking's closing tag."""
        if result.reasoning is None:
            return 0
        spelled = [self.model.token_bytes(token) for token in result.tokens]
        thinking = len(b"".join(b"".join(spelled).partition(END_THINK.encode())[:2]))
        return sum(start < thinking for start in accumulate(map(len, spelled[:-1]), initial=0))

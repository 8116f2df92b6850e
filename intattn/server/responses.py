"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import Iterator
from itertools import count

from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from ..runtime.results.choices import model_fields
from ..runtime.results.response import ResponseWriter
from .exchange import Exchange, Json, event
from .response_input import LOGPROBS, ResponseBody
from .worker import Update

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "tool_choice",
)


class Response(Exchange):
    """An answer that is not streamed is what the events would have built."""

    id_prefix = "resp_"

    def __init__(self, model: Model, body: ResponseBody) -> None:
        super().__init__(model, body)
        self._body, self._numbers = body, count()
        given = {"id": self.id, "created_at": self.created} | model_fields(model)
        given |= {name: getattr(body, name) for name in _ECHOED}
        given |= {"tools": body.tools or [], "text": body.text.model_dump(by_alias=True, exclude_unset=True)}
        self._writer = ResponseWriter(model, given)
        self._receipt: Json = {}

    def add_to(self, batch: Batch) -> None:
        body, messages = self._body, self._body.messages()
        limit = self.model.config.context if body.max_output_tokens is None else body.max_output_tokens
        options = body.settings() | body.chat_options(messages) | body.text.format.settings()
        options |= {"max_tokens": limit, "logprobs": LOGPROBS in body.include, "top_logprobs": body.top_logprobs}
        self.order.streams.append(batch.add_chat(messages, **options))

    def whole(self, updates: list[Update]) -> Json:
        self._events(updates[0])
        return self._writer.response() | self._receipt

    def opening(self) -> Iterator[str]:
        return map(self._numbered, self._writer.opening())

    def chunks(self, update: Update) -> Iterator[str]:
        return map(self._numbered, self._events(update))

    def closing(self) -> Iterator[str]:
        last = self._writer.closing()
        yield self._numbered(last | {"response": last["response"] | self._receipt})

    def failure(self, body: Json) -> str:
        return self._numbered(body["error"] | body | {"type": "error"})

    def _events(self, update: Update) -> list[Json]:
        if update.result:
            self._receipt = self.receipt(update.result)
        return list(self._writer.events(update.reasoning, update.answer, update.logprobs, update.result))

    def _numbered(self, fields: Json) -> str:
        return event(fields | {"sequence_number": next(self._numbers)})

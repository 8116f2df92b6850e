"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import Iterator
from itertools import count

from ..runtime.decoding.batch import Batch
from ..runtime.model import Model
from ..runtime.results.choices import model_fields
from ..runtime.results.response import ResponseWriter
from .errors import ApiError
from .exchange import Exchange, event
from .fields import Json, budget_of, token_limit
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
        given |= {"max_output_tokens": None} if body.max_output_tokens == -1 else {}
        given |= {"tools": body.tools or [], "text": body.text.model_dump(by_alias=True, exclude_unset=True)}
        self._writer = ResponseWriter(model, given)
        self._receipt: Json = {}

    def add_to(self, batch: Batch) -> None:
        body, messages = self._body, self._body.messages()
        options = budget_of(body.reasoning.effort) | body.settings() | body.chat_options(messages)
        options |= body.text.format.settings() | token_limit(body.max_output_tokens, self.model.config.context)
        scores = {"logprobs": LOGPROBS in body.include, "top_logprobs": body.top_logprobs}
        self.add_replies(batch, 1, messages, options | scores)
        # One item holds all the log-probabilities, so no call may end it early.
        self._writer.order = self.call_order(0, may_stream=not any(scores.values()))
        self._rows = self.answer_rows(0)

    def whole(self, updates: list[Update]) -> Json:
        self._events(updates[0])
        return self._finished(self._writer.response())

    def opening(self) -> Iterator[str]:
        return map(self._numbered, self._writer.opening())

    def chunks(self, update: Update) -> Iterator[str]:
        return map(self._numbered, self._events(update))

    def closing(self) -> Iterator[str]:
        last = self._writer.closing()
        yield self._numbered(last | {"response": self._finished(last["response"])})

    def failure(self, error: ApiError) -> str:
        body = error.body()
        return self._numbered(body["error"] | body | {"type": "error"})

    def _events(self, update: Update) -> list[Json]:
        if update.result:
            self._receipt = self.receipt(update.result)
        rows = self._rows.of(update.logprobs, update.result is not None)
        return list(self._writer.events(update.pieces, rows, update.result))

    def _finished(self, response: Json) -> Json:
        details = {"cached_tokens": self.tokens()["cached"], "cache_write_tokens": 0}
        return response | {"usage": response["usage"] | {"input_tokens_details": details}} | self._receipt

    def _numbered(self, fields: Json) -> str:
        return event(fields | {"sequence_number": next(self._numbers)})

"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Any, Literal

from ..runtime.decoding.batch import Batch
from ..runtime.model import Model
from ..runtime.results.choices import CHAT, CHAT_CHUNK, ChatDeltas, chat_logprobs, message
from ..runtime.results.logprobs import AnswerRows
from .exchange import ChoicesExchange
from .fields import (
    Body,
    ChatFields,
    Count,
    Effort,
    Items,
    Json,
    ResponseFormat,
    TopCount,
    budget_of,
    token_limit,
    with_known_role,
    with_one_system,
)
from .worker import Update


class ChatBody(Body, ChatFields):
    messages: Items[Json]
    n: Count = 1
    max_tokens: Any = None
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | None = None
    modalities: Items[Literal["text"]] | None = None
    prediction: Any = None  # a hint for speed alone
    verbosity: Any = None  # which no open model is trained to follow


class Chat(ChoicesExchange):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", CHAT, CHAT_CHUNK

    def __init__(self, model: Model, body: ChatBody) -> None:
        super().__init__(model, body, body.n, 1)
        self._body = body
        self._deltas: list[ChatDeltas] = []  # by choice
        self._rows: list[AnswerRows] = []

    def add_to(self, batch: Batch) -> None:
        body = self._body
        messages = [with_known_role(given, f"messages[{n}]") for n, given in enumerate(body.messages)]
        if any(given["role"] == "developer" for given in body.messages):
            messages = with_one_system(messages)
        limits = [limit for limit in (body.max_completion_tokens, body.max_tokens) if limit is not None]
        if limits[1:] and limits[0] != limits[1]:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        options = budget_of(body.reasoning_effort) | body.settings() | body.chat_options(messages)
        options |= body.response_format.settings() | token_limit(next(iter(limits), None), self.model.config.context)
        self.add_replies(
            batch, body.n, messages, options | {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        )
        self._deltas = [ChatDeltas(self.call_order(choice)) for choice in range(body.n)]
        self._rows = list(map(self.answer_rows, range(body.n)))

    def choice(self, update: Update) -> Json:
        assert update.result is not None
        return {"message": message(update.result)} | self._logprobs(update)

    def opening(self) -> Iterator[str]:
        for choice in range(self.choices):
            yield self._delta(choice, {"role": "assistant", "content": ""})

    def chunks(self, update: Update) -> Iterator[str]:
        deltas, scored = list(self._deltas[update.choice].of(update.pieces, update.result)), self._logprobs(update)
        if scored["logprobs"] and scored["logprobs"]["content"]:
            yield self._delta(update.choice, deltas.pop(0) if deltas else {}, **scored)
        for delta in deltas:
            yield self._delta(update.choice, delta)
        if update.result:
            yield self.chunk(self.framed(update, {"delta": {}}))

    def _delta(self, choice: int, delta: Json, logprobs: Json | None = None) -> str:
        return self.chunk({"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": None})

    def _logprobs(self, update: Update) -> Json:
        is_wanted = self._body.logprobs or self._body.top_logprobs
        rows = self._rows[update.choice].of(update.logprobs, update.result is not None)
        return {"logprobs": chat_logprobs(self.model, rows) if is_wanted else None}

"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Any, Literal

from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from ..runtime.results.choices import CHAT, CHAT_CHUNK, chat_logprobs, message, streamed_calls
from .exchange import (
    Body,
    ChatFields,
    ChoicesExchange,
    Count,
    Json,
    ResponseFormat,
    TopCount,
    with_known_role,
)
from .worker import Update


class ChatBody(Body, ChatFields):
    messages: list[Json]
    n: Count = 1
    max_tokens: Any = None
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    response_format: ResponseFormat = ResponseFormat()
    modalities: list[Literal["text"]] | None = None
    prediction: Any = None  # a hint for speed alone


class Chat(ChoicesExchange):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", CHAT, CHAT_CHUNK

    def __init__(self, model: Model, body: ChatBody) -> None:
        super().__init__(model, body, body.n, 1)
        self._body = body

    def add_to(self, batch: Batch) -> None:
        body = self._body
        messages = [with_known_role(given, f"messages[{n}]") for n, given in enumerate(body.messages)]
        limits = [limit for limit in (body.max_completion_tokens, body.max_tokens) if limit is not None]
        if limits[1:] and limits[0] != limits[1]:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        options = body.chat_options(messages) | body.response_format.settings()
        options |= {"max_tokens": limits[0] if limits else self.model.config.context}
        options |= {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        for choice in range(body.n):
            self.order.streams.append(batch.add_chat(messages, **body.settings(choice) | options))

    def choice(self, update: Update) -> Json:
        assert update.result is not None
        return {"message": message(update.result)} | self._logprobs(update)

    def opening(self) -> Iterator[str]:
        for choice in range(self.choices):
            yield self._delta(choice, {"role": "assistant", "content": ""})

    def chunks(self, update: Update) -> Iterator[str]:
        texts = {"reasoning_content": update.reasoning, "content": update.answer}
        if update.reasoning or update.answer or update.logprobs:
            delta = {name: text for name, text in texts.items() if text}
            yield self._delta(update.choice, delta, **self._logprobs(update))
        if update.result:
            for call in streamed_calls(update.result):
                yield self._delta(update.choice, {"tool_calls": [call]})
            yield self.chunk(self.framed(update, {"delta": {}}))

    def _delta(self, choice: int, delta: Json, logprobs: Json | None = None) -> str:
        return self.chunk({"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": None})

    def _logprobs(self, update: Update) -> Json:
        is_wanted = self._body.logprobs or self._body.top_logprobs
        return {"logprobs": chat_logprobs(self.model, update.logprobs) if is_wanted else None}

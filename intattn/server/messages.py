"""Anthropic's /v1/messages, and the count of its tokens."""

from collections.abc import Iterator

from ..runtime.decoding.batch import Batch
from ..runtime.decoding.generation import Generation
from ..runtime.model import Model
from ..runtime.results.choices import model_fields
from ..runtime.results.message import HEAD, MessageWriter, ending, usage
from .errors import ApiError
from .exchange import Exchange, event
from .fields import Json, token_limit
from .message_input import MessageBody
from .worker import Update


class Message(Exchange):
    """A stream starts with its first update, since only then is it known how much of the prompt was cached."""

    id_prefix = "msg_"

    def __init__(self, model: Model, body: MessageBody) -> None:
        super().__init__(model, body)
        self._body, self._has_started = body, False

    def add_to(self, batch: Batch) -> None:
        body, messages = self._body, self._body.conversation()
        options = (
            body.settings() | body.chat_options(messages) | token_limit(body.max_tokens, self.model.config.context)
        )
        self.add_replies(batch, 1, messages, options)
        self._writer = MessageWriter(self.call_order(0))

    def whole(self, updates: list[Update]) -> Json:
        _, pieces, _, result = updates[0]
        assert result is not None
        list(self._writer.events(pieces, result))
        return self._head() | {"content": self._writer.content} | ending(self.model, result) | self._proof(result)

    def chunks(self, update: Update) -> Iterator[str]:
        if not self._has_started:
            self._has_started = True
            begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
            yield event({"type": "message_start", "message": self._head() | begun})
        yield from map(event, self._writer.events(update.pieces, update.result))
        if result := update.result:
            yield event({"type": "message_delta", "delta": ending(self.model, result)} | self._proof(result))

    def closing(self) -> Iterator[str]:
        yield event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return event(error.anthropic_body())

    def _head(self) -> Json:
        return {"id": self.id} | HEAD | model_fields(self.model)

    def _proof(self, result: Generation) -> Json:
        return {"usage": self._usage(len(result.tokens)), "digest": result.digest} | self.receipt(result)

    def _usage(self, written: int) -> Json:
        return usage(self.tokens()["prompt"], self.tokens()["cached"], written)


def count_tokens(model: Model, body: MessageBody) -> Json:
    messages = body.conversation()
    return {"input_tokens": model.count_chat(messages, **body.chat_options(messages))}

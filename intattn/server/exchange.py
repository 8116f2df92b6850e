"""What the routes that generate share: the way from a body to its answer."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ..runtime.decoding.batch import Batch
from ..runtime.decoding.generation import Generation
from ..runtime.model import Model
from ..runtime.results.calls import CallOrder, early_ids
from ..runtime.results.choices import ending, model_fields, usage
from ..runtime.results.logprobs import AnswerRows
from .errors import ApiError
from .fields import Body, Json, Sampling
from .worker import Order, Update

_RECEIPT_CHARACTERS_AN_ENTRY = 64


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


class Exchange(ABC):
    """One request and its answer."""

    id_prefix: str
    choices = _n = 1  # in all, and for each prompt

    def __init__(self, model: Model, body: Sampling) -> None:
        self.model, self._common = model, body
        self.order = Order(body.stream)
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())

    @abstractmethod
    def add_to(self, batch: Batch) -> None:
        """Puts each part in the order as it is added, so that a later refusal can cancel it."""

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json:
        """The answer, from one update for each choice."""

    def opening(self) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def chunks(self, update: Update) -> Iterator[str]: ...

    @abstractmethod
    def closing(self) -> Iterator[str]: ...

    def failure(self, error: ApiError) -> str:
        """The last event of a stream that cannot go on."""
        return event(error.body())

    def add_replies(self, batch: Batch, count: int, prompt: Any, options: Json, *, is_chat: bool = True) -> None:
        if isinstance(biases := options.get("logit_bias"), dict | list):  # each choice holds its own
            self.order.add_entries(count * len(biases))
        streams = batch.add_choices(count, prompt, is_chat=is_chat, **options)
        self.order.streams += streams
        self.order.entries_a_token = 1 + options.get("top_logprobs", 0)
        if self._common.receipt:
            prompt_tokens, settings = len(streams[0].request.prompt), str(streams[0].request.settings)
            self.order.add_entries(count * ((8 * prompt_tokens + len(settings)) // _RECEIPT_CHARACTERS_AN_ENTRY))

    def tokens(self) -> dict[str, int]:
        """So far, by kind. A prompt counts once, and is cached as far as its first job found it."""
        firsts = self.order.streams[:: self._n]
        cached = sum(part.cached_tokens for part in self.order.pending or firsts)
        prompt = sum(len(stream.request.prompt) for stream in firsts)
        return {"prompt": prompt, "cached": cached, "completion": self.order.tokens}

    def call_order(self, choice: int, *, may_stream: bool = True) -> CallOrder:
        request = self.order.streams[choice].request
        is_early = self._common.stream and may_stream and request.layout and request.layout.calling
        return CallOrder(early_ids(request.prompt, request.settings.seed) if is_early else None)

    def answer_rows(self, choice: int) -> AnswerRows:
        layout = self.order.streams[choice].request.layout
        return AnswerRows(self.model, layout.thinking if layout else None)

    def receipt(self, result: Generation) -> Json:
        return {"receipt": result.receipt} if self._common.receipt else {}


class ChoicesExchange(Exchange):
    """For the two routes whose answers hold `choices`, `n` for each prompt."""

    whole_kind: str
    chunk_kind: str

    def __init__(self, model: Model, body: Body, n: int, prompts: int) -> None:
        super().__init__(model, body)
        self._n, self.choices, self._has_usage = n, n * prompts, body.stream_options.include_usage

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """The fields that are the route's own."""

    def whole(self, updates: list[Update]) -> Json:
        choices = [self.framed(update, self.choice(update)) for update in updates]
        return self.envelope(self.whole_kind, choices) | {"usage": self._usage()}

    def chunk(self, choice: Json) -> str:
        usage = {"usage": None} if self._has_usage else {}
        return event(self.envelope(self.chunk_kind, [choice]) | usage)

    def closing(self) -> Iterator[str]:
        if self._has_usage:
            yield event(self.envelope(self.chunk_kind, []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def framed(self, update: Update, fields: Json) -> Json:
        choice = {"index": update.choice, "logprobs": None, "finish_reason": None} | fields
        return choice | ending(update.result) | self.receipt(update.result) if update.result else choice

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created}
        return head | model_fields(self.model) | {"choices": choices}

    def _usage(self) -> Json:
        counts = usage([stream.result for stream in self.order.streams if stream.result], self._n)
        return counts | {"prompt_tokens_details": {"cached_tokens": self.tokens()["cached"]}}

"""/v1/completions"""

from collections.abc import Iterator
from typing import Any, Literal

from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from ..runtime.results.choices import COMPLETION
from ..runtime.results.logprobs import Offsets, after_echo, table
from .exchange import Body, ChoicesExchange, Count, Json, ResponseFormat, TopCount
from .worker import Update


class CompletionBody(Body):
    prompt: str | list[Any]
    n: Count = 1
    max_tokens: Any = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    response_format: ResponseFormat = ResponseFormat()


class Completion(ChoicesExchange):
    id_prefix, whole_kind, chunk_kind = "cmpl-", COMPLETION, COMPLETION

    def __init__(self, model: Model, body: CompletionBody) -> None:
        prompt = body.prompt
        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        self._prompts: list[Any] = list(prompt) if is_several else [prompt]
        super().__init__(model, body, body.n, len(self._prompts))
        self._body = body
        self._texts: list[str] = []  # of the prompts, where an answer needs them
        self._ids: list[list[int]] = []  # and their tokens
        self._offsets: dict[int, Offsets] = {}  # by choice, once it has begun

    def add_to(self, batch: Batch) -> None:
        body, top = self._body, self._body.logprobs or 0
        options: Json = body.response_format.settings() | {"logprobs": body.logprobs is not None, "top_logprobs": top}
        for prompt in self._prompts:
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))):
                raise TypeError("prompt must be a text, a list of token ids, or a list of either")
            if body.echo and body.logprobs is not None:  # first, so that the replies find it in the prefix cache
                self.order.pending.append(batch.add_score(prompt, top_logprobs=top))
            for choice in range(body.n):
                self.order.streams.append(batch.add(prompt, **body.settings(choice) | options))
            if body.echo or body.logprobs is not None:
                self._texts.append(prompt if isinstance(prompt, str) else self.model.decode(prompt))
                self._ids.append(self.model.encode(prompt) if isinstance(prompt, str) else prompt)

    def choice(self, update: Update) -> Json:
        body, prompt = self._body, update.choice // self._body.n
        echoes = body.echo and update.choice not in self._offsets
        fields: Json = {"text": (self._texts[prompt] if echoes else "") + update.answer}
        offsets = self._offsets.setdefault(update.choice, Offsets(len(self._texts[prompt]) if self._texts else 0))
        if body.logprobs is not None:
            fields["logprobs"] = table(self.model, update.logprobs, offsets)
            if echoes:
                text, first, rest = self._texts[prompt], self._ids[prompt][0], self.order.pending[prompt].result
                assert rest is not None
                fields["logprobs"] = after_echo(self.model, fields["logprobs"], text, first, rest)
        return fields

    def chunks(self, update: Update) -> Iterator[str]:
        yield self.chunk(self.framed(update, self.choice(update)))

"""/v1/completions"""

import codecs
from collections.abc import Iterator
from typing import Any, Literal

from ..runtime.decoding.generation import Candidate
from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from .exchange import Body, ChoicesExchange, Count, Json, ResponseFormat, TopCount, token_text
from .worker import Update

Entry = tuple[int, float | None, list[Candidate]]


class CompletionBody(Body):
    prompt: str | list[Any]
    n: Count = 1
    max_tokens: Any = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    response_format: ResponseFormat = ResponseFormat()


class _Offsets:
    """Where each token starts, in the characters of their joined bytes."""

    def __init__(self, start: int) -> None:
        self.end, self._utf8 = start, codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, data: bytes) -> int:
        start = self.end
        self.end += len(self._utf8.decode(data))
        return start


class Completion(ChoicesExchange):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: Model, body: CompletionBody) -> None:
        prompt = body.prompt
        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        self._prompts: list[Any] = list(prompt) if is_several else [prompt]
        super().__init__(model, body, body.n, len(self._prompts))
        self._body = body
        self._texts: list[str] = []  # of the prompts, where an answer needs them
        self._ids: list[list[int]] = []  # and their tokens
        self._offsets: dict[int, _Offsets] = {}  # by choice, once it has begun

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
        offsets = self._offsets.setdefault(update.choice, _Offsets(len(self._texts[prompt]) if self._texts else 0))
        if body.logprobs is not None:
            table = self._table(list(update.logprobs), offsets)
            echoed = self._prompt_table(prompt) if echoes else {}
            fields["logprobs"] = {name: echoed.get(name, []) + column for name, column in table.items()}
        return fields

    def chunks(self, update: Update) -> Iterator[str]:
        yield self.chunk(self.framed(update, self.choice(update)))

    def _prompt_table(self, prompt: int) -> Json:
        scored, offsets = self.order.pending[prompt].result, _Offsets(0)
        assert scored is not None
        others = scored.top_logprobs or [[] for _ in scored.tokens]
        first: Entry = self._ids[prompt][0], None, []
        table = self._table([first, *zip(scored.tokens, scored.logprobs, others, strict=True)], offsets)
        added = offsets.end - len(self._texts[prompt])  # by the tokenizer, before the text: often a BOS
        return table | {"text_offset": [max(offset - added, 0) for offset in table["text_offset"]]}

    def _table(self, entries: list[Entry], offsets: _Offsets) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, others in entries:
            data, top = self.model.token_bytes(token), dict[str, float | None]()
            for spelling, nats in (*(other[1:] for other in others), (data, logprob)):
                top.setdefault(token_text(spelling), nats)  # of two tokens that read alike, the likelier
            row = token_text(data), logprob, None if logprob is None else top, offsets.next(data)
            for column, value in zip(table.values(), row, strict=True):
                column.append(value)
        return table

"""/v1/completions"""

from collections.abc import Iterator
from typing import Any, Literal

from ..runtime.decoding.batch import Batch
from ..runtime.model import Model
from ..runtime.results.choices import COMPLETION
from ..runtime.results.logprobs import Offsets, after_echo, table
from ..runtime.text.parts import Parts
from .exchange import ChoicesExchange
from .fields import Body, Count, Json, ResponseFormat, TopCount, token_limit
from .worker import Update

_ECHOED_TOKENS_AN_ENTRY = 8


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
        self._offsets: dict[int, Offsets] = {}  # by choice, once it has begun

    def add_to(self, batch: Batch) -> None:
        body, top = self._body, self._body.logprobs or 0
        options = (
            body.settings() | body.response_format.settings() | token_limit(body.max_tokens, self.model.config.context)
        )
        options |= {"logprobs": body.logprobs is not None, "top_logprobs": top}
        for prompt in self._prompts:
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))):
                raise TypeError("prompt must be a text, a list of token ids, or a list of either")
            if body.echo:
                self._add_echo(batch, prompt)
            self.add_replies(batch, body.n, prompt, options, is_chat=False)
            if body.echo or body.logprobs is not None:
                self._texts.append(prompt if isinstance(prompt, str) else self.model.decode(prompt))

    def _add_echo(self, batch: Batch, prompt: Any) -> None:
        """A score comes first, so that the replies find the prompt in the prefix cache."""
        body = self._body
        tokens = len(
            self.model.tokenizer.encode_start(prompt, self.model.config.context) if isinstance(prompt, str) else prompt
        )
        if body.logprobs is None:
            self.order.add_entries(body.n * tokens // _ECHOED_TOKENS_AN_ENTRY)
        else:
            self.order.add_entries(body.n * tokens * (1 + body.logprobs))
            self.order.pending.append(batch.add_score(prompt, top_logprobs=body.logprobs))

    def choice(self, update: Update) -> Json:
        body, prompt = self._body, update.choice // self._body.n
        echoes = body.echo and update.choice not in self._offsets
        fields: Json = {"text": (self._texts[prompt] if echoes else "") + Parts.of(update.pieces).answer}
        ids, settings = self.order.streams[update.choice].request[:2]
        if update.choice not in self._offsets and self._texts:
            self._offsets[update.choice] = Offsets.of_reply(
                self.model, len(self._texts[prompt]), ids, settings.has_masks
            )
        if body.logprobs is not None:
            fields["logprobs"] = table(self.model, update.logprobs, self._offsets[update.choice])
            if echoes:
                text, first, rest = self._texts[prompt], ids[0], self.order.pending[prompt].result
                assert rest is not None
                fields["logprobs"] = after_echo(self.model, fields["logprobs"], text, first, rest)
        return fields

    def chunks(self, update: Update) -> Iterator[str]:
        yield self.chunk(self.framed(update, self.choice(update)))

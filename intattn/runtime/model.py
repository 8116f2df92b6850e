"""A language model: text and tokens in; logits, scores and generations out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal, overload

import numpy as np

from ..backend import Array
from ..checks import integer
from .architectures.config import Config
from .conversion.derived import check_export
from .decoding.batch import MAX_BATCH_SIZE, Batch
from .decoding.generation import Generation, Scored
from .decoding.request import ChatOptions, Intake
from .decoding.sampling import log_probability
from .decoding.sequence import Sequence, SequenceState, restored
from .decoding.stream import Stream
from .decoding.verify import verify
from .engine.engine import LOGIT_SCALE, Engine
from .engine.past import Past
from .engine.runner import Runner
from .formats.receipt import read as read_receipt
from .formats.saved_state import Owner
from .identity import AdapterName, Identity
from .loaded import Loaded
from .text.assets import TextAssets
from .text.tokenizer import Tokenizer


class Model(Loaded):
    """From `intattn.load`. Threads may share one, it survives fork, and it pickles as a reference to its file."""

    logit_scale = float(LOGIT_SCALE)  # nats for one unit of a logit

    _engine: Engine

    def __init__(
        self,
        engine: Engine,
        text: TextAssets,
        identity: Identity,
        context: int | None = None,
        draft: "Model | None" = None,
        memory: int | None = None,
        *,
        shares_memory: bool = False,  # with a draft that is its alone
    ) -> None:
        identity = identity.with_amendments(text.amendments)
        self._engine, self._tokenizer, self._identity = engine, Tokenizer(text), identity
        self._runner, self._memory = Runner(engine, context, memory), memory
        self._config = replace(engine.config, context=self._runner.context)
        if draft is not None and not self._shares_vocabulary(draft):
            raise ValueError(f"draft {draft.name!r:.200} has another vocabulary than {self.name!r:.200}")
        self._draft, self._shares_memory = draft, shares_memory
        if draft is not None and shares_memory:
            self._runner.share_memory(draft._runner)
        self._intake = Intake(self._runner, self._tokenizer, identity, draft._runner if draft else None)
        stores = [(store.shape, window) for store, window in engine.stores]
        self._owner = Owner(identity, engine.config.vocab, stores, [x.state for x in engine.layers if x.state])

    @property
    def adapter(self) -> AdapterName | None:
        return self._identity.adapter

    @property
    def draft(self) -> "Model | None":
        return self._draft

    @property
    def config(self) -> Config:
        """With the context that it was loaded with."""
        return self._config

    @property
    def tokenizer(self) -> Tokenizer:
        """For this package's integrations. Its interface may change."""
        return self._tokenizer

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.tier}, {self.threads} threads>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._prepare_pickle()
        draft = self._draft if self._draft and self._draft._identity.source else None  # it changes no result
        if draft:
            draft._prepare_pickle()
        named = draft._identity if draft and self._shares_memory else draft
        return _reopen, (self._identity, self.tier, self.threads, self.config.context, named, self._memory)

    def _shares_vocabulary(self, other: "Model") -> bool:
        """Models of one family may pad the same tokens to different sizes."""
        ours, theirs = self._tokenizer, other._tokenizer
        if ours.assets.tokenizer_json is None or theirs.assets.tokenizer_json is None:
            return self._config.vocab == other._config.vocab
        same_file = ours.assets.tokenizer_json == theirs.assets.tokenizer_json
        return same_file or ours.backend.get_vocab() == theirs.backend.get_vocab()

    def encode(self, text: str) -> list[int]:
        """With whatever the tokenizer adds to any text, and no chat template."""
        return self._tokenizer.encode(text)

    def encode_chat(
        self,
        messages: Any,
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_last: bool = False,
        control_tokens: bool = False,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        schema: Any = None,
        thinking_budget: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn, from dicts with "role" and "content".

        `template_args` are further variables of the chat template. `continue_last` goes on with the final message.
        `control_tokens` lets the text of messages spell special tokens. `tools` are functions that the reply may call,
        and `tool_choice` is "auto", "none", "required" or the name of one. Of the settings, two show in a prompt:
        `schema` beside tools, and `thinking_budget`.
        """
        of_tools = tools, tool_choice, parallel_tool_calls, schema
        options = ChatOptions(template_args, continue_last, control_tokens, *of_tools, thinking_budget)
        return self._intake.encode_chat(messages, options, options.toolset())

    def count_chat(self, messages: Any, **options: Any) -> int:
        """For this package's server: the length of `encode_chat`. It refuses a chat far past the context unread."""
        chat = ChatOptions(**options)
        return len(self._intake.encode_chat(messages, chat, chat.toolset(), max(4 * self.config.context, 1 << 16)))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        return self._intake.compiler.vocabulary.bytes_of(integer(token, "token", 0, self.config.vocab - 1))

    def decode(self, ids: Iterable[int]) -> str:
        if not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a list of token ids, not {type(ids).__name__}")
        tokens = list(ids)
        text = self._tokenizer.decode(tokens)
        if max(tokens, default=0) >= self.config.vocab:
            raise ValueError(f"ids holds token id {max(tokens)}, out of range for a vocabulary of {self.config.vocab}")
        return text

    def logits(self, ids: Any) -> Array:
        """int32 [tokens, vocab]; times `logit_scale`, they are in nats."""
        tokens = self._runner.checked_ids(ids, "ids")
        out = np.empty((len(tokens), self.config.vocab), np.int32)
        for index, row in enumerate(self._runner.logit_rows(tokens)):
            out[index] = row
        return out

    def score(self, ids: Any) -> Array:
        """float64 [tokens - 1]: in nats, the log-probability of each token but the first, given those before it."""
        tokens = self._runner.checked_ids(ids, "ids")
        following = zip(self._runner.logit_rows(tokens[:-1]), tokens[1:], strict=True)
        return np.array([log_probability(self._engine.backend, row, token) for row, token in following], np.float64)

    def score_continuations(self, context: Any, continuations: Iterable[Any]) -> list[Scored]:
        """What `score` gives for each continuation after the context, which is computed once. Each is text or ids."""
        if isinstance(continuations, str | bytes) or not isinstance(continuations, Iterable):
            raise TypeError(f"continuations must be a list of texts or of ids, not {type(continuations).__name__}")
        shared, batch = self.sequence(), self.batch(size=MAX_BATCH_SIZE)
        shared.feed(self._runner.checked_ids(self._intake.ids_of(context, "context"), "context"))
        scores: list[Scored] = []
        remaining = iter(continuations)  # a batch at a time, since each holds the context's ids
        while pending := [batch.add_continuation(shared, item) for item in islice(remaining, MAX_BATCH_SIZE)]:
            scores += [score.wait() for score in pending]
        return scores

    def sequence(self) -> Sequence:
        return Sequence(SequenceState(self._runner, Past()), self._owner)

    def restore(self, blob: bytes) -> Sequence:
        """The sequence that `Sequence.save` wrote, on any machine."""
        return restored(self._runner, self._owner, blob)

    @overload
    def generate(self, prompt: Any, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompt: Any, *, stream: Literal[True], **options: Any) -> Stream: ...
    def generate(self, prompt: Any, *, stream: bool = False, **options: Any) -> Generation | Stream:
        """Continues raw text or token ids. With `stream`, returns an iterator of text that ends up with the result.

        These settings decide the result:
            max_tokens=256, temperature=0.0 (greedy), top_k=0 (all), top_p=1.0, min_p=0.0, repetition_penalty=1.0,
            seed=0, stop=() (strings), stop_tokens=None (the model's), presence_penalty=0.0, frequency_penalty=0.0,
            logit_bias=None (a dict by token), and one of schema=None (JSON schema), regex=None and grammar=None,
            strict=True (else a schema is enforced as far as it can be), thinking_budget=None (tokens).
        These change no token:
            logprobs=False, top_logprobs=0, prefix_cache=True,
            sequence=None (a Sequence to use as the cache, and to leave updated),
            speculate=True (check drafts of the next tokens, where that is quicker).
        """
        request = self.batch().add(prompt, **options)
        return request if stream else request.wait()

    @overload
    def chat(self, messages: Any, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    @overload
    def chat(self, messages: Any, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: Any, *, stream: Any = False, **options: Any) -> Generation | Stream:
        """`generate`, through the chat template and with the options of `encode_chat`. It stops at the turn's end."""
        request = self.batch().add_chat(messages, **options)
        return request if stream else request.wait()

    def generate_batch(self, prompts: Iterable[Any], **options: Any) -> list[Generation]:
        """What `generate` gives for each prompt, computed together."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        batch = self.batch()
        requests = [batch.add(prompt, **options) for prompt in prompts]
        return [request.wait() for request in requests]

    def batch(self, *, size: int = 16) -> Batch:
        """An empty batch that runs up to `size` requests at a time; further ones wait their turn."""
        return Batch(self._intake, size)

    def verify(self, receipt: Mapping[str, Any]) -> Generation:
        """The generation that a receipt records, checked by one prefill. Raises ReceiptError if it is not true."""
        return verify(self._intake, read_receipt(receipt))

    def leave_room(self, size: int) -> None:
        """For this package's server: its caches stop growing while the process still has that many bytes to spare."""
        for model in filter(None, (self, self._draft)):
            model._runner.pages.budget.leave_room(size)

    def check_export(self) -> None:
        """For this package's checker. Raises ValueError if its file is an export that its digest cannot speak for."""
        if self._export_fault:
            raise ValueError(self._export_fault)

    @cached_property
    def _export_fault(self) -> str | None:
        try:
            check_export(self._identity, self._engine.config, self._tokenizer.assets)
        except ValueError as error:
            return str(error)
        return None


@lru_cache(maxsize=4)  # a pool's worker unpickles the model, and its draft, again for every task
def _reopen(
    identity: Identity,
    tier: str,
    threads: int,
    context: int | None = None,
    draft: Model | Identity | None = None,
    memory: int | None = None,
) -> Model:
    """Pickles name this function by its path, and those of the first release give only three arguments."""
    from .loading.loader import reopen

    opened = reopen(identity, tier, threads, Config)
    if isinstance(draft, Identity):
        return Model(*opened, context, _reopen.__wrapped__(draft, tier, threads), memory, shares_memory=True)
    return Model(*opened, context, draft, memory)

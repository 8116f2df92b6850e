"""A language model: text and tokens in; logits, scores and generations out."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, overload

import numpy as np

from .. import tiers
from ..backend import Array
from .config import Config
from .decoding import verify
from .decoding.generation import Generation
from .decoding.sampling import log_probability
from .decoding.scheduler import Batch, Stream
from .decoding.sequence import Sequence
from .decoding.settings import Settings
from .decoding.transcript import Transcript
from .engine.engine import LOGIT_SCALE, Engine
from .engine.pages import Past
from .engine.runner import Runner
from .formats import saved_state
from .identity import Identity
from .text.assets import TextAssets
from .text.tokenizer import Tokenizer

# For each token of the context. Tokenizing a far longer text only to refuse it would take minutes.
MAX_CHARACTERS = 64


class Model:
    """From `intattn.load`. Threads may share one, it survives fork, and it pickles as a reference to its file."""

    logit_scale = float(LOGIT_SCALE)  # nats for one unit of a logit

    def __init__(self, engine: Engine, text: TextAssets, identity: Identity, context: int | None = None) -> None:
        self._context = engine.config.checked_context(context)
        self._engine, self._tokenizer, self._identity = engine, Tokenizer(text), identity
        self._runner = Runner(engine)

    @property
    def name(self) -> str:
        return self._identity.name

    @property
    def revision(self) -> str | None:
        return self._identity.revision

    @property
    def digest(self) -> str:
        return self._identity.digest

    @property
    def config(self) -> Config:
        return self._engine.config

    @property
    def tier(self) -> str:
        return self._engine.tier.name

    @property
    def threads(self) -> int:
        return self._engine.threads

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.tier}, {self.threads} threads>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._identity.source is None:
            raise TypeError(f"{self.name} cannot be pickled: it was made in memory, and has no file to refer to")
        return _reopen, (self._identity, self.tier, self.threads)

    def encode(self, text: str) -> list[int]:
        """With whatever the tokenizer adds to any text, and no chat template."""
        return self._tokenizer.encode(text)

    def encode_chat(self, messages: Any) -> list[int]:
        """The prompt for the assistant's next turn, from dicts with "role" and "content"."""
        if isinstance(messages, list | tuple):  # the template's own check names any other fault
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            self._check_length(sum(len(content) for content in contents if isinstance(content, str)), "messages")
        return self._tokenizer.encode_chat(messages)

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
        steps = zip(self._runner.logit_rows(tokens[:-1]), tokens[1:], strict=True)
        return np.array([log_probability(self._engine.backend, row, token) for row, token in steps], np.float64)

    def sequence(self) -> Sequence:
        return Sequence(self._runner, self._identity, Past())

    def restore(self, blob: bytes) -> Sequence:
        """The sequence that `Sequence.save` wrote, on any machine."""
        return Sequence(self._runner, self._identity, *saved_state.restore(self._runner, self._identity, blob))

    @overload
    def generate(self, prompt: Any, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompt: Any, *, stream: Literal[True], **options: Any) -> Stream: ...
    def generate(self, prompt: Any, *, stream: bool = False, **options: Any) -> Generation | Stream:
        """Continues raw text or token ids. With `stream`, returns an iterator of text that ends up with the result.

        These settings decide the result:
            max_tokens=256, temperature=0.0 (greedy), top_k=0 (all), top_p=1.0, min_p=0.0, repetition_penalty=1.0,
            seed=0, stop=() (strings), stop_tokens=None (the model's).
        These change no token:
            logprobs=False, prefix_cache=True, sequence=None (a Sequence to use as the cache, and to leave updated).
        """
        request = self.batch().add(prompt, **options)
        return request if stream else request.wait()

    @overload
    def chat(self, messages: Any, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    @overload
    def chat(self, messages: Any, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: Any, *, stream: Any = False, **options: Any) -> Generation | Stream:
        """`generate`, through the chat template."""
        return self.generate(self.encode_chat(messages), stream=stream, **options)

    def generate_batch(self, prompts: Iterable[Any], **options: Any) -> list[Generation]:
        """What `generate` gives for each prompt, computed together."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        batch = self.batch()
        requests = [batch.add(prompt, **options) for prompt in prompts]
        return [request.wait() for request in requests]

    def batch(self, *, size: int = 16) -> Batch:
        """An empty batch that runs up to `size` requests at a time; further ones wait their turn."""
        return Batch(self._runner, self._prepare, size)

    def verify(self, receipt: Mapping[str, Any]) -> Generation:
        """The generation that a receipt records, checked by one prefill. Raises ReceiptError if it is not true."""
        return verify.verify(self._runner, self._identity, self._prepare, receipt)

    def _prepare(self, prompt: Any, given: dict[str, Any], logprobs: bool) -> Transcript:
        settings = Settings.checked(given, vocab=self.config.vocab, stop_tokens=self.config.stop_tokens)
        if isinstance(prompt, str):
            self._check_length(len(prompt), "prompt")
            prompt = self.encode(prompt)
        ids = self._runner.checked_ids(prompt, "prompt")
        return Transcript(self._engine, self._tokenizer, self._identity, ids, settings, logprobs)

    def _check_length(self, characters: int, name: str) -> None:
        context = self.config.context
        if characters > MAX_CHARACTERS * context:
            raise ValueError(f"{name} has {characters} characters, too long for the context of {context} tokens")


@lru_cache(maxsize=2)  # a pool's worker unpickles the model again for every task
def _reopen(identity: Identity, tier: str, threads: int) -> Model:
    from .loading import load

    model = load(str(identity.source), tier=tier if tier in tiers.available_tiers() else None, threads=threads)
    if model.digest != identity.digest:
        raise ValueError(f"{identity.source} no longer holds the model that was pickled")
    model._identity = identity
    return model

"""An encoder as its users see it: texts in, and vectors, scores or probabilities out."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..backend import Array, Rows
from ..checks import integer
from ..files import checked_text
from .architectures.encoder_config import EncoderConfig
from .engine import probabilities
from .engine.encoder_engine import EncoderEngine
from .identity import Identity
from .loaded import Loaded
from .text.encoder_text import EncoderText, Tokenized

_TEXTS_A_THREAD = 256  # tokenized at a time, which bounds the memory
_FLOAT32 = np.dtype(np.float32)


class Encoder(Loaded):
    """Made by `load_encoder`. A text's result never depends on the others of its call. Threads may share one."""

    _engine: EncoderEngine

    def __init__(self, engine: EncoderEngine, text: EncoderText, identity: Identity) -> None:
        self._engine, self._config, self._text, self._identity = engine, engine.config, text, identity

    @property
    def dimensions(self) -> int:
        return self._config.dimensions

    @property
    def max_tokens(self) -> int:
        """With the prompt, the query, and the tokens that the tokenizer adds."""
        return self._config.max_tokens

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self._config.prompts)

    @property
    def ranks(self) -> bool:
        """Whether it is a cross-encoder, which has `rank` and not `embed`."""
        return self._config.ranks

    @property
    def labels(self) -> list[str]:
        """The names of `classify`'s columns. An encoder that does not classify has none."""
        config = self._config
        return [] if config.embeds or config.output == "logit" else list(config.labels or ["LABEL_0"])

    def __repr__(self) -> str:
        return f"<intattn.Encoder {self.name!r} on {self.tier}, digest {self.digest[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._prepare_pickle()
        return _reopen, (self._identity, self.tier, self.threads)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dtype: DTypeLike = np.float32,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """[texts, dimensions], or one vector for a str. As int8, each vector is scaled to a peak of 127.

        `prompt` goes before each text; `prompt_name` picks one of the checkpoint's instead.
        `dimensions` keeps only the first so many, for a model that is trained for that. Unit vectors stay so.
        """
        self._require(self._config.embeds, "gives no vectors")
        width = self.dimensions if dimensions is None else integer(dimensions, "dimensions", 1, self.dimensions)
        prefix, listed, kind = self._prompt(prompt, prompt_name), _listed(texts), _vector_dtype(dtype)
        unpooled = self._text.prompt_tokens(prefix) if self._config.pooling.endswith("_after_prompt") else 0
        vectors, backend = np.empty((len(listed), width), kind), self._engine.backend
        for part, whole in self._pooled(listed, prefix, None, unpooled):
            kept = self._engine.shortened(whole, width)
            vectors[part] = backend.grid_floats(kept) if kind == _FLOAT32 else backend.requant_rows(kept).codes
        return vectors[0] if isinstance(texts, str) else vectors

    def rank(
        self, query: str, texts: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> Array:
        """A cross-encoder's float32 score for each text, in the order given. A higher one answers the query better.

        A prompt goes before the query.
        """
        self._require(self.ranks, "is not a cross-encoder")
        prefix, query, listed = self._prompt(prompt, prompt_name), checked_text(query, "query"), _listed(texts)
        scores = np.empty(len(listed), _FLOAT32)
        for part, logits in self._pooled(listed, prefix, query, 0):
            on_grid = probabilities.exact_sigmoids(logits) if self._config.output == "sigmoid" else logits
            scores[part] = self._engine.backend.grid_floats(on_grid)[:, 0]
        return scores[0] if isinstance(texts, str) else scores

    def classify(
        self,
        texts: str | Iterable[str],
        *,
        query: str | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Array:
        """A classifier's float32 probabilities: [texts, labels], or one row for a str.

        With a `query`, each text is read as a pair with it, in which the query comes first.
        """
        self._require(bool(self.labels), "is not a classifier")
        prefix, listed, backend = self._prompt(prompt, prompt_name), _listed(texts), self._engine.backend
        query = None if query is None else checked_text(query, "query")
        shares_of = probabilities.softmax if self._config.output == "softmax" else probabilities.sigmoids
        results = np.empty((len(listed), self.dimensions), _FLOAT32)
        for part, logits in self._pooled(listed, prefix, query, 0):
            results[part] = backend.grid_floats(shares_of(backend, logits))
        return results[0] if isinstance(texts, str) else results

    def tokenize(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        query: str | None = None,
    ) -> list[Tokenized]:
        """What the other calls read of each text, and whether it was cut to `max_tokens`."""
        if query is None:
            self._require(self._config.embeds or bool(self.labels), "gives no vectors")
        else:
            self._require(not self._config.embeds, "is not a cross-encoder")
        query = None if query is None else checked_text(query, "query")
        return self._tokenized(_listed(texts), self._prompt(prompt, prompt_name), query)

    def _tokenized(self, texts: list[str], prefix: str, query: str | None) -> list[Tokenized]:
        if query is None:
            return self._text.singles([prefix + text for text in texts])
        return self._text.pairs(prefix + query, texts)

    def _pooled(self, texts: list[str], prefix: str, query: str | None, unpooled: int) -> Iterator[tuple[slice, Rows]]:
        run = _TEXTS_A_THREAD * self.threads
        for part in (slice(start, start + run) for start in range(0, len(texts), run)):
            yield part, self._engine.pool(self._tokenized(texts[part], prefix, query), unpooled)

    def _require(self, is_able: bool, lack: str) -> None:
        if is_able:
            return
        if self.ranks:
            raise ValueError(f"{self.name!r} is a cross-encoder: it ranks texts for a query, and {lack}")
        if self.labels:
            raise ValueError(f"{self.name!r} {lack}: it is a classifier, so use classify, or `intattn classify`")
        raise ValueError(f"{self.name!r} {lack}: embed the texts, and compare their vectors")

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if name is None:
            return self._config.default_prompt if prompt is None else checked_text(prompt, "prompt")
        if prompt is not None:
            raise ValueError("give prompt or prompt_name, not both")
        if checked_text(name, "prompt_name") not in self._config.prompts:
            known = ", ".join(map(repr, self._config.prompts)) or "none; give the prompt's text instead"
            raise ValueError(f"{self.name!r} has no prompt named {name!r:.60}; it has {known:.200}")
        return self._config.prompts[name]


def _listed(texts: str | Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        return [checked_text(texts, "texts")]
    if isinstance(texts, bytes | dict | set | frozenset) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a str or a sequence of them, not {type(texts).__name__}")
    return [checked_text(text, f"texts[{index}]") for index, text in enumerate(texts)]


def _vector_dtype(dtype: DTypeLike) -> np.dtype:
    for known in (_FLOAT32, np.dtype(np.int8)):
        if dtype is not None and known == dtype:
            return known
    raise ValueError(f"dtype must be float32 or int8, not {dtype!r:.60}")


def _reopen(identity: Identity, tier: str, threads: int) -> Encoder:
    """Pickles name this function by its path."""
    from .loading.loader import reopen

    engine, text, identity = reopen(identity, tier, threads, EncoderConfig)
    return Encoder(engine, EncoderText(text, engine.config), identity)

"""An encoder as its users see it: texts in, and vectors or scores out."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import fixed
from ..backend import Array, Rows
from ..files import checked_text
from .architectures.encoder_config import EncoderConfig
from .engine.encoder_engine import EncoderEngine
from .identity import Identity
from .loaded import Loaded
from .text.encoder_text import EncoderText, Tokenized

_TEXTS_A_THREAD = 256  # tokenized at a time, which bounds the memory
_FLOAT32 = np.dtype(np.float32)
_SIGMOID_REACH = 128  # past which a float32 holds only 0 or 1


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
    ) -> Array:
        """[texts, dimensions], or one vector for a str. As int8, each vector is scaled to a peak of 127.

        `prompt` goes before each text; `prompt_name` picks one of the checkpoint's instead.
        """
        self._check_kind(has_query=False)
        prefix, listed, kind = self._prompt(prompt, prompt_name), _listed(texts), _vector_dtype(dtype)
        unpooled = self._text.prompt_tokens(prefix) if self._config.pooling == "mean_after_prompt" else 0
        vectors, backend = np.empty((len(listed), self.dimensions), kind), self._engine.backend
        for part, (codes, scales) in self._pooled(listed, prefix, None, unpooled):
            kept = Rows(np.ascontiguousarray(codes[:, : self.dimensions]), scales)
            vectors[part] = backend.grid_floats(kept) if kind == _FLOAT32 else backend.requant_rows(kept).codes
        return vectors[0] if isinstance(texts, str) else vectors

    def rank(
        self, query: str, texts: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> Array:
        """A cross-encoder's float32 score for each text, in the order given. A higher one answers the query better.

        A prompt goes before the query.
        """
        self._check_kind(has_query=True)
        prefix, query, listed = self._prompt(prompt, prompt_name), checked_text(query, "query"), _listed(texts)
        scores = np.empty(len(listed), _FLOAT32)
        for part, logits in self._pooled(listed, prefix, query, 0):
            on_grid = _sigmoid(logits) if self._config.output == "sigmoid" else logits
            scores[part] = self._engine.backend.grid_floats(on_grid)[:, 0]
        return scores[0] if isinstance(texts, str) else scores

    def tokenize(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        query: str | None = None,
    ) -> list[Tokenized]:
        """What `embed` reads of each text, or with a query `rank`; and whether it was cut to `max_tokens`."""
        self._check_kind(has_query=query is not None)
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

    def _check_kind(self, *, has_query: bool) -> None:
        if self.ranks and not has_query:
            raise ValueError(f"{self.name!r} is a cross-encoder: it ranks texts for a query, and gives no vectors")
        if has_query and not self.ranks:
            raise ValueError(f"{self.name!r} is not a cross-encoder: embed the query and the texts, and compare them")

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


def _sigmoid(logits: Rows) -> Rows:
    shares = []
    for (code,), (_, exponent) in zip(logits.codes.tolist(), logits.scales.tolist(), strict=True):
        logit = min(max(code * Fraction(2) ** (exponent + 30), -_SIGMOID_REACH), _SIGMOID_REACH)
        shares.append(fixed.scale_pair(1 / (1 + fixed.exp(Fraction(-logit)))))
    codes, grids = [[code] for code, _ in shares], [(1 << 30, exponent - 30) for _, exponent in shares]
    return Rows(np.array(codes, np.int32), np.array(grids, np.int32))


def _reopen(identity: Identity, tier: str, threads: int) -> Encoder:
    """Pickles name this function by its path."""
    from .loading.loader import reopen

    engine, text, identity = reopen(identity, tier, threads, EncoderConfig)
    return Encoder(engine, EncoderText(text, engine.config), identity)

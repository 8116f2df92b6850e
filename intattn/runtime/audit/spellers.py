"""Spelling a receipt's tokens with its own model, if that is at hand. Nothing is downloaded or converted."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ... import tiers
from ..formats.model_reader import opened_file
from ..identity import Identity
from ..loading.entries import find_by_digest
from ..model import Model
from ..text.tokenizer import Tokenizer
from .spelling import Spelled, spelled

_KEPT_TOKENIZERS = 4


class _Speller(NamedTuple):
    tokenizer: Tokenizer
    vocab: int


class Spellers:
    """A model is found by its digest, never by a name."""

    def __init__(self, model: Model | None) -> None:
        self._model = model
        self._speller = lru_cache(_KEPT_TOKENIZERS)(self._find)

    def spell(self, named: Identity, ids: Sequence[int]) -> Spelled | None:
        """Without the tokenizer's amendments: the digest leaves those out, so the receipt's may have been others."""
        speller = self._speller(named.digest, named.precision)
        if speller and all(0 <= token < speller.vocab for token in ids):
            with suppress(ValueError):  # the model has no tokenizer, or a broken one
                return spelled(speller.tokenizer.unamended, ids)
        return None

    def _find(self, digest: str, precision: str) -> _Speller | None:
        if self._model and self._model.digest == digest:
            return _Speller(self._model.tokenizer, self._model.config.vocab)
        entries = list(find_by_digest(digest, precision))
        if self._model and self._model.identity.source:  # it may be loaded at another precision
            entries.insert(0, Path(self._model.identity.source))
        return next(filter(None, (_from_file(path, digest, precision) for path in entries)), None)


def _from_file(path: Path, digest: str, precision: str) -> _Speller | None:
    """It may be an encoder, damaged, or a later release's."""
    with suppress(ValueError), opened_file(path, precision=precision) as reader:
        if reader.digest == digest:
            reader.check(tiers.thread_count(None))  # only all of it shows that the digest is true of the tokenizer
            return _Speller(Tokenizer(reader.text), reader.config.vocab)
    return None

"""From texts to an encoder's tokens, framed and cut as sentence-transformers does it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..architectures.encoder_config import EncoderConfig
from .assets import TextAssets
from .long_text import first_tokens
from .tokenizer import Tokenizer

_LONG_TEXT = 4096  # characters, past which only a text's start is tokenized
_MOST_CHARACTERS = 1 << 18  # that are read, even if they hold few tokens, as one endless word does


class Tokenized(NamedTuple):
    """A text as an encoder reads it."""

    tokens: list[int]
    types: list[int]
    truncated: bool


class Slot(NamedTuple):
    source: int | None  # which text goes here; None for a token that the tokenizer adds
    token: int  # 0 for a text
    type: int


class Frame(NamedTuple):
    """Where a text, or a pair, stands among the tokens that the tokenizer adds."""

    slots: tuple[Slot, ...]

    @property
    def added(self) -> int:
        return sum(slot.source is None for slot in self.slots)

    @property
    def untyped(self) -> "Frame":
        return Frame(tuple(slot._replace(type=0) for slot in self.slots))

    def around(self, parts: Sequence[list[int]], truncated: bool = False) -> Tokenized:
        tokens: list[int] = []
        types: list[int] = []
        for source, token, kind in self.slots:
            run = [token] if source is None else parts[source]
            tokens += run
            types += [kind] * len(run)
        return Tokenized(tokens, types, truncated)


def frame_of(backend: Any, parts: int, needs_ends: bool = True) -> Frame:
    sample = backend.encode(*["a"] * parts)
    runs = groupby(map(Slot, sample.sequence_ids, sample.ids, sample.type_ids), lambda slot: slot.source)
    parted = (list(run) if source is None else [next(run)._replace(token=0)] for source, run in runs)
    frame = Frame(tuple(slot for run in parted for slot in run))
    if (needs_ends and not frame.added) or len(frame.slots) != frame.added + parts:
        raise ValueError("tokenizer.json does not put special tokens around a text, as an encoder's must")
    return frame


def _frames(backend: Any, config: EncoderConfig) -> list[Frame]:
    """Of a single text and, unless it embeds, of a pair."""
    if config.decoder:
        frames = [frame_of(backend, parts, needs_ends=False) for parts in ((1,) if config.embeds else (1, 2))]
    elif config.embeds:
        frames = [frame_of(backend, 1)]
    else:  # conversion has checked only the pair's, which starts as a single text's does
        pair = frame_of(backend, 2)
        frames = [Frame(pair.slots[: [slot.source for slot in pair.slots].index(0) + 2]), pair]
    return [frame.untyped for frame in frames] if config.no_types else frames


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each of a pair keeps. The longer is cut first, and has the odd token if both are."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class EncoderText:
    """Its `frame` is that of a pair, unless the encoder gives vectors."""

    def __init__(self, assets: TextAssets, config: EncoderConfig) -> None:
        self._backend = backend = Tokenizer(assets).backend
        if config.lower_case:
            from tokenizers import normalizers

            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        frames = _frames(backend, config)
        self._single, self.frame, self._max_tokens = frames[0], frames[-1], config.max_tokens
        self._room = config.max_tokens - self.frame.added
        if self._room < 1:
            raise ValueError(f"a maximum length of {config.max_tokens} tokens leaves no room for text")

    def singles(self, texts: list[str]) -> list[Tokenized]:
        room, around = self._max_tokens - self._single.added, self._single.around
        starts = zip(texts, self._starts(texts, room + 1), strict=True)
        return [around([ids[:room]], len(ids) > room or len(text) > _MOST_CHARACTERS) for text, ids in starts]

    def pairs(self, query: str, texts: list[str]) -> list[Tokenized]:
        (first,), results = self._starts([query], _MOST_CHARACTERS), []
        for text, second in zip(texts, self._starts(texts, max(len(first), self._room) + 1), strict=True):
            is_cut = len(first) + len(second) > self._room or max(len(query), len(text)) > _MOST_CHARACTERS
            ours, theirs = _shares(len(first), len(second), self._room)
            results.append(self.frame.around([first[:ours], second[:theirs]], is_cut))
        return results

    def prompt_tokens(self, prompt: str) -> int:
        """With those before it."""
        return len(self.singles([prompt])[0].tokens) - (self.frame.slots[-1].source is None) if prompt else 0

    def _starts(self, texts: list[str], count: int) -> list[list[int]]:
        """Each text's ids: the first `count` at least."""
        backend, texts = self._backend, [text[:_MOST_CHARACTERS] for text in texts]
        known = [first_tokens(backend, text, count) if len(text) > _LONG_TEXT else None for text in texts]
        others = [text for text, ids in zip(texts, known, strict=True) if ids is None]
        wholes = iter(backend.encode_batch_fast(others, add_special_tokens=False))
        return [next(wholes).ids if ids is None else ids for ids in known]

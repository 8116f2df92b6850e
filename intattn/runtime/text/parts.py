"""Splitting a chat's reply into thinking, the answer and tool calls. The pieces that it arrives in do not matter."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from ..tables.forms import Thinking
from .calls.reading import Calling, CallReader, Piece
from .calls.writing import Call
from .thinking import Thought


class ReplyLayout(NamedTuple):
    """What a reply may hold besides its answer."""

    thinking: Thinking | None = None
    calling: Calling | None = None


class Parts(NamedTuple):
    reasoning: str
    answer: str

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Parts":
        listed = list(pieces)
        return cls(*("".join(text for kind, text in listed if kind == name) for name in cls._fields))


class Splitter:
    def __init__(self, layout: ReplyLayout) -> None:
        self.thought = Thought(layout.thinking)
        self._pieces: list[Piece] = []
        self._reader = CallReader(layout.calling, self._pieces.append) if layout.calling else None

    @property
    def calls(self) -> list[Call]:
        return self._reader.calls if self._reader else []

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        """What is now certain, in order."""
        reasoning, answer = self.thought.push(text, is_last)
        self._pieces.append(Piece("reasoning", reasoning))
        if self._reader:
            self._reader.push(answer, is_last)
        else:
            self._pieces.append(Piece("answer", answer))
        pieces = [piece for piece in self._pieces if piece.text or piece.kind == "call_end"]
        self._pieces.clear()
        runs = groupby(pieces, lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

"""The text of a reply as its tokens arrive, cut at the first stop string of its answer."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..tables.forms import Thinking
from .stops import StopFinder, cut_at_stop
from .stream import TextStream, text_of
from .thinking import Thought
from .tokenizer import Tokenizer

_BARE_CALL = "{"


class Stops(NamedTuple):
    """Stop strings count after any thought, and before the calls that `call_start` opens."""

    strings: tuple[str, ...]
    thinking: Thinking | None = None
    call_start: str | None = None

    def cut(self, text: str) -> tuple[str, bool]:
        """The text before the earliest that counts, and whether there is one."""
        start = len(text) - len(Thought(self.thinking).push(text, is_last=True)[1])
        before, found = cut_at_stop(text[start:], self.strings)
        calls = self.calls_at(text[start:])
        return (text[: start + len(before)], True) if found and not 0 <= calls <= len(before) else (text, False)

    def calls_at(self, answer: str) -> int:
        """Where they start, or -1."""
        if self.call_start is None:
            return -1
        if answer.lstrip().startswith(_BARE_CALL):
            return answer.index(_BARE_CALL)
        return -1 if self.call_start == _BARE_CALL else answer.find(self.call_start)


class Reply:
    """With `prompt`, the text continues the prompt's; without, it opens a new one, which may drop a leading space."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Stops, prompt: Sequence[int] = (), *, verbatim: bool = False
    ) -> None:
        """`verbatim` keeps a leading space in any case, as a constraint has counted it."""
        self._verbatim = verbatim
        self._tokenizer = tokenizer
        self._stops = stops
        self._prompt = prompt
        self._thought = Thought(stops.thinking if stops.strings else None)
        self._finder = StopFinder(stops.strings)
        self._unsettled = ""
        self._answer: list[str] = []
        self._count = 0  # tokens seen
        self.pieces: list[str] = []  # what no later token can change

    @property
    def stopped(self) -> bool:
        return self._finder.found

    def follow(self, tokens: list[int]) -> None:
        """Catches up with a list that only grows."""
        while self._count < len(tokens) and not self.stopped:
            if settled := self._settled(self._stream.push(tokens[self._count])):
                self.pieces.append(settled)
            self._count += 1

    def final(self, spoken: list[int]) -> tuple[str, bool]:
        """The whole text of the finished tokens, cut at the earliest stop string, and whether there was one."""
        return self._stops.cut(text_of(self._tokenizer.backend, spoken, self._continued))

    def _settled(self, piece: str) -> str:
        text, answer = self._unsettled + piece, self._thought.push(piece)[1]
        self._answer.append(answer)
        self._finder.push(answer)
        if self.stopped and not self._stops._replace(thinking=None).cut("".join(self._answer))[1]:
            self._finder = StopFinder(())  # the calls have begun
        held = len(text) if self._thought.state == "start" else len(self._finder.held)
        self._unsettled = text[len(text) - held :]
        return text[: len(text) - held]

    @cached_property
    def _continued(self) -> Sequence[int]:
        """An empty text is no text to continue, even if it has a BOS."""
        if self._verbatim:
            return self._tokenizer.backend.encode("a", add_special_tokens=False).ids
        return () if tuple(self._prompt) == self._tokenizer.opening_tokens else self._prompt

    @cached_property
    def _stream(self) -> TextStream:
        return TextStream(self._tokenizer.backend, self._continued)

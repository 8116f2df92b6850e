"""The text of a reply as its tokens arrive, cut at the first stop string."""

from collections.abc import Sequence
from functools import cached_property

from .stops import StopFinder, cut_at_stop
from .stream import TextStream, text_of
from .tokenizer import Tokenizer


class Reply:
    """With `prompt`, the text continues the prompt's; without, it opens a new one, which may drop a leading space."""

    def __init__(
        self, tokenizer: Tokenizer, stops: tuple[str, ...], prompt: Sequence[int] = (), *, verbatim: bool = False
    ) -> None:
        """`verbatim` keeps a leading space in any case, as a constraint has counted it."""
        self._verbatim = verbatim
        self._tokenizer = tokenizer
        self._stops = stops
        self._prompt = prompt
        self._finder = StopFinder(stops)
        self._count = 0  # tokens seen
        self.pieces: list[str] = []  # what no later token can change

    @property
    def stopped(self) -> bool:
        return self._finder.found

    def follow(self, tokens: list[int]) -> None:
        """Catches up with a list that only grows."""
        while self._count < len(tokens) and not self.stopped:
            if settled := self._finder.push(self._stream.push(tokens[self._count])):
                self.pieces.append(settled)
            self._count += 1

    def final(self, spoken: list[int]) -> tuple[str, bool]:
        """The whole text of the finished tokens, cut at the earliest stop string, and whether there was one."""
        return cut_at_stop(text_of(self._tokenizer.backend, spoken, self._continued), self._stops)

    @cached_property
    def _continued(self) -> Sequence[int]:
        """An empty text is no text to continue, even if it has a BOS."""
        if self._verbatim:
            return self._tokenizer.backend.encode("a", add_special_tokens=False).ids
        return () if tuple(self._prompt) == self._tokenizer.opening_tokens else self._prompt

    @cached_property
    def _stream(self) -> TextStream:
        return TextStream(self._tokenizer.backend, self._continued)

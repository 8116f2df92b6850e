"""Reading a text that arrives in pieces. Each reader is a generator, which yields until enough of the text is there."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reads = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what it began like."""


@lru_cache
def _before(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[^{''.join(re.escape(marker[0]) for marker in markers)}]*" if markers else "(?s:.*)")


class Cursor:
    def __init__(self) -> None:
        self.text, self.at, self.has_ended = "", 0, False

    def sees(self, literals: Sequence[str]) -> Reads[str]:
        """The first of them that comes next, or an empty string."""
        for literal in literals:
            while not self.has_ended and len(ahead := self.text[self.at : self.at + len(literal)]) < len(literal):
                if not literal.startswith(ahead):
                    break
                yield
            if self.text.startswith(literal, self.at):
                return literal
        return ""

    def takes(self, *literals: str) -> Reads[str]:
        found = yield from self.sees(literals)
        self.at += len(found)
        return found

    def expect(self, form: str) -> Reads[None]:
        """Its words, each after any white space."""
        for word in form.split():
            yield from self.skip_space()
            if not (yield from self.takes(word)):
                raise MalformedError

    def run(self, pattern: re.Pattern[str], give: Callable[[str], object] = len) -> Reads[str]:
        """Takes all that a repeated class of characters matches, and gives it on the way."""
        start = self.at
        while True:
            found = pattern.match(self.text, self.at)
            assert found is not None
            self.at = found.end()
            give(found[0])
            if self.has_ended or self.at < len(self.text):
                return self.text[start : self.at]
            yield

    def skip_space(self) -> Reads[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], give: Callable[[str], object]) -> Reads[str]:
        """Gives the text before the first marker. Returns that marker, or an empty string at the text's end."""
        while True:
            yield from self.run(_before(markers), give)
            if (found := (yield from self.sees(markers))) or self.at == len(self.text):
                return found
            self.at += 1
            give(self.text[self.at - 1])

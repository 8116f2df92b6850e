"""Where a reply's thought ends. Its parts, its stop strings, its masks and its log-probabilities all follow this."""

from typing import Literal

from ..tables.forms import Thinking
from .stops import StopFinder


class Thought:
    """Follows a reply as it arrives. White space around a thought belongs to neither part."""

    def __init__(self, thinking: Thinking | None) -> None:
        self._start, self._end = thinking or ("", "")
        self.state: Literal["start", "thinking", "after", "answer"]
        self.state = "start" if self._start else "thinking" if self._end else "answer"
        self.has_thought = self.state == "thinking"
        self.held = ""  # what may be the start of a tag
        self._finder = StopFinder((self._end,))
        self._space: str | None = None  # at the thought's end so far; None before its first word

    def push(self, piece: str, is_last: bool = False) -> tuple[str, str]:
        """What is now certain of the thought, and of the answer."""
        reasoning = ""
        if self.state == "start":
            piece = self._at_start(piece, is_last)
        if self.state == "thinking":
            reasoning, piece = self._in_thought(piece, is_last)
        if self.state == "after" and (piece := piece.lstrip()):
            self.state = "answer"
        return reasoning, piece

    def _at_start(self, piece: str, is_last: bool) -> str:
        text, self.held = self.held + piece, ""
        if text.lstrip().startswith(self._start):
            self.state, self.has_thought = "thinking", True
            return text.lstrip().removeprefix(self._start)
        if is_last or not self._start.startswith(text.lstrip()):
            self.state = "answer"
            return text
        self.held = text
        return ""

    def _in_thought(self, piece: str, is_last: bool) -> tuple[str, str]:
        text, rest = self._finder.push(piece), ""
        self.held = (self.held + piece)[len(text) :]
        if self._finder.found:
            self.state, rest, self.held = "after", self.held.removeprefix(self._end), ""
        elif is_last:
            text += self.held
        text = text.lstrip() if self._space is None else self._space + text
        certain = text.rstrip()
        self._space = text[len(certain) :] if text or self._space is not None else None
        return certain, rest


def as_ascii(data: bytes) -> str:
    """A token's bytes for a `Thought`, a character each. Its tags are ASCII."""
    return data.decode("ascii", "replace")


def is_left_open(thinking: Thinking, text: str) -> bool:
    return text.rfind(thinking.start) > text.rfind(thinking.end)

"""Splitting a chat's reply into thinking, the answer and tool calls. The pieces that it arrives in do not matter."""

from collections.abc import Collection
from typing import NamedTuple

from .call_forms import LLAMA, PYTHON_TAG, Call, CallForm, read_calls
from .stops import StopFinder

THINK, END_THINK = "<think>", "</think>"


class ReplyLayout(NamedTuple):
    """What a reply may hold besides its answer."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thinking already
    form: CallForm | None = None
    tools: Collection[str] = ()
    bare_calls: bool = False  # an answer that starts with a call's JSON is a call, even without the form's opening


class Parts(NamedTuple):
    reasoning: str
    answer: str


class _Until:
    """Text up to a marker, less the white space before the marker."""

    def __init__(self, marker: str) -> None:
        self._marker, self._finder = marker, StopFinder((marker,))
        self._unsettled = ""
        self.space = ""  # held back

    def push(self, piece: str) -> tuple[str, str | None]:
        """What is now certain; and once the marker has come, the text from it on."""
        settled = self._finder.push(piece)
        self._unsettled = (self._unsettled + piece)[len(settled) :]
        certain = settled.rstrip()
        if certain:
            certain, self.space = self.space + certain, settled[len(certain) :]
        else:
            self.space += settled
        return certain, self._unsettled if self._finder.found else None

    def held(self) -> str:
        return self.space + self._unsettled


class Splitter:
    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._state = "thinking" if layout.is_thinking else "start" if layout.may_think else "answer start"
        self._held = ""  # while it is not known what the text is
        self._strips = self.has_thought = layout.is_thinking
        self._thinking = _Until(END_THINK)
        self._answer = _Until(layout.form.opening) if layout.form and layout.form.opening else None
        self.calls: list[Call] = []  # once it has finished
        self._has_answered = False

    def push(self, piece: str) -> Parts:
        reasoning = ""
        if self._state == "start":
            piece = self._at_start(piece)
        if self._state == "thinking":
            reasoning, rest = self._thinking.push(self._stripped(piece))
            if rest is None:
                return Parts(reasoning, "")
            self._state, self._strips, piece = "answer start", True, rest.removeprefix(END_THINK)
        if self._state == "answer start" and (piece := self._stripped(piece)):
            piece = self._at_answer_start(piece)
        if self._state == "calls":
            self._held += piece
            piece = ""
        elif self._state == "answer" and self._answer:
            piece, rest = self._answer.push(piece)
            if rest is not None:
                self._state, self._held = "calls", self._answer.held()
        self._has_answered |= bool(piece)
        return Parts(reasoning, piece)

    def finish(self, piece: str = "") -> Parts:
        """The last piece, with all that was held back. Text that only looked like calls is part of the answer."""
        reasoning, answer = self.push(piece)
        if self._state == "thinking":
            return Parts(reasoning + self._thinking.held().rstrip(), "")
        held = self._answer.held() if self._state == "answer" and self._answer else self._held
        if self._state == "calls":
            self.calls, held = read_calls(held, self._layout.tools)
            held = f"\n{held}" if self.calls and held and self._has_answered else held
        return Parts(reasoning, answer + held)

    def _stripped(self, piece: str) -> str:
        piece = piece.lstrip() if self._strips else piece
        self._strips &= not piece
        return piece

    def _opens_with(self, piece: str, markers: tuple[str, ...]) -> tuple[bool | None, str]:
        """None until the text shows whether it does; and then all of the text."""
        self._held += piece
        start = self._held.lstrip()
        opens = start.startswith(markers)
        if not opens and any(marker.startswith(start) for marker in markers):
            return None, ""
        text, self._held = self._held, ""
        return opens, text

    def _at_start(self, piece: str) -> str:
        opens, text = self._opens_with(piece, (THINK,))
        if opens is not None:
            self._state = "thinking" if opens else "answer start"
            self._strips = self.has_thought = opens
        return text.lstrip().removeprefix(THINK) if opens else text

    def _at_answer_start(self, piece: str) -> str:
        markers = ("{", PYTHON_TAG) if self._layout.form == LLAMA else ("{",) if self._layout.bare_calls else ()
        opens, text = self._opens_with(piece, markers)
        if opens is not None:
            self._state = "calls" if opens else "answer"
        return text

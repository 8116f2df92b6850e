"""The masks of one reply: its thought is free up to its budget, and what follows is held to the constraint."""

import time
from concurrent.futures import Executor, Future, wait
from functools import lru_cache
from typing import Protocol

from ..engine.memory import is_nearly_full
from ..text.thinking import Thought, as_ascii
from ..text.vocabulary import Vocabulary
from .constraint import Compiler
from .settings import Settings
from .tightening import TAIL_BYTES, tightened

Choices = tuple[bytes, list[int]]  # a mask, and the tokens that are certain to come next

_SLOW_SECONDS = 0.001
_MOST_LINE_BREAKS = 2  # tokens of them, between a thought and an answer that may not start with one


class MaskSource(Protocol):
    masks: list[bytes]  # one for each token so far: bit t % 8 of byte t // 8 allows token t
    first_tightened: int | None  # the index of the first that tightening.py has changed

    def next_mask(self) -> bytes: ...
    def consume(self, token: int) -> None: ...


class Guide:
    def __init__(
        self,
        compiler: Compiler,
        settings: Settings,
        label: str | None = None,
        *,
        is_proven: bool = False,
        tightens: bool = True,
    ) -> None:
        """The arguments are those of `Compiler.constraint`. Receipts of before version 3 had no tightening."""
        self._vocabulary, self._settings = compiler.vocabulary, settings
        self._constraint = compiler.constraint(settings, label, is_proven=is_proven) if settings.constraint else None
        self._tightens = tightens and (settings.schema is not None or "%json" in (settings.grammar or ""))
        self._has_exclusive_bound = '"exclusiveM' in (settings.schema or settings.grammar or "")
        self._thought = Thought(settings.thinking)
        self._opening = self._vocabulary.tag_tokens(settings.think_start) if settings.think_start else []
        self._closing: list[int] = []  # what is left of the tag that ends the thought, once the budget is spent
        self._held = 0  # the bits of the constraint's own mask, until the answer starts
        self._has_begun = self._has_left = False  # the texts that the constraint allows
        self._line_breaks, self._tail = 0, b""
        self._next: Future[Choices] | None = None
        self._helper: Executor | None = None
        self._distinct: dict[bytes, bytes] = {}  # so that equal masks are held once
        self.masks: list[bytes] = []
        self.first_tightened: int | None = None

    @property
    def bytes_held(self) -> int:
        return len(self._distinct) * self._vocabulary.size // 8

    def work_on(self, helper: Executor | None) -> None:
        """With a thread of its own, a slow mask holds up no batch mate. The masks stay the same."""
        self._helper = helper

    def is_ready(self, seconds: float = 0) -> bool:
        """Whether the next mask is there within that time. Without a helper it always is."""
        return self._helper is None or self._upcoming().done() or bool(wait([self._upcoming()], seconds).done)

    def next_mask(self) -> bytes:
        mask = self._upcoming().result()[0]
        self.masks.append(self._distinct.setdefault(mask, mask))
        return self.masks[-1]

    def forced(self) -> list[int]:
        """Tokens that are certain to come next."""
        return [] if self._upcoming().exception() else self._upcoming().result()[1]

    def consume(self, token: int) -> None:
        """A fault shows in the next mask, with a helper or without."""
        self._next = self._begin(token)

    def close(self) -> None:
        """Once the reply has ended. Its masks stay."""
        if self._next:
            self._next.cancel()
        self._helper = self._next = None
        if self._constraint:
            self._constraint.release()

    def _upcoming(self) -> Future[Choices]:
        self._next = self._next or self._begin(None)
        return self._next

    def _begin(self, token: int | None) -> Future[Choices]:
        if self._helper:
            return self._helper.submit(self._watched_choices_after, token)
        choices: Future[Choices] = Future()
        try:
            choices.set_result(self._choices_after(token))
        except (MemoryError, ValueError) as error:
            choices.set_exception(error)
        return choices

    def _watched_choices_after(self, token: int | None) -> Choices:
        """A slow mask has grown its lexer, by up to hundreds of megabytes. llguidance aborts if there are none."""
        start = time.perf_counter()
        choices = self._choices_after(token)
        if time.perf_counter() - start > _SLOW_SECONDS and is_nearly_full():
            raise MemoryError("the constraint's states have filled it")
        return choices

    def _choices_after(self, token: int | None) -> Choices:
        if token is not None:
            self._follow(token)
        state, size = self._thought.state, self._vocabulary.size
        if state == "thinking":
            return self._in_thought()
        if self._constraint is None:
            return _as_mask((1 << size) - 1, size), []
        mask, forced = (b"", []) if self._has_left else self._constraint.next_choices()
        if (
            self._tightens
            and mask
            and (narrower := tightened(mask, self._tail, self._vocabulary, self._has_exclusive_bound)) != mask
        ):
            mask, forced = narrower, []
            self.first_tightened = len(self.masks) if self.first_tightened is None else self.first_tightened
        if state == "answer":
            return mask, forced
        self._held = int.from_bytes(mask, "little")
        return _as_mask(self._held | _bits(self._before_answer()), size), []

    def _before_answer(self) -> list[int]:
        """The tokens that may come besides the constraint's."""
        if self._thought.state == "start":
            return self._opening[:1]
        breaks = () if self._has_begun or self._line_breaks == _MOST_LINE_BREAKS else (b"\n", b"\n\n")
        return [token for token in map(self._vocabulary.token_of, breaks) if token is not None]

    def _in_thought(self) -> Choices:
        settings, size = self._settings, self._vocabulary.size
        assert settings.think_end is not None
        if not self._closing and 0 < settings.thinking_budget <= len(self.masks):
            begun = self._thought.held  # models are trained on a tag that starts a line, and else may start over
            self._closing = self._vocabulary.spell("" if begun else "\n") + self._vocabulary.tag_tokens(
                settings.think_end.removeprefix(begun)
            )
        if self._closing:
            return _as_mask(1 << self._closing[0], size), self._closing[:]
        barred = 0
        if self._constraint:  # the reply may neither end here, nor slip into its answer
            barred = _bits(settings.stop_tokens) | _overshooting(
                self._vocabulary, settings.think_end, self._thought.held
            )
        return _as_mask((1 << size) - 1 & ~barred, size), []

    def _follow(self, token: int) -> None:
        before, data = self._thought.state, self._vocabulary.bytes_of(token)
        self._thought.push(as_ascii(data))
        del self._closing[:1]
        self._opening = self._opening[1:] if self._opening[:1] == [token] else self._opening if data.isspace() else []
        if self._constraint is None or before == "thinking":
            return
        if before == "start" and self._thought.has_thought:
            if self._has_begun:  # what it took for the answer's start was the tag's
                self._constraint.release()
            self._has_begun = self._has_left = False
            self._tail = b""
        elif before == "answer" or self._held >> token & 1:
            self._constraint.consume(token)
            self._has_begun, self._tail = True, (self._tail + data)[-TAIL_BYTES:]
        elif before == "start":
            self._has_left = True
        else:
            self._line_breaks += 1


def _bits(tokens: list[int] | tuple[int, ...]) -> int:
    return sum(1 << token for token in set(tokens))


def _as_mask(bits: int, vocab: int) -> bytes:
    return bits.to_bytes(-(-vocab // 8), "little")


@lru_cache(64)
def _overshooting(vocabulary: Vocabulary, tag: str, begun: str) -> int:
    """The tokens that would complete a tag and go on with more than white space."""
    start, whole = begun.encode(), tag.encode()
    return _bits([token for token, data in enumerate(vocabulary.table) if (start + data).partition(whole)[2].strip()])

"""One request's share of the engine: its pages, and the tokens that it has yet to feed."""

from abc import ABC, abstractmethod

import numpy as np

from ...backend import Array
from ..engine.past import Keeping, Past, Tokens, last_boundary
from ..engine.prefixes import turn_mark
from ..engine.runner import Addition, Pass, Runner
from .sequence import KEEPING, SequenceState
from .shares import Party

_RESERVED_TOKENS = 256  # of a reply; reserving them keeps batch mates' pages from interleaving


class Job(ABC):
    def __init__(
        self, runner: Runner, tokens: Tokens, sequence: SequenceState | None, party: Party, prefix_cache: bool
    ) -> None:
        self._runner, self._tokens, self._sequence, self.party = runner, tokens, sequence, party
        # A sequence may come from a blob, whose pages no other request should trust.
        self._cache = party.cache if prefix_cache and sequence is None else None
        self.cached_tokens: int | None = None  # that it did not have to compute, once it has started
        self.past: Past | None = None  # it holds pages only while it runs
        spares = KEEPING.spares if sequence else int(prefix_cache)
        self._keeping = Keeping(spares, (turn_mark(len(tokens)),) if spares else ())
        self.error: Exception | None = None

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @property
    def is_ahead(self) -> bool:
        """Whether it can take a step with no pass."""
        return False

    @property
    def fed(self) -> int:
        return self.past.length if self.past else 0

    @property
    def unfed(self) -> int:
        return len(self._tokens) - self.fed

    def is_ready(self, seconds: float = 0) -> bool:
        """Whether, within that time, a pass could serve it with no wait for another thread."""
        return True

    def shared_with(self, other: "Job") -> int:
        """How many of its tokens the other could leave for it in the prefix cache."""
        if self._cache is None or self._cache != other._cache:
            return 0
        return last_boundary(_common_length(self._tokens[: self._first_wanted()], other._tokens))

    def keep_for_others(self, length: int) -> None:
        """Layers that forget then leave a snapshot there."""
        self._keeping = self._keeping._replace(marks=(self._keeping.marks[0], length))

    def next_tokens(self, room: int, *, frugal: bool = False) -> Addition:
        """Up to `room` tokens to feed, and the past that they follow, with pages for them.

        A `frugal` job takes no spare pages, and may take a draft's memory.
        """
        if frugal and self.past is not None:
            self.past = self.past.cut(self.past.length)
        past = self._start(frugal) if self.past is None else self.past
        tokens = self._tokens[past.length : past.length + room]
        self.past = self._runner.prepare(past, past.length + len(tokens), insist=frugal)
        return Addition(self.past, tokens, self._keeping)

    def could_fit(self) -> bool:
        """Whether the budget would hold its tokens if it ran alone."""
        return len(self._tokens) <= self._runner.most_tokens

    def set_aside(self) -> None:
        """Frees its pages. It starts again from its tokens, which give the same caches."""
        self.remember()
        self.past = None

    def reads_inner_rows(self, end: int) -> bool:
        """Whether it wants the logits of more than the last row, of a pass that ends after that many tokens."""
        return False

    def rows_to_choose_from(self, past: Past) -> int:
        """How many of the last rows, of the pass that ends on that past, choose a token."""
        return 0

    @abstractmethod
    def land(self, past: Past, logits: Array, current: Pass, end: int) -> None:
        """Takes in a finished pass, in which its rows come just before `end`, and the logits to choose from."""

    def give(self) -> None:  # noqa: B027 (only a reply has tokens to give)
        """Ends a step."""

    def stop_speculating(self) -> None:  # noqa: B027 (only a reply speculates)
        """Guesses no more tokens."""

    def drop_draft_pages(self) -> bool:
        """Stops following a draft model, and says whether it did."""
        return False

    def cancel(self) -> None:
        self.remember()
        self._end("cancelled")

    def fail(self, error: Exception) -> None:
        self.error = error.with_traceback(None)  # whose frames hold pages
        self._end("error")

    @abstractmethod
    def _end(self, ending: str) -> None: ...

    @abstractmethod
    def _first_wanted(self) -> int:
        """The position of the first token whose logits it has yet to see."""

    def _tokens_to_come(self) -> int:
        return 0

    def _start(self, frugal: bool) -> Past:
        """Takes over what is known of the tokens whose logits it does not want."""
        runner, skippable, past = self._runner, self._tokens[: self._first_wanted()], Past()
        if self._sequence is not None:
            known = self._sequence.past
            past = known.share(_common_length(known.tokens, skippable))
        elif self._cache:
            with runner.lock:
                past, branch = runner.pages.recall(self._cache, skippable)
            if branch > past.length:
                self.keep_for_others(branch)
        spare = 0 if frugal or not self.could_fit() else min(self._tokens_to_come(), _RESERVED_TOKENS)
        past = runner.reserve(past, len(self._tokens) + spare, insist=frugal)
        self.cached_tokens = past.length if self.cached_tokens is None else self.cached_tokens
        return past

    def _settled_past(self, past: Past) -> Past:
        return past

    def remember(self) -> None:
        if self._cache and self.past is not None:
            with self._runner.lock:
                self._runner.pages.remember(self._cache, self._settled_past(self.past))


def _common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    return int(np.flatnonzero(np.not_equal(one[:length], other[:length])).min(initial=length))

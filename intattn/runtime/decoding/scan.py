"""The job of reading the logits of given tokens, to score them or to check a receipt."""

from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from ...backend import Array
from ..engine.past import Past, Tokens
from ..engine.runner import Pass, Runner
from .generation import Scored
from .job import Job
from .scores import Scores
from .sequence import SequenceState
from .shares import Party

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Reader(Protocol[T_co]):
    """Of the logits that lead to each of `tokens[first:]`. It may raise ValueError."""

    tokens: Tokens
    first: int

    def take(self, logits: Array) -> None: ...
    def finish(self) -> T_co: ...


class Scorer:
    def __init__(self, tokens: Tokens, first: int, scores: Scores) -> None:
        self.tokens, self.first, self._scores = tokens, first, scores
        self._is_greedy = True

    def take(self, logits: Array) -> None:
        token = self.tokens[self.first + len(self._scores.logprobs)]
        self._is_greedy &= bool(logits[token] == logits.max())
        self._scores.add(logits, token)

    def finish(self) -> Scored:
        scores = self._scores
        return Scored(self.tokens[self.first :].tolist(), scores.logprobs, self._is_greedy, scores.candidates)


class Scan(Job, Generic[T]):
    def __init__(
        self, runner: Runner, reader: Reader[T], sequence: SequenceState | None, party: Party, prefix_cache: bool
    ) -> None:
        super().__init__(runner, reader.tokens[:-1], sequence, party, prefix_cache)
        self._reader, self._wanted, self._has_ended = reader, reader.first - 1, False
        self.result: T | None = None

    @property
    def is_done(self) -> bool:
        return self._has_ended

    def reads_inner_rows(self, end: int) -> bool:
        return self._wanted < end - 1

    def land(self, past: Past, logits: Array, current: Pass, end: int) -> None:
        if not self.is_done:
            self.past = past
            self.read(current.logit_rows(end - max(past.length - self._wanted, 0), end))

    def read(self, rows: Iterable[Array]) -> None:
        """Takes the next rows that it wants, and ends with the last."""
        try:
            for row in rows:
                self._reader.take(row)
                self._wanted += 1
            if self._wanted == len(self._tokens):
                self.result = self._reader.finish()
                self.cancel()
        except (MemoryError, ValueError) as error:
            self.fail(error)
        except BaseException:  # the reader may be between two states
            self._end("cancelled")
            raise

    def _first_wanted(self) -> int:
        return self._wanted

    def _end(self, ending: str) -> None:
        self.past, self._has_ended = None, True

"""What a caller holds of a request in a batch."""

from typing import Generic, TypeVar

from ..text.calls.reading import Piece
from ..text.parts import Parts, ReplyLayout, Splitter
from .generation import Candidate, Generation
from .reply_job import Drafts, ReplyJob
from .request import Request
from .scan import Scan
from .scheduler import Scheduler

T = TypeVar("T")


class Stream:
    """A request under way. Iterating runs its batch, and gives pieces that join to `result.text`."""

    def __init__(self, job: ReplyJob, scheduler: Scheduler) -> None:
        self._job, self._scheduler = job, scheduler
        scheduler.add(job)
        self._pieces_given = self._characters_given = self._scores_given = 0
        self._splitter: Splitter | None = Splitter(job.transcript.request.layout or ReplyLayout())

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (piece := self.read()):
            if self.result is not None:
                raise self.error or StopIteration
            self._scheduler.step()
        return piece

    @property
    def tokens(self) -> list[int]:
        """Those chosen so far."""
        return list(self._job.transcript.tokens)

    @property
    def result(self) -> Generation | None:
        """None until the request ends."""
        return self._job.transcript.result

    @property
    def error(self) -> Exception | None:
        """What ended the request, if its finish reason is "error"."""
        return self._job.error

    @property
    def drafts(self) -> Drafts:
        """How many have been checked, and how many of those were right. Unlike any result, this varies by run."""
        return self._job.drafts

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's came from the prefix cache or the sequence, once it has started. This varies too."""
        return self._job.cached_tokens or 0

    @property
    def request(self) -> Request:
        """For this package's server."""
        return self._job.transcript.request

    @property
    def held(self) -> tuple[int, int]:
        """For this package's server: its tokens so far, and the bytes of their masks."""
        return len(self._job.transcript.tokens), self._job.mask_bytes

    def read(self) -> str:
        """The text that has arrived since the last piece, which may be none. This does not run the model."""
        if self.result is None:
            pieces = self._job.transcript.settled_pieces()
            text = "".join(pieces[self._pieces_given :])
            self._pieces_given = len(pieces)
        else:
            text = self.result.text[self._characters_given :]
        self._characters_given += len(text)
        return text

    def read_parts(self) -> Parts:
        """`read`, split into what joins to the result's `reasoning` and to its `answer`. Use only one of the two."""
        return Parts.of(self.read_pieces())

    def read_pieces(self) -> list[Piece]:
        """As `read_parts`, but in order and with the calls as they are written. Each is a kind and its text."""
        splitter, is_last = self._splitter, self.result is not None
        self._splitter = None if is_last else splitter
        return splitter.push(self.read(), is_last) if splitter else []

    def read_logprobs(self) -> list[tuple[int, float, list[Candidate]]]:
        """Each token since the last call, with its log-probability and the likeliest tokens, if they were asked for."""
        tokens, scores = self._job.transcript.tokens, self._job.transcript.scores
        if scores is None:
            return []
        new, self._scores_given = range(self._scores_given, len(tokens)), len(tokens)
        return [(tokens[n], scores.logprobs[n], scores.candidates[n] if scores.candidates else []) for n in new]

    def wait(self) -> Generation:
        """Runs the batch until this request ends, and raises its error if it has one."""
        while (result := self.result) is None:
            self._scheduler.step()
        if self.error:
            raise self.error
        return result

    def cancel(self) -> None:
        """Leaves the batch. `result` then holds what there is so far."""
        self._job.cancel()
        self._scheduler.leave(self._job)

    def abandon(self) -> None:
        """For this package's server: as `cancel`, with no result."""
        self._job.abandon()
        self._scheduler.leave(self._job)


class Pending(Generic[T]):
    """A score or a check under way."""

    def __init__(self, job: Scan[T], scheduler: Scheduler) -> None:
        self._job, self._scheduler = job, scheduler
        scheduler.add(job)

    @property
    def result(self) -> T | None:
        """None until it ends, and if it fails or is cancelled."""
        return self._job.result

    @property
    def error(self) -> Exception | None:
        return self._job.error

    @property
    def cached_tokens(self) -> int:
        return self._job.cached_tokens or 0

    def wait(self) -> T:
        """Runs the batch until this ends, and raises its error if it has one."""
        while not self._job.is_done:
            self._scheduler.step()
        if self._job.result is None:
            raise self.error or ValueError("it was cancelled")
        return self._job.result

    def cancel(self) -> None:
        self._job.cancel()
        self._scheduler.leave(self._job)

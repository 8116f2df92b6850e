"""What a caller holds of a request in a batch."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..text.parts import Parts, ReplyLayout, Splitter
from .generation import Candidate, Generation
from .job import Job
from .reply_job import Drafts, ReplyJob
from .scan import Scan

T = TypeVar("T")


class Stream:
    """A request under way. Iterating runs its batch, and gives pieces that join to `result.text`."""

    def __init__(self, job: ReplyJob, step: Callable[[], None], leave_queue: Callable[[Job], None]) -> None:
        self._job, self._step, self._leave_queue = job, step, leave_queue
        self._pieces_given = self._characters_given = self._scores_given = 0
        self._splitter: Splitter | None = Splitter(job.transcript.request.layout or ReplyLayout())

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (piece := self.read()):
            if self.result is not None:
                raise self.error or StopIteration
            self._step()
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
        if self._splitter is None:
            return Parts("", "")
        if self.result is None:
            return self._splitter.push(self.read())
        splitter, self._splitter = self._splitter, None
        return splitter.finish(self.read())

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
            self._step()
        if self.error:
            raise self.error
        return result

    def cancel(self) -> None:
        """Leaves the batch. `result` then holds what there is so far."""
        self._job.cancel()
        self._leave_queue(self._job)


class Pending(Generic[T]):
    """A score or a check under way."""

    def __init__(self, job: Scan[T], step: Callable[[], None], leave_queue: Callable[[Job], None]) -> None:
        self._job, self._step, self._leave_queue = job, step, leave_queue

    @property
    def result(self) -> T | None:
        """None until it ends, and if it fails or is cancelled."""
        return self._job.result

    @property
    def error(self) -> Exception | None:
        return self._job.error

    def wait(self) -> T:
        """Runs the batch until this ends, and raises its error if it has one."""
        while not self._job.is_done:
            self._step()
        if self._job.result is None:
            raise self.error or ValueError("it was cancelled")
        return self._job.result

    def cancel(self) -> None:
        self._job.cancel()
        self._leave_queue(self._job)

"""Generating for many requests at once. A single request is a batch of one."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ...checks import integer
from ..engine.runner import Pass
from .generation import Generation
from .job import Job
from .request import Intake, Request
from .sequence import Sequence, checked_layers, checked_state
from .transcript import Transcript

MAX_BATCH_SIZE = 128


class Batch:
    """Requests that share each pass over the weights; none changes another's result. For one thread at a time."""

    def __init__(self, intake: Intake, size: int) -> None:
        self._intake, self._size = intake, integer(size, "size", 1, MAX_BATCH_SIZE)
        self._waiting: deque[Job] = deque()  # may hold cancelled jobs, until their turn
        self._still_waiting: set[Job] = set()  # the others
        self._running: list[Job] = []
        self._under_way: tuple[Pass, list[Job]] | None = None

    def __len__(self) -> int:
        """The requests that have not finished."""
        running = sum(not job.is_done and job not in self._still_waiting for job in self._running)
        return running + len(self._still_waiting)

    def __bool__(self) -> bool:
        return len(self) > 0

    def add(
        self,
        prompt: Any,
        *,
        logprobs: bool = False,
        prefix_cache: bool = True,
        sequence: Sequence | None = None,
        **settings: Any,
    ) -> "Stream":
        """A request joins at the next step that has room. The arguments are those of `Model.generate`."""
        return self._queue(self._intake.from_prompt(prompt, settings), logprobs, prefix_cache, sequence)

    def add_chat(
        self,
        messages: Any,
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_last: bool = False,
        control_tokens: bool = False,
        logprobs: bool = False,
        prefix_cache: bool = True,
        sequence: Sequence | None = None,
        **settings: Any,
    ) -> "Stream":
        """`add`, with the arguments of `Model.chat`."""
        options = {"template_args": template_args, "continue_last": continue_last, "control_tokens": control_tokens}
        return self._queue(self._intake.from_messages(messages, options, settings), logprobs, prefix_cache, sequence)

    def step(self, layers: int | None = None) -> None:
        """One pass: a token for each running request, or a chunk of its prompt. Or only that many layers of it."""
        layers = checked_layers(layers)
        work, self._under_way = self._under_way or self._plan(), None  # so that an interrupted pass starts over
        if work is None:
            return
        current, jobs = work
        last_rows = {}  # of the jobs that it feeds to their end
        for job, past, end in zip(jobs, current.pasts, current.ends, strict=True):
            if job.is_fed(past):
                last_rows[job] = end - 1
        try:
            current.run(layers)
            if current.layers_left:
                self._under_way = work
                return
            logits = dict(zip(last_rows, current.logits(list(last_rows.values())), strict=True)) if last_rows else {}
        except MemoryError as error:  # the deepest needs the most, and the others go on without it
            deepest = max(range(len(jobs)), key=lambda index: current.pasts[index].length)
            jobs[deepest].fail(error)
            return
        for job, past in zip(jobs, current.pasts, strict=True):
            job.land(past, logits.get(job))

    def _queue(self, request: Request, logprobs: bool, prefix_cache: bool, sequence: Sequence | None) -> "Stream":
        runner = self._intake.runner
        state = None if sequence is None else checked_state(sequence, runner)
        job = Job(runner, Transcript(self._intake, request, logprobs), state, prefix_cache)
        if not job.is_done:
            self._waiting.append(job)
            self._still_waiting.add(job)
        return Stream(job, self.step, self._still_waiting.discard)

    def _admit(self) -> None:
        self._running = [job for job in self._running if not job.is_done]
        while self._waiting and len(self._running) < self._size:
            job = self._waiting[0]
            if not job.is_done and job not in self._running:
                self._running.append(job)
            self._still_waiting.discard(job)
            self._waiting.popleft()  # only now, so that an interrupt cannot lose it

    def _plan(self) -> tuple[Pass, list[Job]] | None:
        """Prompts are served in order, so the jobs that decode come first, and prompts get the rest of the chunk."""
        self._admit()
        jobs: list[Job] = []
        additions, room = [], self._intake.runner.chunk_tokens
        for job in self._running:
            if not room or (job.crowded_out and jobs):
                break
            try:
                past, tokens = job.next_tokens(room)
            except MemoryError as error:
                if jobs and job.past is None:  # it may fit once those before it have ended
                    job.crowded_out = True
                    break
                job.fail(error)
                continue
            jobs.append(job)
            additions.append((past, tokens))
            room -= len(tokens)
        return (Pass(self._intake.runner, additions, ends_only=True), jobs) if jobs else None


class Stream:
    """A request under way. Iterating runs its batch, and gives pieces that join to `result.text`."""

    def __init__(self, job: Job, step: Callable[[], None], leave_queue: Callable[[Job], None]) -> None:
        self._job, self._step, self._leave_queue = job, step, leave_queue
        self._pieces_given = self._characters_given = 0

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
    def error(self) -> MemoryError | None:
        """What ended the request, if its finish reason is "error"."""
        return self._job.error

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

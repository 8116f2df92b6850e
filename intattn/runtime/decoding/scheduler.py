"""Generating for many requests at once. A single request is a batch of one."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ...checks import integer
from ..engine.pages import Past, Tokens, as_tokens
from .generation import Generation
from .job import Drafts, Job
from .request import Intake, Request
from .sequence import Sequence, checked_layers, checked_state
from .transcript import Transcript
from .work import Work

MAX_BATCH_SIZE = 128


class Batch:
    """Requests that share each pass over the weights; none changes another's result. For one thread at a time."""

    def __init__(self, intake: Intake, size: int) -> None:
        self._speculator = intake.speculator
        self._intake, self._size = intake, integer(size, "size", 1, MAX_BATCH_SIZE)
        self._waiting: deque[Job] = deque()  # may hold cancelled jobs, until their turn
        self._still_waiting: set[Job] = set()  # the others
        self._running: list[Job] = []
        self._under_way: Work | None = None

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
        speculate: bool = True,
        **settings: Any,
    ) -> "Stream":
        """A request joins at the next step that has room. The arguments are those of `Model.generate`."""
        return self._queue(self._intake.from_prompt(prompt, settings), logprobs, prefix_cache, sequence, speculate)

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
        speculate: bool = True,
        **settings: Any,
    ) -> "Stream":
        """`add`, with the arguments of `Model.chat`."""
        options = {"template_args": template_args, "continue_last": continue_last, "control_tokens": control_tokens}
        request = self._intake.from_messages(messages, options, settings)
        return self._queue(request, logprobs, prefix_cache, sequence, speculate)

    def step(self, layers: int | None = None) -> None:
        """A token for each running request, or a chunk of its prompt. Or only that many layers of the pass for it."""
        layers = checked_layers(layers)
        work, self._under_way = self._under_way, None  # so that an interrupted pass starts over
        work = work or self._plan(may_draft=layers is None)  # drafts would stretch a frame's budget
        if work is None:
            return
        try:
            finished = work.run(layers)
        except MemoryError as error:
            if work.is_speculative:
                self._stop_speculating()
                return self.step(layers)
            work.fail_deepest(error)
            return
        if not finished:
            self._under_way = work
            return
        work.land(self._speculator)

    def _queue(
        self, request: Request, logprobs: bool, prefix_cache: bool, sequence: Sequence | None, speculate: bool
    ) -> "Stream":
        runner = self._intake.runner
        state = None if sequence is None else checked_state(sequence, runner)
        job = Job(runner, Transcript(self._intake, request, logprobs), state, prefix_cache)
        if not job.is_done:
            if speculate:
                job.speculate(self._speculator.draft, prefix_cache)
            self._waiting.append(job)
            self._still_waiting.add(job)
        return Stream(job, self.step, self._still_waiting.discard)

    def _stop_speculating(self) -> None:
        """When memory is short: no request may fail for the sake of drafts."""
        for job in self._running:
            job.stop_speculating()

    def _admit(self) -> None:
        self._running = [job for job in self._running if not job.is_done]
        while self._waiting and len(self._running) < self._size:
            job = self._waiting[0]
            if not job.is_done and job not in self._running:
                self._running.append(job)
            self._still_waiting.discard(job)
            self._waiting.popleft()  # only now, so that an interrupt cannot lose it

    def _plan(self, may_draft: bool) -> Work | None:
        """Prompts are served in order, so the jobs that decode come first, and prompts get the rest of the chunk."""
        self._admit()
        jobs: list[Job] = []
        feeds: dict[Job, tuple[Past, Tokens]] = {}
        room = self._intake.runner.chunk_tokens
        for job in self._running:
            if not room or (job.crowded_out and jobs):
                break
            try:
                if not job.in_hand:
                    feeds[job] = job.next_tokens(room)
            except MemoryError as error:
                if jobs and job.past is None:  # it may fit once those before it have ended
                    job.crowded_out = True
                    break
                job.fail(error)
                continue
            jobs.append(job)
            room -= len(feeds[job][1]) if job in feeds else 1
        if not jobs:
            return None
        if may_draft and feeds and all(job.is_decoding for job in jobs):
            try:
                return self._with_drafts(jobs, feeds)
            except MemoryError:
                self._stop_speculating()
        return Work(self._intake.runner, jobs, feeds)

    def _with_drafts(self, jobs: list[Job], needed: dict[Job, tuple[Past, Tokens]]) -> Work:
        """Since the weights must be read, jobs that still have tokens in hand go along."""
        feeds = {job: needed.get(job) or job.next_tokens(1) for job in jobs if job in needed or job.may_run_ahead}
        if not any(job.speculates for job in feeds):
            return Work(self._intake.runner, jobs, feeds)
        draftings = {job: job.drafting() for job in feeds}
        self._speculator.fill(list(draftings.values()))
        for job, (past, tokens) in feeds.items():
            if drafts := draftings[job].tokens:
                job.past = past = self._intake.runner.reserve(past, past.length + 1 + len(drafts))
                feeds[job] = past, tokens + as_tokens(drafts)
        return Work(self._intake.runner, jobs, feeds, sum(len(drafting.tokens) for drafting in draftings.values()))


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

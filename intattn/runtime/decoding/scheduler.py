"""Running many requests at once, within the memory that there is. A single request is a batch of one."""

from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

from ...checks import integer
from ..engine.past import as_tokens
from ..engine.runner import Addition
from ..formats.receipt import read as read_receipt
from .generation import Generation, Scored
from .job import Job
from .reply_job import ReplyJob
from .request import ChatOptions, Intake, Request
from .scan import Reader, Scan, Scorer
from .sequence import Sequence, checked_budget, checked_state
from .stream import Pending, Stream
from .transcript import Transcript
from .verify import Check
from .work import Work

MAX_BATCH_SIZE = 128

T = TypeVar("T")
J = TypeVar("J", bound=Job)
Feeds = dict[Job, Addition]


class Batch:
    """Requests that share each pass over the weights; none changes another's result.

    Any thread may add to it. All else, its streams included, is for one thread at a time.
    """

    def __init__(self, intake: Intake, size: int) -> None:
        self._speculator = intake.speculator
        self._intake, self._size = intake, integer(size, "size", 1, MAX_BATCH_SIZE)
        self._waiting: deque[Job] = deque()  # may hold cancelled jobs, until their turn
        self._still_waiting: set[Job] = set()  # the others
        self._running: list[Job] = []  # the oldest first; when memory is short, the last of them hold no pages
        self._is_crowded = False  # so none is given pages until another ends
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
        top_logprobs: int = 0,
        prefix_cache: bool = True,
        sequence: Sequence | None = None,
        speculate: bool = True,
        **settings: Any,
    ) -> Stream:
        """A request joins at the next step that has room. The arguments are those of `Model.generate`."""
        request = self._intake.from_prompt(prompt, settings)
        return self._reply(request, logprobs, top_logprobs, prefix_cache, sequence, speculate)

    def add_chat(
        self,
        messages: Any,
        *,
        logprobs: bool = False,
        top_logprobs: int = 0,
        prefix_cache: bool = True,
        sequence: Sequence | None = None,
        speculate: bool = True,
        **settings: Any,
    ) -> Stream:
        """`add`, with the arguments of `Model.chat`."""
        options = ChatOptions(**{name: settings.pop(name) for name in ChatOptions._fields if name in settings})
        request = self._intake.from_messages(messages, options, settings)
        return self._reply(request, logprobs, top_logprobs, prefix_cache, sequence, speculate)

    def add_score(self, prompt: Any, *, top_logprobs: int = 0, prefix_cache: bool = True) -> Pending[Scored]:
        """Scores each token of a text or of ids but the first, as `Model.score` does."""
        tokens = self._intake.runner.checked_ids(self._intake.ids_of(prompt, "prompt"), "prompt")
        return self._scan(Scorer(tokens, 1, self._intake.scores(top_logprobs)), prefix_cache)

    def add_continuation(self, sequence: Sequence, continuation: Any) -> Pending[Scored]:
        """Scores a text or ids after a sequence, whose caches it shares and leaves as they are."""
        runner, logits = self._intake.runner, sequence.logits
        ids = self._intake.continuation(continuation, "continuation")
        is_empty = isinstance(ids, list | tuple) and not ids
        added = as_tokens() if is_empty else runner.checked_ids(ids, "continuation", after=len(sequence))
        state = checked_state(sequence, runner).fork()
        scan = Scan(runner, Scorer(state.tokens + added, len(sequence), self._intake.scores(0)), state, False)
        scan.read([logits] if added else [])
        return Pending(self._queued(scan), self.step, self._still_waiting.discard)

    def add_verify(
        self, receipt: Mapping[str, Any], *, logprobs: bool = False, top_logprobs: int = 0
    ) -> Pending[Generation]:
        """As `Model.verify`. A fault that shows without running the model is raised at once."""
        scores = self._intake.scores(top_logprobs) if logprobs or top_logprobs else None
        return self._scan(Check(self._intake, read_receipt(receipt), scores), False)

    def step(self, layers: int | None = None, tokens: int | None = None) -> None:
        """A token for each running request, or a chunk of its prompt. Or only that many layers of the pass for it.

        A pass that starts in this step holds no more than `tokens`.
        """
        layers, tokens = checked_budget(layers, "layers"), checked_budget(tokens, "tokens")
        work, self._under_way = self._under_way, None  # so that an interrupted pass starts over
        work = work or self._plan(tokens, may_draft=not (layers or tokens))  # drafts would stretch a frame's budget
        if work is None:
            return
        try:
            finished = work.run(layers)
        except MemoryError as error:
            if work.is_speculative:
                self._stop_speculating()
                return self.step(layers, tokens)
            work.fail_deepest(error)
            return
        if not finished:
            self._under_way = work
            return
        work.land(self._speculator)

    def _reply(
        self, request: Request, logprobs: bool, top: int, prefix_cache: bool, sequence: Sequence | None, speculate: bool
    ) -> Stream:
        runner, scores = self._intake.runner, self._intake.scores(top)
        state = None if sequence is None else checked_state(sequence, runner)
        job = ReplyJob(
            runner, Transcript(self._intake, request, scores if logprobs or top else None), state, prefix_cache
        )
        if speculate and not job.is_done:
            job.speculate(self._speculator.draft, prefix_cache)
        return Stream(self._queued(job), self.step, self._still_waiting.discard)

    def _scan(self, reader: Reader[T], prefix_cache: bool) -> Pending[T]:
        scan = Scan(self._intake.runner, reader, None, prefix_cache)
        scan.read([])  # it may want no row
        return Pending(self._queued(scan), self.step, self._still_waiting.discard)

    def _queued(self, job: J) -> J:
        if not job.is_done:
            self._still_waiting.add(job)  # first, since another thread may admit it at once
            self._waiting.append(job)
        return job

    def _stop_speculating(self) -> None:
        """When memory is short: no request may fail for the sake of drafts."""
        for job in self._running:
            job.stop_speculating()

    def _admit(self) -> None:
        unfinished = [job for job in self._running if not job.is_done]
        self._is_crowded &= len(unfinished) == len(self._running)
        self._running = unfinished
        while self._waiting and len(self._running) < self._size:
            job = self._waiting[0]
            if not job.is_done and job not in self._running:
                self._running.append(job)
            self._still_waiting.discard(job)
            self._waiting.popleft()  # only now, so that an interrupt cannot lose it

    def _plan(self, most_tokens: int | None, may_draft: bool) -> Work | None:
        """Prompts are served in order, so the jobs that decode come first, and prompts get the rest of the chunk."""
        self._admit()
        jobs: list[Job] = []
        feeds: Feeds = {}
        chunk = self._intake.runner.chunk_tokens
        room = min(most_tokens or chunk, chunk)
        for job in self._running:
            if not room or (self._is_crowded and job.past is None and job is not self._running[0]):
                break
            if not job.is_ahead:
                if (feed := self._feed(job, room)) is None:
                    continue
                feeds[job] = feed
            jobs.append(job)
            room -= len(feeds[job].tokens) if job in feeds else 1
        if not jobs:
            return None
        decoding = [job for job in jobs if isinstance(job, ReplyJob) and job.is_decoding]
        are_whole = all(len(feeds[job].tokens) == job.unfed for job in decoding if job in feeds)
        if may_draft and feeds and len(decoding) == len(jobs) and are_whole:
            try:
                return self._with_drafts(decoding, feeds)
            except MemoryError:
                self._stop_speculating()
        return Work(self._intake.runner, jobs, feeds)

    def _feed(self, job: Job, room: int) -> Addition | None:
        """When pages are short, the youngest job gives up its own. So the oldest always gets on, or fails alone."""
        frugal = False
        while True:
            try:
                return job.next_tokens(room, frugal=frugal)
            except MemoryError as error:
                holders = [other for other in self._running if other.past is not None]
                is_alone = all(other is job for other in holders)
                is_last_try = is_alone and frugal and not sum(other.drop_draft_pages() for other in self._running)
                if not job.could_fit() or is_last_try:
                    job.fail(error)
                    return None
            if is_alone:
                frugal = True
                continue
            self._is_crowded, youngest = True, holders[-1]
            if job.past is None:
                return None
            if youngest.is_ahead:  # it first gives the tokens in its hand
                youngest.stop_speculating()
                return None
            youngest.set_aside()
            if youngest is job:
                return None

    def _with_drafts(self, jobs: list[ReplyJob], needed: Feeds) -> Work:
        """Since the weights must be read, jobs that still have tokens in hand go along."""
        runner, fed = self._intake.runner, [job for job in jobs if job in needed or job.may_run_ahead]
        feeds: Feeds = {job: needed.get(job) or job.next_tokens(job.unfed) for job in fed}
        if not any(job.speculates for job in fed):
            return Work(runner, jobs, feeds)
        draftings = [job.drafting() for job in fed]
        self._speculator.fill(draftings)
        for job, drafting in zip(fed, draftings, strict=True):
            if drafts := drafting.tokens:
                past, tokens, keeping = feeds[job]
                certain = past.length + len(tokens)
                job.past = past = runner.prepare(past, certain + len(drafts), insist=False)
                feeds[job] = Addition(past, tokens + as_tokens(drafts), keeping._replace(guesses_from=certain))
        return Work(runner, jobs, feeds, sum(len(drafting.tokens) for drafting in draftings))

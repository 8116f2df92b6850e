"""Which jobs each pass serves, within the memory that there is. That changes no result."""

import time
from collections import Counter, OrderedDict, deque

from ..engine.groups import PAGE_SIZE
from ..engine.past import as_tokens
from ..engine.runner import Addition, Runner
from .job import Job
from .reply_job import MASK_SECONDS, ReplyJob
from .shares import Party, divided
from .speculation import Speculator
from .work import Work

Feeds = dict[Job, Addition]

_LEAST_SHARE = 12  # tokens for each prompt, since attention is slow on fewer. With many prompts, a pass grows
_FAR_SMALLER = 4
_WORTH_WAITING = 2 * PAGE_SIZE  # tokens that another job is about to compute


class Scheduler:
    """Up to `size` parties run, and each pass serves up to `size` jobs. Any thread may add one."""

    def __init__(self, runner: Runner, speculator: Speculator, size: int) -> None:
        self._runner, self._speculator, self._size = runner, speculator, size
        self._arrived: deque[Job] = deque()
        self._waiting: OrderedDict[Party, deque[Job]] = OrderedDict()  # both may hold cancelled jobs, until their turn
        self._still_waiting: set[Job] = set()  # the others
        self._running: list[Job] = []  # the oldest first; when memory is short, the last of them hold no pages
        self._is_crowded = False  # so none is given pages until another ends
        self._under_way: Work | None = None
        self.passes = 0

    def unfinished(self) -> int:
        running = sum(not job.is_done and job not in self._still_waiting for job in self._running)
        return running + len(self._still_waiting)

    def add(self, job: Job) -> None:
        if not job.is_done:
            self._still_waiting.add(job)  # first, since another thread may admit it at once
            self._arrived.append(job)

    def leave(self, job: Job) -> None:
        """Once it is cancelled."""
        self._still_waiting.discard(job)

    def step(self, layers: int | None = None, tokens: int | None = None) -> None:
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
        self.passes += work.has_pass
        work.land(self._speculator)

    def _stop_speculating(self) -> None:
        """When memory is short: no request may fail for the sake of drafts."""
        for job in self._running:
            job.stop_speculating()

    def _admit(self) -> None:
        unfinished = [job for job in self._running if not job.is_done]
        self._is_crowded &= len(unfinished) == len(self._running)
        self._running = unfinished
        while self._arrived:  # each job leaves a queue only once it is in the next, so that an interrupt loses none
            self._waiting.setdefault(self._arrived[0].party, deque()).append(self._arrived[0])
            self._arrived.popleft()
        while self._waiting and (party := self._next_party()):
            if queue := self._waiting[party]:
                if not queue[0].is_done and queue[0] not in self._running:
                    self._running.append(queue[0])
                self._still_waiting.discard(queue[0])
                queue.popleft()
            if not queue:
                del self._waiting[party]

    def _next_party(self) -> Party | None:
        """One with no job running need not wait for another's choices to end."""
        running = Counter(job.party for job in self._running)
        if newcomer := next((party for party in self._waiting if party not in running), None):
            return newcomer if len(running) < self._size else None
        return min(self._waiting, key=running.__getitem__) if len(self._running) < self._size else None

    def _served(self) -> list[Job]:
        """Of the jobs that can go on, each party's first, then each one's second, and so on."""
        late = [job for job in self._running if not (job.is_ahead or job.is_ready())]
        deadline = time.monotonic() + MASK_SECONDS
        late = [job for job in late if not job.is_ready(max(deadline - time.monotonic(), 0))]
        ready = [job for job in self._running if job not in late]
        if len(ready) > self._size:
            places = {job: sum(other.party is job.party for other in ready[:index]) for index, job in enumerate(ready)}
            chosen = set(sorted(ready, key=places.__getitem__)[: self._size])
            ready = [job for job in ready if job in chosen]
        served: list[Job] = []
        for job in ready:
            if job.past is not None or not (self._waits_for_pages(job) or self._waits_for_prefix(job, served)):
                served.append(job)
        return served

    def _waits_for_pages(self, job: Job) -> bool:
        """When they are short, only the oldest job may ask, and a new one far smaller than the first in line."""
        if job.past is not None or not self._is_crowded or job is self._running[0]:
            return False
        first = next(other for other in self._running if other.past is None)
        return job.cached_tokens is not None or _FAR_SMALLER * job.unfed > first.unfed

    def _waits_for_prefix(self, job: Job, older: list[Job]) -> bool:
        """A start that an older job is computing is computed once."""
        shared = {other: length for other in older if (length := job.shared_with(other)) >= _WORTH_WAITING}
        if not shared:
            return False
        leader, furthest = max(shared, key=shared.__getitem__), max(shared, key=lambda one: min(shared[one], one.fed))
        if shared[leader] - min(shared[furthest], furthest.fed) >= _WORTH_WAITING:
            leader.keep_for_others(shared[leader])
            return True
        furthest.remember()
        return False

    def _shares(self, jobs: list[Job], room: int) -> dict[Job, int]:
        """Of a pass's tokens: a party's is equal to the others', and goes to its jobs in order."""
        needs = {job: 1 if job.is_ahead else job.unfed for job in jobs}
        if sum(needs.values()) <= room:
            return needs
        of_parties: Counter[Party] = Counter()
        for job, need in needs.items():
            of_parties[job.party] += need
        left, shares = divided(of_parties, room), {}
        for job, need in needs.items():
            shares[job] = min(need, left[job.party])
            left[job.party] -= shares[job]
        return shares

    def _plan(self, most_tokens: int | None, may_draft: bool) -> Work | None:
        self._admit()
        jobs: list[Job] = []
        feeds: Feeds = {}
        served = self._served()
        chunk = max(self._runner.chunk_tokens, _LEAST_SHARE * sum(job.unfed > _LEAST_SHARE for job in served))
        for job, share in self._shares(served, min(most_tokens or chunk, chunk)).items():
            if not share or self._waits_for_pages(job):  # an older one may just have run short
                continue
            if not job.is_ahead:
                if (feed := self._feed(job, min(share, self._runner.chunk_tokens))) is None:
                    continue
                feeds[job] = feed
            jobs.append(job)
        if not jobs:
            return None
        decoding = [job for job in jobs if isinstance(job, ReplyJob) and job.is_decoding]
        are_whole = all(len(feeds[job].tokens) == job.unfed for job in decoding if job in feeds)
        if may_draft and feeds and len(decoding) == len(jobs) and are_whole:
            try:
                return self._with_drafts(decoding, feeds)
            except MemoryError:
                self._stop_speculating()
        return Work(self._runner, jobs, feeds)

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
        runner, fed = self._runner, [job for job in jobs if job in needed or job.may_run_ahead]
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

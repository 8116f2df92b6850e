"""Running many requests at once. A single request is a batch of one."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ...backend import Array
from ...checks import integer
from ..engine.past import as_tokens
from ..formats.receipt import read as read_receipt
from .generation import Generation, Scored
from .reply_job import ReplyJob
from .request import Intake, Request
from .scan import Reader, Scan, Scorer
from .scheduler import Scheduler
from .sequence import Sequence, SequenceState, checked_budget, checked_state
from .shares import Party
from .stream import Pending, Stream
from .transcript import Transcript
from .verify import Check

MAX_BATCH_SIZE = 128

T = TypeVar("T")


class _Options(NamedTuple):
    """Those that change no token."""

    logprobs: bool = False
    top_logprobs: int = 0
    prefix_cache: bool = True
    sequence: Sequence | None = None
    speculate: bool = True


class Batch:
    """Requests that share each pass over the weights; none changes another's result.

    Any thread may add to it. All else, its streams included, is for one thread at a time.
    """

    _party: Party | None  # of all that is added; else each request is its own

    def __init__(self, intake: Intake, size: int) -> None:
        self._intake, self._party = intake, None
        self._scheduler = Scheduler(intake.runner, intake.speculator, integer(size, "size", 1, MAX_BATCH_SIZE))

    def __len__(self) -> int:
        """The requests that have not finished."""
        return self._scheduler.unfinished()

    def __bool__(self) -> bool:
        return len(self) > 0

    @property
    def passes(self) -> int:
        """For this package's server: how many have ended."""
        return self._scheduler.passes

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
        return self._replies(request, 1, _Options(logprobs, top_logprobs, prefix_cache, sequence, speculate))[0]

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
        request = self._intake.from_messages(messages, settings)
        return self._replies(request, 1, _Options(logprobs, top_logprobs, prefix_cache, sequence, speculate))[0]

    def add_choices(self, count: int, prompt: Any, *, is_chat: bool, **given: Any) -> list[Stream]:
        """For this package's server: that many replies, whose seeds count up. The prompt is read once."""
        options = _Options(**{name: given.pop(name) for name in _Options._fields if name in given})
        request = (self._intake.from_messages if is_chat else self._intake.from_prompt)(prompt, given)
        return self._replies(request, count, options)

    def for_party(self, party: Party) -> "Batch":
        """For this package's server: the same batch, where all that is added shares one request's part of it."""
        view = copy.copy(self)
        view._party = party
        return view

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
        scorer = Scorer(state.tokens + added, len(sequence), self._intake.scores(0))
        return self._scan(scorer, False, state, [logits] if added else [])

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
        self._scheduler.step(checked_budget(layers, "layers"), checked_budget(tokens, "tokens"))

    def _replies(self, request: Request, count: int, options: _Options) -> list[Stream]:
        intake, jobs = self._intake, []
        state = None if options.sequence is None else checked_state(options.sequence, intake.runner)
        for choice in range(count):
            own = request._replace(settings=replace(request.settings, seed=(request.settings.seed + choice) % 2**64))
            guide, scores = intake.guide(own, is_proven=choice > 0), intake.scores(options.top_logprobs)
            transcript = Transcript(intake, own, guide, scores if options.logprobs or options.top_logprobs else None)
            job = ReplyJob(intake.runner, transcript, guide, state, self._party or Party(), options.prefix_cache)
            if options.speculate and not job.is_done:
                job.speculate(intake.speculator.draft, options.prefix_cache)
            jobs.append(job)
        return [Stream(job, self._scheduler) for job in jobs]

    def _scan(
        self, reader: Reader[T], prefix_cache: bool, after: SequenceState | None = None, known: Iterable[Array] = ()
    ) -> Pending[T]:
        scan = Scan(self._intake.runner, reader, after, self._party or Party(), prefix_cache)
        scan.read(known)  # it may want no further row
        return Pending(scan, self._scheduler)

"""What one step of a batch does: a pass for the jobs that need one, and then a token from each that has one."""

import time
from collections.abc import Sequence

import numpy as np

from ...backend import Array
from ..engine.past import Past
from ..engine.runner import Addition, Pass, Runner
from .job import Job
from .speculation import Speculator

_NO_LOGITS = np.zeros((0, 0), np.int32)


class Work:
    def __init__(
        self, runner: Runner, jobs: Sequence[Job], feeds: dict[Job, Addition], drafts: int | None = None
    ) -> None:
        """`drafts` counts those among the tokens to feed. It is None unless some were looked for."""
        self._jobs, self._fed, self._drafts = jobs, list(feeds), drafts
        self.has_pass = bool(feeds)
        self.is_speculative = bool(drafts) or any(job.is_ahead for job in feeds)
        inner = (job.reads_inner_rows(past.length + len(tokens)) for job, (past, tokens, _) in feeds.items())
        ends_only = not drafts and not any(inner)
        self._pass = Pass(runner, list(feeds.values()), ends_only=ends_only, drafts=drafts or 0) if feeds else None
        # Counted even with no pass, so that a step never does more or less because of earlier drafts.
        self._layers_left = runner.config.layers
        self._rows: list[int] = []  # whose logits are wanted
        fed = zip(self._fed, self._pasts, strict=True)
        self._counts = [job.rows_to_choose_from(past) for job, past in fed]
        for count, end in zip(self._counts, self._pass.ends if self._pass else (), strict=True):
            self._rows += range(end - count, end)
        self._logits: Array = _NO_LOGITS
        self._start = time.perf_counter()

    @property
    def _pasts(self) -> list[Past]:
        return self._pass.pasts if self._pass else []

    def run(self, layers: int | None) -> bool:
        """Advances by up to that many layers, or by all. Returns whether none is left."""
        self._layers_left -= min(layers or self._layers_left, self._layers_left)
        if self._pass:
            self._pass.run(layers)
            if self._rows and not self._layers_left:
                self._logits = self._pass.logits(self._rows)
        return not self._layers_left

    def land(self, speculator: Speculator) -> None:
        if self._drafts is not None:
            extra_rows = self._pass.rows - len(self._fed) if self._pass else 0  # the drafts, and any fed again
            speculator.observe(len(self._fed), extra_rows, time.perf_counter() - self._start)
        if self._pass:
            first = 0
            for job, past, count, end in zip(self._fed, self._pasts, self._counts, self._pass.ends, strict=True):
                job.land(past, self._logits[first : first + count], self._pass, end)
                first += count
        for job in self._jobs:
            job.give()

    def fail_deepest(self, error: MemoryError) -> None:
        """It needs the most memory, and the others go on without it."""
        job, _ = max(zip(self._fed, self._pasts, strict=True), key=lambda fed: fed[1].length)
        job.fail(error)

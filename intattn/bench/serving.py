"""What the runtime adds to the kernels: generating, batches and receipts."""

import time
from functools import partial
from unittest import mock

from blake3 import blake3

from ..runtime.decoding import transcript
from .ours import OUTSIDE, Metered, Ours
from .report import Report
from .timing import Contestant

BATCH = 16
RECEIPT_TOKENS = 256
_PROMPT_TOKENS = 16


class _Requests:
    """Requests that are always in the middle of their replies, and are replaced when those end."""

    def __init__(self, ours: Ours, count: int, prompt_tokens: int, reply_tokens: int) -> None:
        self._ours, self._count, self._prompt_tokens, self._reply_tokens = ours, count, prompt_tokens, reply_tokens
        self._batch = ours.model.batch(size=count)

    def refill(self) -> None:
        if len(self._batch) < self._count:
            batch = self._batch = self._ours.model.batch(size=self._count)
            limit = self._reply_tokens + self._count  # the first begins its reply while the others are read
            prompts = [self._ours.random_ids(self._prompt_tokens) for _ in range(self._count)]
            streams = [batch.add(prompt, prefix_cache=False, max_tokens=limit, stop_tokens=()) for prompt in prompts]
            while not streams[-1].tokens:
                batch.step()

    def step(self) -> None:
        self._batch.step()


class _TimedHash:
    """Stands in for BLAKE3. Timed alone it would run from warm caches, which it never has in a step."""

    def __init__(self) -> None:
        self.nanoseconds = 0

    def __call__(self, data: bytes) -> blake3:
        start = time.perf_counter_ns()
        hasher = blake3(data)
        self.nanoseconds += time.perf_counter_ns() - start
        return hasher


def _python_share(report: Report, ours: Ours, tokens: int) -> None:
    """Of a greedy `generate`, with its sampling and its digest."""
    requests, hashing = _Requests(ours, 1, min(_PROMPT_TOKENS, tokens), tokens), _TimedHash()
    step = Metered(ours.engine, requests.step, others=lambda: {"hash": hashing.nanoseconds})
    with mock.patch.object(transcript, "blake3", hashing):
        timing = report.race("generate", [Contestant("generate", step, before=requests.refill)])["generate"]
    hashed, python = step.shares()["hash"], step.shares()[OUTSIDE]
    row = {"model": ours.label, "ms": 1e3 * timing.seconds, "outside_share": hashed + python}
    title = "A generated token: its share outside the C stages, which is BLAKE3 on the logits and Python"
    report.table("generate", title).rows.append(row | {"hash_share": hashed, "python_share": python})


def run(report: Report, ours: Ours, tokens: int) -> None:
    model, tokens = ours.model, min(tokens, RECEIPT_TOKENS)
    _python_share(report, ours, tokens)
    report.progress(f"Generating a receipt of {tokens} tokens")
    receipt = model.generate(ours.random_ids(1), max_tokens=tokens, stop_tokens=()).receipt
    requests = _Requests(ours, BATCH, min(_PROMPT_TOKENS, tokens), tokens)
    contestants = [
        Contestant(f"prefill {tokens}, all logits", partial(model.logits, ours.random_ids(tokens)), work=tokens),
        Contestant(f"decode {BATCH} sequences", requests.step, work=BATCH, before=requests.refill),
        Contestant(f"verify {tokens} tokens", partial(model.verify, receipt), work=tokens),
    ]
    report.compare(ours.label, contestants)

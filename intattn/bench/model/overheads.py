"""What the runtime adds to the kernels: generating, batches and receipts."""

from functools import partial

import numpy as np

from ...runtime.formats.chain import hash_logits
from ..harness.report import Report
from ..harness.timing import Contestant
from .ours import OUTSIDE, Metered, Ours

BATCH = 16
RECEIPT_TOKENS = 256
_PROMPT_TOKENS = 16


class _Requests:
    """Requests that are always in the middle of their replies, and are replaced when those end.

    They take no drafts, so that every step computes one token for each.
    """

    def __init__(self, ours: Ours, count: int, prompt_tokens: int, reply_tokens: int) -> None:
        self._ours, self._count, self._prompt_tokens, self._reply_tokens = ours, count, prompt_tokens, reply_tokens
        self._batch = ours.model.batch(size=count)

    def refill(self) -> None:
        if len(self._batch) < self._count:
            batch = self._batch = self._ours.model.batch(size=self._count)
            limit = self._reply_tokens + self._count  # the first begins its reply while the others are read
            prompts = [self._ours.random_ids(self._prompt_tokens) for _ in range(self._count)]
            add = partial(batch.add, prefix_cache=False, speculate=False, max_tokens=limit, stop_tokens=())
            streams = [add(prompt) for prompt in prompts]
            while not streams[-1].tokens:
                batch.step()

    def step(self) -> None:
        self._batch.step()


def _python_share(report: Report, ours: Ours, tokens: int) -> None:
    """Of a greedy `generate`. The hash is timed alone, so what cold caches add to it counts as Python's."""
    requests = _Requests(ours, 1, min(_PROMPT_TOKENS, tokens), tokens)
    token = Metered(ours.engine, requests.step)
    hashing = Contestant("hash", partial(hash_logits, np.zeros(ours.vocab, np.int32)))
    timings = report.race("generate", [Contestant("generate", token, before=requests.refill), hashing])
    seconds, outside = timings["generate"].seconds, token.shares()[OUTSIDE]
    hashed = timings["hash"].seconds / seconds
    row = {"model": ours.label, "ms": 1e3 * seconds, "outside_share": outside}
    title = "A generated token: its share outside the C stages, which is BLAKE3 on the logits and Python"
    report.table("generate", title).rows.append(row | {"hash_share": hashed, "python_share": outside - hashed})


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

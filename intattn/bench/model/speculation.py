"""Decoding real prompts with drafts and without. Replies take turns a few tokens at a time, so noise hits all alike."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from ...runtime.model import Model
from ..harness.report import Record, Report
from .prompts import PROMPTS

BATCH = 16
TURN_STEPS = 4
_TITLE = "Speculation: decoding speed over the same reply without drafts, and the share of drafts that were right"


class Replies(NamedTuple):
    tokens: int  # at most, in each
    temperature: float = 0.0


class _Lane:
    """Some requests in one batch, from their first tokens on."""

    def __init__(self, model: Model, prompts: list[list[int]], replies: Replies, speculate: bool) -> None:
        self.batch, self.seconds = model.batch(size=len(prompts)), 0.0
        options: Record = {"max_tokens": replies.tokens, "temperature": replies.temperature, "speculate": speculate}
        self.streams = [self.batch.add(prompt, seed=seed, **options) for seed, prompt in enumerate(prompts)]
        while self.batch and not all(stream.tokens or stream.result for stream in self.streams):
            self.batch.step()
        self._untimed = self._given()

    def take_turn(self, clock: Callable[[], float]) -> None:
        start = clock()
        for _ in range(TURN_STEPS):
            self.batch.step()
        self.seconds += clock() - start

    @property
    def tokens(self) -> int:
        return self._given() - self._untimed

    def _given(self) -> int:
        return sum(len(stream.tokens) for stream in self.streams)


def race(
    plain: Model,
    drafted: Model | None,
    prompts: list[list[int]],
    replies: Replies,
    clock: Callable[[], float] = time.perf_counter,
) -> Record:
    """The draft model reads the prompt at its first draft, so that is counted as decoding."""
    lanes = {"plain": _Lane(plain, prompts, replies, False), "lookup": _Lane(plain, prompts, replies, True)}
    if drafted:
        lanes["draft"] = _Lane(drafted, prompts, replies, True)
    order = list(lanes.values())
    while any(lane.batch for lane in order):
        for lane in order:
            lane.take_turn(clock)
        order.reverse()
    baseline = lanes.pop("plain")
    if not baseline.tokens:
        return {"tokens": 0}
    row: Record = {"tokens": baseline.tokens, "plain_per_second": baseline.tokens / baseline.seconds}
    for name, lane in lanes.items():
        if [stream.result for stream in lane.streams] != [stream.result for stream in baseline.streams]:
            raise RuntimeError(f"{name} drafts changed a result")
        checked, kept = map(sum, zip(*(stream.drafts for stream in lane.streams), strict=True))
        row[f"{name}_ratio"] = lane.tokens / lane.seconds / row["plain_per_second"]
        row[f"{name}_kept_share"] = kept / checked if checked else None
    return row


def run(report: Report, label: str, plain: Model, drafted: Model | None, replies: Replies) -> None:
    try:
        prompts = {kind: plain.encode_chat([{"role": "user", "content": text}]) for kind, text in PROMPTS.items()}
        if (longest := max(map(len, prompts.values()))) >= plain.config.context:
            raise ValueError(f"its prompts need a context above {longest} tokens")
    except ValueError as reason:
        report.skipped["speculation"] = str(reason)
        return
    rows: list[Record] = []
    for kind, prompt in prompts.items():
        report.progress(f"Speculation at {plain.weights}: {kind}")
        rows.append({"prompt": kind} | race(plain, drafted, [prompt], replies))
    timed = [row for row in rows if row["tokens"]]
    ratios = [name for name in (timed[0] if timed else ()) if name.endswith("ratio")]
    rows.append({"prompt": "geometric mean"} | {n: statistics.geometric_mean(row[n] for row in timed) for n in ratios})
    report.progress(f"Speculation at {plain.weights}: a full batch")
    mixed, short = list(prompts.values()) * (BATCH // len(prompts)), Replies(max(replies.tokens // 4, 2), 0.7)
    rows.append({"prompt": f"{BATCH} of those, sampled"} | race(plain, drafted, mixed, short))
    report.table("speculation", _TITLE).rows += [{"model": label, "weights": plain.weights} | row for row in rows]

"""`bench attention --parts ordinary`: the calls of encoders, vision models and plug-ins, beside float32."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ..attend import attention
from ..backend import Array
from .attention_peers import courteous, entrants
from .problem import Problem, random_operands
from .report import OURS, Record, Report
from .timing import Contestant
from .torch_attention import BFLOAT16

MIN_KEYS, MIN_QUERIES = 128, 64  # of the calls that the summary covers
_TITLE = "Ordinary calls, as batch x heads x tokens x dim. The ratio is our speed over the faster float32 peer"
_SUMMARY = f"Of the ordinary calls with at least {MIN_KEYS} keys and {MIN_QUERIES} queries"


class Call(NamedTuple):
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    mask: Literal["padding", "bias"] | None = None
    causal: bool = False
    softcap: float = 0.0
    window: int = -1

    def shape(self) -> str:
        tokens = self.keys if self.queries == self.keys else f"{self.queries} on {self.keys}"
        return f"{self.batch} x {self.heads} x {tokens} x {self.dim}"

    def problem(self) -> Problem:
        mask: Array | None = None
        if self.mask == "padding":  # up to a quarter of an entry, as in a batch that was sorted by length
            lengths = np.linspace(0.75 * self.keys, self.keys, self.batch).astype(int)
            mask = np.arange(self.keys) < lengths[:, None, None, None]
        elif self.mask == "bias":
            mask = np.random.default_rng(1).standard_normal((1, self.heads, self.queries, self.keys), np.float32)
        operands = random_operands(self.heads, self.heads, self.dim, self.queries, self.keys, self.batch)
        return Problem(*operands, mask, self.causal, self.softcap, self.window)


CALLS = [
    Call("short texts", 16, 12, 32, 32, 32),
    Call("encoder", 16, 12, 128, 128, 32),
    Call("encoder", 8, 12, 128, 128, 64),
    Call("vision", 4, 12, 197, 197, 64),
    Call("encoder", 4, 12, 512, 512, 64),
    Call("encoder", 1, 12, 1024, 1024, 64),
    Call("large heads", 1, 16, 512, 512, 128),
    Call("large heads", 1, 8, 512, 512, 256),
    Call("padding mask", 8, 12, 128, 128, 64, mask="padding"),
    Call("float bias", 1, 12, 512, 512, 64, mask="bias"),
    Call("causal", 1, 32, 256, 256, 64, causal=True),
    Call("causal, softcap 50", 1, 12, 1024, 1024, 64, causal=True, softcap=50.0),
    Call("causal, window 256", 1, 12, 1024, 1024, 64, causal=True, window=255),
    Call("cross", 1, 8, 64, 1500, 64),
    Call("one query, float keys", 1, 32, 1, 1024, 64),
]


def ours(report: Report, name: str, problem: Problem) -> Contestant:
    call = partial(attention, *problem[:3], **problem.options(), tier=report.tier, threads=report.threads)
    return courteous(name, call, report.tier)


def _time_call(report: Report, call: Call, peers: Sequence[str]) -> Record:
    label, problem = f"{call.name}: {call.shape()}", call.problem()
    first = ours(report, OURS, problem)
    others = entrants(report, label, problem, np.asarray(first.run()), peers, without=[BFLOAT16])
    timings = report.race(label, [first, *others])
    seconds = timings[OURS].seconds
    row: Record = {"case": call.name, "shape": call.shape(), "ms": 1e3 * seconds}
    for peer in peers:
        timing = timings.get(peer)
        row[f"{peer}_ms"] = 1e3 * timing.seconds if timing else None
        row[f"{peer}_setting"] = timing.setting if timing else "absent"
    row["ratio"] = min((timings[peer].seconds / seconds for peer in peers if peer in timings), default=None)
    row["settled"] = all(timing.settled for timing in timings.values())
    table = report.table("ordinary", _TITLE)
    table.rows.append(row)
    if row["ratio"]:
        table.leads[label] = row["ratio"]
    if call.softcap:
        plain = ours(report, "no softcap", problem._replace(softcap=0.0))
        report.compare(label, [plain, ours(report, "softcap", problem)])
    return row


def run(report: Report, peers: Sequence[str]) -> None:
    rows = [(call, _time_call(report, call, peers)) for call in CALLS]
    counted = [row for call, row in rows if call.keys >= MIN_KEYS and call.queries >= MIN_QUERIES and row["ratio"]]
    if not counted:
        return
    mean = statistics.geometric_mean(row["ratio"] for row in counted)
    worst = min(counted, key=lambda row: row["ratio"])
    summary = {"calls": len(counted), "geometric_mean_ratio": mean, "worst_ratio": worst["ratio"]}
    table = report.table("ordinary_summary", _SUMMARY)
    table.rows.append(summary | {"worst_case": f"{worst['case']}: {worst['shape']}"})
    table.leads[f"geometric mean, from {MIN_KEYS} keys and {MIN_QUERIES} queries"] = mean

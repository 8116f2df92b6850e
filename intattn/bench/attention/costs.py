"""`bench attention --parts costs`: what a call, a row and a key each cost."""

from collections.abc import Sequence

import numpy as np

from ..harness.report import Report
from .cases import Case
from .entrants import ours, rivals

KEY_COUNTS = (32, 64, 128, 256, 512)
HEADS, DIM = 12, 64
TOKENS = 1024  # in every batch, so that each call moves the same bytes and its own cost is spread as thinly
_EMPTY = Case("almost empty", 1, 1, 1, 4, DIM)
_FIT = f"A query row at dim {DIM}, in ns of core time: fixed (its query, key, value and result), and for each key"


def _row_and_key(report: Report) -> None:
    calls = [Case(f"{keys} keys", TOKENS // keys, HEADS, keys, keys, DIM) for keys in KEY_COUNTS]
    timings = report.race("the cost of a row", [ours(report, call.name, call.problem()) for call in calls])
    measured = np.array([1e9 * timings[call.name].seconds * report.threads / (HEADS * TOKENS) for call in calls])
    # Noise is in proportion to the time. Unweighted, the longest rows' noise would decide the intercept.
    per_key, fixed = map(float, np.polyfit(KEY_COUNTS, measured, 1, w=1 / measured))
    misfit = float(np.abs((fixed + per_key * np.array(KEY_COUNTS)) / measured - 1).max())
    row = {"fixed_ns": fixed, "key_ns": per_key, "worst_misfit_share": misfit}
    points = {f"at_{keys}_ns": float(time) for keys, time in zip(KEY_COUNTS, measured, strict=True)}
    settled = all(timing.settled for timing in timings.values())
    report.table("row_cost", _FIT).rows.append(row | points | {"settled": settled})


def _empty_call(report: Report, peers: Sequence[str]) -> None:
    problem = _EMPTY.problem()
    contestants = [
        ours(report, "intattn.attention", problem),
        ours(report, "KVCache.attend", problem, cached=True),
        *rivals(report, _EMPTY.name, problem, problem.error_meter(), peers),
    ]
    table = report.table("empty_call", f"An almost empty call ({_EMPTY.shape()}), in microseconds")
    for name, timing in report.race("an almost empty call", contestants).items():
        row = {"call": name, "setting": timing.setting, "us": 1e6 * timing.seconds}
        table.rows.append(row | {"settled": timing.settled})


def run(report: Report, peers: Sequence[str]) -> None:
    _row_and_key(report)
    _empty_call(report, peers)

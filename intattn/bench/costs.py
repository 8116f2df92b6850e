"""`bench attention --parts costs`: what a call, a row and a key each cost."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..cache import KVCache
from .attention_peers import courteous, entrants
from .ordinary import Call, ours
from .report import Report
from .torch_attention import BFLOAT16

KEY_COUNTS = (32, 64, 128, 256, 512)
HEADS, DIM = 12, 64
TOKENS = 1024  # in every batch, so that each call moves the same bytes and its own cost is spread as thinly
_EMPTY = Call("almost empty", 1, 1, 1, 4, DIM)
_FIT = f"A query row at dim {DIM}, in ns of core time: fixed (its query, key, value and result), and for each key"


def _row_and_key(report: Report) -> None:
    calls = [Call(f"{keys} keys", TOKENS // keys, HEADS, keys, keys, DIM) for keys in KEY_COUNTS]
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
    cache = KVCache(1, DIM, tier=report.tier, threads=report.threads)
    cache.append(problem.k[0], problem.v[0])
    contestants = [
        ours(report, "intattn.attention", problem),
        courteous("KVCache.attend", partial(cache.attend, problem.q[0]), report.tier),
    ]
    expected = np.asarray(contestants[0].run())
    contestants += entrants(report, _EMPTY.name, problem, expected, peers, without=[BFLOAT16])
    table = report.table("empty_call", f"An almost empty call ({_EMPTY.shape()}), in microseconds")
    for name, timing in report.race("an almost empty call", contestants).items():
        row = {"call": name, "setting": timing.setting, "us": 1e6 * timing.seconds}
        table.rows.append(row | {"settled": timing.settled})


def run(report: Report, peers: Sequence[str]) -> None:
    _row_and_key(report)
    _empty_call(report, peers)

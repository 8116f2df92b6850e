"""Races each attention call at the default precision, at `fast`, and in the peers; and sums the races up."""

import statistics
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..harness.limits import multiply_probe
from ..harness.report import FAST, OURS, Record, Report, is_ours
from ..peers.arrangement import IN_BFLOAT16
from .cases import Case
from .entrants import ours, rivals

MIN_KEYS, MIN_QUERIES = 128, 64  # of the calls that the summary covers
LONG = 1024  # queries and keys from which a call is set against the multiply-add peak
_ENGINES = "Each engine's best setting for one call, and its error relative to float64"
_RATIOS = "as batch x heads x tokens x dim. A ratio is a speed over the default's or the fastest peer's"
_TITLES = {"calls": f"Calls with float32 in and out, {_RATIOS}", "cache": f"KVCache.attend, {_RATIOS}"}
_SUMMARY = f"Of the calls with at least {MIN_KEYS} keys and {MIN_QUERIES} queries, and no softcap or window"
_SUMMED = {
    "fast_default_ratio": "fast over the default",
    "fast_peer_ratio": "fast over the fastest peer",
    "default_peer_ratio": "the default over the fastest peer",
    "default_float32_ratio": "the default over the fastest float32 peer",
}


def _ratios(seconds: dict[str, float]) -> Record:
    default, fast = seconds[OURS], seconds[FAST]
    row: Record = {"default_ms": 1e3 * default, "fast_ms": 1e3 * fast, "fast_default_ratio": default / fast}
    if peers := {name: time for name, time in seconds.items() if not is_ours(name)}:
        fastest = min(peers, key=peers.__getitem__)
        row |= {"fastest_peer": fastest, "peer_ms": 1e3 * peers[fastest]}
        row |= {"default_peer_ratio": peers[fastest] / default, "fast_peer_ratio": peers[fastest] / fast}
    if in_float32 := [time for name, time in peers.items() if not name.endswith(IN_BFLOAT16)]:
        row["default_float32_ratio"] = min(in_float32) / default
    return row


def _race(report: Report, case: Case, peers: Sequence[str]) -> Record:
    problem = case.problem()
    error_of = problem.error_meter()
    contestant_of = partial(ours, report, problem=problem, cached=case.cached)
    own = contestant_of(OURS), contestant_of(FAST, precision="fast")
    entrants = {contestant: error_of(np.asarray(contestant.run())) for contestant in own}
    entrants |= rivals(report, case.name, problem, error_of, peers)
    probes = [multiply_probe(report.tier, report.threads)] if min(case.queries, case.keys) >= LONG else []
    timings = report.race(case.name, [*entrants, *probes])
    peak_seconds = timings.pop(probes[0].name).seconds * problem.multiply_adds() if probes else None

    errors = {(contestant.name, contestant.setting): error for contestant, error in entrants.items()}
    for name, (setting, seconds, rounds, _) in timings.items():
        found = {"setting": setting, "ms": 1e3 * seconds, "error": errors[name, setting], "rounds": rounds}
        report.table("engines", _ENGINES).rows.append({"case": case.name, "engine": name} | found)
    row: Record = {"case": case.name, "shape": case.shape()}
    row |= _ratios({name: t.seconds for name, t in timings.items()})
    if peak_seconds:
        row["fast_peak_share"] = peak_seconds / timings[FAST].seconds
    return row | {"settled": all(timings[name].settled for name in (OURS, FAST, row.get("fastest_peer", OURS)))}


def is_summed(case: Case) -> bool:
    """The peers' kernels have no softcap or window, so those calls would flatter us."""
    return case.keys >= MIN_KEYS and case.queries >= MIN_QUERIES and not case.softcap and case.window < 0


def _summarise(report: Report, rows: list[Record]) -> None:
    for column, measure in _SUMMED.items():
        if ratios := {row["case"]: row[column] for row in rows if column in row}:
            worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
            summary = {"calls": len(ratios), "geometric_mean_ratio": mean, "worst_ratio": ratios[worst]}
            report.table("summary", _SUMMARY).rows.append({"measure": measure} | summary | {"worst_case": worst})


def run(report: Report, cases: Sequence[Case], peers: Sequence[str]) -> None:
    summed = []
    for case in cases:
        row, name = _race(report, case, peers), "cache" if case.cached else "calls"
        table = report.table(name, _TITLES[name])
        table.rows.append(row)
        if "fastest_peer" in row:
            table.leads[case.name] = {OURS: row["default_peer_ratio"], FAST: row["fast_peer_ratio"]}
        if is_summed(case):
            summed.append(row)
    _summarise(report, summed)

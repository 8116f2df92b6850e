"""`bench attention`: that all contestants compute the same call, and how their times are summed up."""

import io
import sys

import numpy as np
import pytest

from intattn.bench.attention import calls, cases, costs, entrants, options
from intattn.bench.attention.cases import Case
from intattn.bench.harness import plot
from intattn.bench.harness.problem import Problem
from intattn.bench.harness.report import FAST, OURS
from intattn.bench.peers.arrangement import Arrangement
from intattn.bench.peers.libraries import require
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(entrants, "wait_until_idle", lambda: None)


def small(case):
    """With a cap and a window so tight that a peer which ignored or miscounted them would disagree."""
    sizes = {"batch": min(case.batch, 2), "heads": 4, "group": min(case.group, 2), "queries": min(case.queries, 12)}
    return case._replace(name="", **sizes, keys=12, dim=32, softcap=min(case.softcap, 0.5), window=min(case.window, 2))


KINDS_OF_CASE = [
    case._replace(name=str(n)) for n, case in enumerate(dict.fromkeys(map(small, cases.ORDINARY + cases.CACHED)))
]


@pytest.mark.parametrize("peer", entrants.PEERS)
def test_every_arrangement_of_a_peer_has_the_error_of_its_type(peer):
    try:
        require(peer, *["onnx"] * (peer == "onnxruntime"))
    except ValueError as reason:
        pytest.skip(str(reason))
    report = scripted_report(None, threads=1)
    for case in KINDS_OF_CASE:
        problem = case.problem()
        errors = entrants.rivals(report, case.name, problem, problem.error_meter(), [peer])
        assert not report.skipped
        assert errors or case.softcap
        for contestant, error in errors.items():
            assert 1e-3 < error < 1e-2 if contestant.name.endswith("bf16") else error < 1e-5, (case, contestant)


def test_both_of_our_precisions_are_near_the_true_result_and_differ():
    report = scripted_report(lambda contestant: 1)
    calls.run(report, KINDS_OF_CASE, [])
    errors = np.array([row["error"] for row in report.tables["engines"].rows]).reshape(-1, 2)
    assert errors.max() < 0.03 and (errors[:, 0] != errors[:, 1]).all()


def test_an_error_is_relative_and_is_taken_from_all_over_a_long_call():
    q, k = np.zeros((2, 1, 1, 256, 4), np.float32)
    error_of, result = Problem(q, k, k + 2).error_meter(), q + 2
    result[:, :, 192:] = 3
    assert (error_of(q + 2), error_of(result)) == pytest.approx((0, 0.25))


def test_only_seen_keys_are_work():
    plain = Case("", 2, 3, 10, 10, 8)
    work = [
        case.problem().multiply_adds()
        for case in (plain, plain._replace(causal=True, window=1), plain._replace(mask="padding"))
    ]
    assert work == [3 * 16 * scores for scores in (2 * 100, 2 * 19, 10 * (7 + 10))]


def test_missing_and_wrong_peers_are_skipped_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(
        entrants.PEERS, "echo", lambda problem, _: [Arrangement("echo", "q", lambda: lambda: problem.q)]
    )
    report = scripted_report(lambda contestant: 1)
    calls.run(report, [Case("plain", 1, 1, 9, 9, 32)], ["zentorch", "echo"])
    assert report.skipped["zentorch"] == "torch is not installed"
    assert "from the true one" in report.skipped["echo (q) on plain"]
    assert [row["engine"] for row in report.tables["engines"].rows] == [OURS, FAST]


@pytest.fixture
def scripted(monkeypatch):
    """A run beside two copies of ourselves, of which the faster cannot do a causal call."""

    def copies(problem, threads):
        for name in ("copy", "copy bf16")[: 1 if problem.causal else 2]:
            yield Arrangement(name, "", lambda: entrants.ours(report, OURS, problem).run)

    monkeypatch.setitem(entrants.PEERS, "copy", copies)
    monkeypatch.setattr(calls, "LONG", 128)
    causal = Case("causal", 1, 1, 128, 128, 32, causal=True)
    chosen = [
        Case("few queries", 1, 1, 63, 128, 32),
        Case("few keys", 1, 1, 64, 127, 32),
        Case("plain", 1, 1, 64, 128, 32),
    ]
    chosen += [causal._replace(name="softcap", softcap=9.0), causal._replace(name="window", window=9), causal]
    seconds = {OURS: 2, FAST: 1, "copy": 8, "copy bf16": 0.5, "multiply": 1e-6}
    report = scripted_report(lambda contestant: seconds[contestant.name])
    calls.run(report, chosen, ["copy"])
    return report


def test_the_summary_covers_the_larger_plain_calls(scripted):
    assert [list(row.values()) for row in scripted.tables["summary"].rows] == [
        ["fast over the default", 2, pytest.approx(2), 2, "plain"],
        ["fast over the fastest peer", 2, pytest.approx(2), 0.5, "plain"],
        ["the default over the fastest peer", 2, pytest.approx(1), 0.25, "plain"],
        ["the default over the fastest float32 peer", 2, pytest.approx(4), 4, "plain"],
    ]


def test_a_long_call_is_set_against_the_peak(scripted):
    shares = {row["case"]: row.get("fast_peak_share") for row in scripted.tables["calls"].rows}
    assert (shares["plain"], shares["causal"]) == (None, pytest.approx(128 * 129 / 2 * 64 * 1e-6))


def test_the_leads_are_drawn(scripted):
    pytest.importorskip("matplotlib")
    plot.plot(scripted, file := io.BytesIO(), "svg")
    assert all(text in file.getvalue() for text in (b"few queries", b"intattn fast", b"0.25", b"8.00"))


def test_cases_are_chosen_by_whole_names_or_patterns():
    found = cases.chosen(cases.ORDINARY, ["long", "short-*", "short-dim32"])
    assert [case.name for case in found] == ["short-dim32", "short-dim64", "long"]


def test_an_option_changes_the_result_that_is_timed():
    results = {}
    report = scripted_report(lambda c: (results.setdefault(c.name, c.run().tobytes()), 1)[1])
    options.run(report, "qwen2.5-0.5b", 9, 20)
    assert len({results[name] for name in ("plain", "padding mask", "softcap", "wide")}) == 4
    assert results["1 thread"] == results["2 threads"]


def test_the_fit_parts_a_row_from_its_keys(monkeypatch):
    def seconds(contestant):
        keys = contestant.name.removesuffix(" keys")
        return 1e-9 * (500 + 2 * int(keys)) * costs.HEADS * costs.TOKENS / 2 if keys.isdigit() else 7e-6

    monkeypatch.setattr(costs, "KEY_COUNTS", (4, 8, 16))
    monkeypatch.setattr(costs, "TOKENS", 16)
    report = scripted_report(seconds, threads=2)
    costs.run(report, [])
    (fit,) = report.tables["row_cost"].rows
    assert (fit["fixed_ns"], fit["key_ns"], fit["worst_misfit_share"]) == pytest.approx((500, 2, 0), abs=1e-6)

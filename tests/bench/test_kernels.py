"""`bench sites` and `bench attention`, with scripted times."""

import sys

import pytest

from intattn import rows, tiers
from intattn.bench import attention, attention_peers, sites
from intattn.bench.arrangement import Arrangement
from intattn.bench.shapes import SHAPES
from intattn.bench.timing import Timing
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library
QWEN3 = {"qwen3-0.6b": SHAPES["qwen3-0.6b"]}


def test_sites_leave_out_the_call_and_count_each_use():
    tier = tiers.select("auto").name
    report = scripted_report(lambda c: {"scalar": 9e-3, tier: 3e-3}.get(c.name, 1e-3))
    before = rows.counters()
    sites.run(report, QWEN3, names=["scalar", tier], lengths=[126], depths=[256])
    table = {(row["case"], row["site"], row["size"]): row for row in report.tables["sites"].rows}
    score = table["prefill 126", "score", 64]
    assert score["scalar_us"] == pytest.approx(8000 / 16)
    assert score[f"{tier}_ms"] == pytest.approx(2 / 16 * 16 * 28)
    assert [row[f"{tier}_ratio"] for row in table.values()] == pytest.approx([4] * len(table))
    assert (table["any", "requant", 1024]["calls"], table["any", "rmsnorm", 128]["calls"]) == (2 * 28, 24 * 28)
    for total in report.tables["totals"].rows:
        parts = [row["scalar_ms"] for row in table.values() if row["case"] in ("any", total["case"])]
        assert total["scalar_ms"] == pytest.approx(sum(parts))
    for site in ("score", "softmax", "prob_v", "requant"):  # what was timed is the fast path
        assert rows.counters()[site][tier]["skipped"] == before[site][tier]["skipped"]


def test_our_ratio_is_to_the_fastest_ranked_peer():
    report = scripted_report(None)
    table = report.table("t", "")
    timings = {name: Timing("", seconds, 5, True) for name, seconds in {"intattn": 2, "a": 8, "b": 3, "c": 1}.items()}
    report.standings(table, {"case": "x"}, timings, unranked=["c"])
    assert [(row["ms"], row["ratio"]) for row in table.rows] == [(2000, 1.5), (8000, 4), (3000, 1.5), (1000, 0.5)]
    assert table.bars == {"x": pytest.approx({"intattn": 1, "a": 1 / 4, "b": 2 / 3, "c": 2})}


@pytest.mark.parametrize("peer", attention_peers.PEERS)
def test_each_arrangement_of_a_peer_computes_our_attention(peer):
    pytest.importorskip(peer)
    pytest.importorskip("onnx")
    report = scripted_report(lambda c: 1 if c.name == "intattn" else 3, threads=1)
    attention.on_random(report, QWEN3, lengths=[9], depths=[20], peers=[peer])
    assert not report.skipped
    found = [
        (row["case"], row["keys"], row["ratio"]) for row in report.tables["attention"].rows if row["engine"] == peer
    ]
    assert found == [("prefill", 9, 3), ("decode", 20, 3)]


def test_missing_and_wrong_peers_are_skipped_by_name(monkeypatch):
    def echo(problem, threads):
        return [Arrangement("echo", "q", lambda: lambda: problem.q)]

    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(attention_peers.PEERS, "echo", echo)
    report = scripted_report(lambda c: 1)
    attention.on_random(report, QWEN3, lengths=[9], depths=[], peers=["torch", "echo"])
    assert report.skipped["torch"] == "torch is not installed"
    assert "from ours" in report.skipped["echo (q) on qwen3-0.6b prefill 9"]
    assert [(row["engine"], row["ratio"]) for row in report.tables["attention"].rows] == [("intattn", None)]


def test_options_are_compared_with_their_baselines():
    seconds = {"padding mask": 5, "float padding mask": 6, "wide": 12, "2 threads": 2}
    report = scripted_report(lambda c: seconds.get(c.name, 4))
    attention.beside_itself(report, "s", SHAPES["qwen2.5-0.5b"], 9, 20)
    assert [(r["case"], r["baseline"], r["time_ratio"]) for r in report.tables["comparisons"].rows] == [
        ("padding mask", "no mask", 1.25),
        ("float padding mask", "no mask", 1.5),
        ("wide", "int8", 3),
        ("wide", "int8", 3),
        ("2 threads", "1 thread", 0.5),
    ]

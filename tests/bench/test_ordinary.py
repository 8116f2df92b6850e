"""The ordinary calls and the costs of `bench attention`, with scripted times."""

import io

import pytest

from intattn.bench import attention_peers, costs, ordinary, plot
from intattn.bench.arrangement import Arrangement
from intattn.bench.ordinary import Call
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library


def small(call):
    """With a cap and a window so tight that a peer which ignored or miscounted them would disagree."""
    sizes = {"batch": min(call.batch, 2), "heads": 2, "queries": min(call.queries, 12), "keys": 12}
    return call._replace(**sizes, softcap=min(call.softcap, 0.5), window=min(call.window, 2))


@pytest.mark.parametrize("peer", attention_peers.PEERS)
def test_every_arrangement_of_every_call_computes_our_attention(peer, monkeypatch):
    pytest.importorskip(peer)
    pytest.importorskip("onnx")
    monkeypatch.setattr(attention_peers, "wait_until_idle", lambda: None)
    monkeypatch.setattr(ordinary, "CALLS", list(map(small, ordinary.CALLS)))
    report = scripted_report(lambda c: {peer: 6, "softcap": 3}.get(c.name, 2), threads=1)
    ordinary.run(report, [peer])
    assert not report.skipped
    assert [row["ratio"] for row in report.tables["ordinary"].rows] == [3] * len(ordinary.CALLS)
    assert [(row["baseline"], row["time_ratio"]) for row in report.tables["comparisons"].rows] == [("no softcap", 1.5)]


@pytest.fixture
def scripted(monkeypatch):
    """A run beside two copies of ourselves, of which the faster cannot do a causal call."""

    def copy(name):
        def arrangements(problem, threads):
            if name == "slow" or not problem.causal:
                yield Arrangement(name, "copy", lambda: ordinary.ours(report, name, problem).run)

        return arrangements

    calls = [Call("few queries", 1, 1, 63, 128, 32), Call("few keys", 1, 1, 64, 127, 32)]
    calls += [Call("plain", 1, 1, 64, 128, 32), Call("causal", 1, 1, 128, 128, 32, causal=True)]
    monkeypatch.setattr(ordinary, "CALLS", calls)
    monkeypatch.setattr(attention_peers, "PEERS", {name: copy(name) for name in ("fast", "slow")})
    report = scripted_report(lambda c: {"fast": 0.5, "slow": 8}.get(c.name, 1))
    ordinary.run(report, ["fast", "slow"])
    return report


def test_the_summary_covers_the_larger_calls_and_a_peer_may_be_absent(scripted):
    causal = scripted.tables["ordinary"].rows[-1]
    assert (causal["fast_ms"], causal["fast_setting"], causal["ratio"]) == (None, "absent", 8)
    (summary,) = scripted.tables["ordinary_summary"].rows
    assert list(summary.values()) == [2, pytest.approx(2), 0.5, "plain: 1 x 1 x 64 on 128 x 32"]


def test_the_leads_are_drawn(scripted):
    pytest.importorskip("matplotlib")
    plot.plot(scripted, file := io.BytesIO(), "svg")
    assert b"geometric mean" in file.getvalue()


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
    found = {row["call"]: row["us"] for row in report.tables["empty_call"].rows}
    assert found == pytest.approx({"intattn.attention": 7, "KVCache.attend": 7})

"""`bench sites`, with scripted times."""

import pytest

from intattn import rows, tiers
from intattn.bench.attention import sites
from intattn.bench.harness.shapes import SHAPES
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

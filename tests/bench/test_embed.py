"""`bench embed`, with scripted times."""

import numpy as np
import pytest

import intattn
from intattn.bench import embed
from tests.bench.fakes import needs_library, scripted_report
from tests.encoders import write_encoder

pytestmark = needs_library


def test_speed_runs_and_a_missing_peer_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(embed.PEERS, "absent", (("no_such_module",), None))
    report = scripted_report(lambda contestant: 1)
    embed.run(report, intattn.load_encoder(write_encoder(tmp_path)), ["speed"], ["absent"])
    assert [row["case"] for row in report.tables["speed"].rows] == ["128 mixed texts", "one short query"]
    assert report.skipped == {"absent": "no_such_module is not installed"}


def test_the_measures():
    assert embed.cosines(np.array([[3, 4], [1, 0]], np.int8), np.array([[4, 3], [-2, 0]])) == pytest.approx([0.96, -1])
    assert embed.rank_correlation(np.array([1, 5, 90, 7]), np.array([0, 2, 3, 4])) == pytest.approx(0.8)

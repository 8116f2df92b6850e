"""The parts of `bench model` that show fitted weights and drafts, with scripted times."""

import io

import pytest

from intattn.bench.harness import plot
from intattn.bench.model import divergence, language, speculation
from intattn.bench.model.ours import Source
from intattn.bench.model.prompts import PROMPTS
from intattn.runtime.loading.files import convert_to_file
from tests.bench.fakes import needs_library, scripted_report
from tests.checkpoints import save_llama
from tests.runtime.decoding.test_speculation import REPEATING, set_costs
from tests.runtime.generating import opened, passes

pytestmark = needs_library


def test_formats_race_beside_int8_and_are_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    folder = save_llama(tmp_path, tied=False, max_position_embeddings=64)
    report = scripted_report(lambda c: {"intattn fit4": 1, "intattn fit6": 1.5}.get(c.name, 3), threads=1)
    plan = language.Plan([16], [0], ["speed"], sample=divergence.Sample(None, 40, 1), weights=["fit6", "fit4"])
    language.run(report, Source(str(folder)), plan)
    rows, table = report.tables["variants"].rows, report.tables["model"]
    assert [row["engine"] for row in rows] == ["intattn", "intattn fit6", "intattn fit4"] * 3
    assert rows[0]["MB"] > rows[1]["MB"] > rows[2]["MB"]
    assert table.rows[0]["kl"] < table.rows[1]["kl"] < table.rows[2]["kl"]
    assert table.points["intattn fit4"] == (1, table.rows[2]["kl"])
    plot.plot(report, file := io.BytesIO(), "svg")
    assert b"intattn fit6" in file.getvalue()


def test_the_ratio_is_of_the_time_after_the_first_token(tiny, monkeypatch):
    set_costs(monkeypatch, 0.01, 0.01)
    with passes() as rows:  # each pass takes a second
        row = speculation.race(opened(tiny), None, [REPEATING], speculation.Replies(41), clock=lambda: len(rows))
    assert (row["tokens"], row["plain_per_second"]) == (40, 1)
    assert row["lookup_ratio"] == 40 / (len(rows) - 42) > 2 and row["lookup_kept_share"] > 0.5


def test_every_kind_of_prompt_runs_with_a_draft_model(tmp_path):
    folder = save_llama(tmp_path, tied=False, max_position_embeddings=1024, num_hidden_layers=1)
    report = scripted_report(None, threads=1)
    plan = language.Plan([8], [0], ["speculation"], draft=str(folder), replies=speculation.Replies(8))
    language.run(report, Source(str(folder)), plan)
    rows = report.tables["speculation"].rows
    assert [row["prompt"] for row in rows] == [*PROMPTS, "geometric mean", "16 of those, sampled"]
    assert rows[0]["tokens"] == 7 and rows[-1]["tokens"] <= 16


def test_what_a_model_cannot_do_is_skipped_by_name(tiny, tmp_path):
    convert_to_file(tiny, tmp_path / "file", revision=None, tier=None, threads=None)
    report = scripted_report(None, threads=1)
    language.run(report, Source(str(tmp_path / "file")), language.Plan([8], [0], ["speculation"], weights=["fit4"]))
    assert "float checkpoint" in report.skipped["other formats"] and "context above" in report.skipped["speculation"]

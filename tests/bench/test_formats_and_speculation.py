"""The parts of `bench model` that show fitted weights and drafts, with scripted times."""

import io
from types import SimpleNamespace

import pytest

from intattn.bench import divergence, formats, model, plot, speculation
from intattn.bench.ours import Source
from intattn.bench.prompts import PROMPTS
from intattn.bench.timing import Timing
from intattn.runtime import loading
from tests.bench.fakes import needs_library, scripted_report
from tests.checkpoints import save_llama
from tests.runtime.decoding.test_speculation import REPEATING, set_costs
from tests.runtime.generating import opened, passes

pytestmark = needs_library


def test_formats_race_beside_int8_and_are_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    folder = save_llama(tmp_path, tied=False, max_position_embeddings=64)
    report = scripted_report(lambda c: {"intattn fit4": 1, "intattn fit6": 1.5}.get(c.name, 3), threads=1)
    plan = model.Plan([16], [0], ["speed"], sample=divergence.Sample(None, 40, 1), weights=["fit6", "fit4"])
    model.run(report, Source(str(folder)), plan)
    table = report.tables["formats"]
    assert [(row["weights"], row["own_ratio"]) for row in table.rows] == [("int8", 1), ("fit6", 2), ("fit4", 3)] * 3
    assert table.rows[0]["kl"] < table.rows[1]["kl"] < table.rows[2]["kl"]
    assert table.points["intattn fit4"] == (1, table.rows[2]["kl"])
    assert {row["engine"] for row in report.tables["model"].rows} == {"intattn"}
    plot.plot(report, file := io.BytesIO(), "svg")
    assert b"intattn fit6" in file.getvalue()


def test_only_4_bit_peers_set_that_ratio():
    report, engine = scripted_report(None), SimpleNamespace(config=SimpleNamespace(weights="int8"), weight_bytes=1)
    seconds = {"intattn": 2, "ctranslate2": 1, "openvino-q4_0": 5, "llama.cpp-q4_0": 3}
    timings = {name: Timing("", time, 5, True) for name, time in seconds.items()}
    label = {"case": "decode", "depth": 0}
    formats.record(report, label, {"intattn": SimpleNamespace(engine=engine)}, timings, {"llama.cpp-q4_0": 0.2})
    table = report.tables["formats"]
    assert (table.rows[0]["4_bit_ratio"], table.points) == (1.5, {"llama.cpp Q4_0": (1 / 3, 0.2)})


def test_the_ratio_is_of_the_time_after_the_first_token(tiny, monkeypatch):
    set_costs(monkeypatch, 0.01, 0.01)
    with passes() as rows:  # each pass takes a second
        row = speculation.race(opened(tiny), None, [REPEATING], speculation.Replies(41), clock=lambda: len(rows))
    assert (row["tokens"], row["plain_per_second"]) == (40, 1)
    assert row["lookup_ratio"] == 40 / (len(rows) - 42) > 2 and row["lookup_kept_share"] > 0.5


def test_every_kind_of_prompt_runs_with_a_draft_model(tmp_path):
    folder = save_llama(tmp_path, tied=False, max_position_embeddings=1024, num_hidden_layers=1)
    report = scripted_report(None, threads=1)
    plan = model.Plan([8], [0], ["speculation"], draft=str(folder), replies=speculation.Replies(8))
    model.run(report, Source(str(folder)), plan)
    rows = report.tables["speculation"].rows
    assert [row["prompt"] for row in rows] == [*PROMPTS, "geometric mean", "16 of those, sampled"]
    assert all(row["lookup_ratio"] > 0 and row["draft_ratio"] > 0 for row in rows)


def test_what_a_model_cannot_do_is_skipped_by_name(tiny, tmp_path):
    loading.convert_to_file(tiny, tmp_path / "file", revision=None, tier=None, threads=None)
    report = scripted_report(None, threads=1)
    model.run(report, Source(str(tmp_path / "file")), model.Plan([8], [0], ["speculation"], weights=["fit4"]))
    assert "float checkpoint" in report.skipped["other formats"] and "context above" in report.skipped["speculation"]

"""`bench server`, with scripted times."""

import sys

import pytest

from intattn.bench.model import server
from tests.bench.fakes import needs_library, scripted_report
from tests.runtime.generating import opened

pytestmark = needs_library


@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads memory as Linux shows it")
def test_the_server_answers_every_part(tiny):
    """`throughput` raises unless each reply has its full length."""
    report = scripted_report(lambda contestant: 1)
    server.constraint_cost(report, opened(tiny), 4)
    with server.serving([f"--model={tiny}", "--threads=1"]) as running:
        server.throughput(report, opened(tiny), running, 4)
        server.fairness(report, opened(tiny), running, 100)
        server.soak(report, running, 40)
    alone, *others = report.tables["fairness"].rows
    assert alone["most_passes"] == 1 and [row["beside"] for row in others] == ["a prompt of 100 tokens", "64 choices"]
    last = report.tables["soak"].rows[-1]
    assert (last["requests"], last["other_status"]) == (40, 0) and min(last["answered"], last["left"], last["MiB"]) > 0


def test_the_server_is_not_imported_from_the_working_folder(tiny, tmp_path, monkeypatch):
    (tmp_path / "uvicorn.py").write_text("raise SystemExit('imported from the working folder')")
    monkeypatch.chdir(tmp_path)
    with server.serving([f"--model={tiny}", "--threads=1"]) as running:
        assert running.post({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})[0] == 200

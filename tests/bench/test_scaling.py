"""`bench scaling`, with scripted times."""

from intattn.bench import scaling
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library


def test_each_case_runs_at_its_size_and_at_ten_times_that():
    report = scripted_report(lambda contestant: int(contestant.name))
    scaling.run(report, depth=30, length=4)
    rows = report.tables["comparisons"].rows
    assert [(row["baseline"], row["case"]) for row in rows] == [("30", "300")] * 4 + [("4", "40")] * 3
    assert {row["time_ratio"] for row in rows} == {10}

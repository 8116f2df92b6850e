"""`bench scaling`"""

from intattn.bench.model import scaling
from tests.bench.fakes import needs_library, scripted_report
from tests.runtime.generating import passes

pytestmark = needs_library


def test_a_case_does_about_one_row_for_each_unit_of_its_work_at_both_sizes():
    def rows_per_unit(contestant):
        with passes() as rows:
            contestant.run()
        return sum(rows) / contestant.work

    report = scripted_report(rows_per_unit)
    scaling.run(report, depth=30, length=4)
    rows = report.tables["comparisons"].rows
    assert [(row["baseline"], row["case"]) for row in rows] == [("30", "300")] * 4 + [("4", "40")] * 3
    assert all(0.8 < row["time_ratio"] < 1.25 for row in rows), rows

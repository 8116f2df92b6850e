"""The manual's regression test is run as it stands."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "regression-tests.md"


def run_example(source):
    names = {}
    exec(source, names)
    names["test_the_reply_has_not_changed"]()


@pytest.mark.hub
def test_the_regression_test_passes_and_notices_a_change():
    (source,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    run_example(source)
    with pytest.raises(AssertionError):
        run_example(source.replace("friendly", "polite"))

"""The manual's regression test is run as it stands."""

import json
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "regression-tests.md").read_text("utf-8")


def run_example(source, folder):
    names = {"__file__": str(folder / "test_app.py")}
    exec(source, names)
    names["test_the_reply_has_not_changed"]()


@pytest.mark.hub
def test_the_regression_test_passes_and_says_what_changed(tmp_path, monkeypatch):
    source, failure = re.findall(r"```\w+\n(.*?)\n```", PAGE, re.DOTALL)
    monkeypatch.setenv("UPDATE_PINS", "1")
    run_example(source, tmp_path)
    assert f"`{json.loads((tmp_path / 'flat-tyres.json').read_text())['chain'][-1]}`" in PAGE
    monkeypatch.delenv("UPDATE_PINS")
    run_example(source, tmp_path)
    with pytest.raises(pytest.fail.Exception) as caught:
        run_example(source.replace("friendly", "polite"), tmp_path)
    assert str(caught.value) == failure

from pathlib import Path

import pytest


@pytest.fixture
def _among_the_fixtures(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "fixtures")  # they name each other by relative paths

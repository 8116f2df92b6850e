import json

import pytest

import intattn
from tests.audit.results import save_model, true_results
from tests.cli.conftest import refusal, result, run  # noqa: F401


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return intattn.load(save_model(tmp_path_factory.mktemp("audited")), threads=1)


@pytest.fixture(scope="session")
def samples(model):
    return true_results(model)


@pytest.fixture
def judge(run, tmp_path):  # noqa: F811
    """The command's verdicts on a file's bytes, or on one JSON value."""

    def judge(saved, *flags):
        (path := tmp_path / "saved").write_bytes(saved if isinstance(saved, bytes) else json.dumps(saved).encode())
        return [json.loads(line) for line in run("verify", path, "--json", "--threads", 1, *flags)[1].splitlines()]

    return judge

"""What release 3801a21 stored opens, continues and verifies with the same bits. write_first_fixtures.py made it."""

import hashlib
import json
import pickle
from pathlib import Path

import pytest

import intattn
from intattn.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = json.loads((FIXTURES / "models.json").read_text())

pytestmark = pytest.mark.usefixtures("_among_the_fixtures")


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture(params=["its file", "converted afresh"])
def model(request, name):
    return intattn.load(f"{name}.safetensors" if request.param == "its file" else name)


def receipts_of(name):
    return [json.loads(line) for line in Path(f"{name}.receipts.jsonl").read_text().splitlines()]


def test_the_digest_is_the_same(name, model):
    assert model.digest == MODELS[name]["digest"]


def test_converting_writes_the_same_file(name, tmp_path):
    assert main(["convert", str(tmp_path / "again"), "--model", name]) == 0
    assert (tmp_path / "again").read_bytes() == Path(f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize("tier", intattn.available_tiers())
def test_a_saved_state_continues(name, tier):
    blob = Path(f"{name}.state").read_bytes()
    sequence = intattn.load(f"{name}.safetensors", tier=tier).restore(blob)
    assert sequence.save() == blob
    assert hashlib.sha256(sequence.feed([1, 2, 3]).astype("<i4").tobytes()).hexdigest() == MODELS[name]["continued"]


def test_the_same_tokens_save_the_same_state(name, model):
    sequence = model.sequence()
    sequence.feed(model.encode("the state of the release"))
    assert sequence.save() == Path(f"{name}.state").read_bytes()


def test_receipts_verify_and_are_written_again_alike(name, model):
    for receipt in receipts_of(name):
        assert model.verify(receipt).digest == receipt["chain"][-1]
        assert model.generate(receipt["prompt"], **receipt["settings"]).receipt == receipt


def test_the_command_verifies_a_receipt(name, tmp_path):
    (tmp_path / "receipt").write_text(json.dumps(receipts_of(name)[1]))
    assert main(["verify", str(tmp_path / "receipt")]) == 0


def test_a_pickled_model_reopens():
    model, receipt = pickle.loads(Path("model.pickle").read_bytes()), receipts_of("llama")[1]
    assert (model.name, model.digest) == ("llama", MODELS["llama"]["digest"])
    assert model.generate(receipt["prompt"], **receipt["settings"]).receipt == receipt

"""What release e5ddcb5 stored opens, continues and verifies with the same bits. write_second_fixtures.py made it."""

import json
import pickle

import pytest

import intattn
from intattn.cli import main
from tests.release.write_second_fixtures import (
    ENCODERS,
    EXPORTS,
    FIXTURES,
    MODELS,
    SECOND,
    encoder_results,
    sha256,
)

EXPECTED = json.loads((FIXTURES / SECOND / "expected.json").read_text())
FILES = {name: SECOND / f"{name}.safetensors" for name in MODELS} | {"llama": "llama.safetensors"}

pytestmark = pytest.mark.usefixtures("_among_the_fixtures")


def receipts_of(name):
    return [json.loads(line) for line in (FIXTURES / SECOND / f"{name}.receipts.jsonl").read_text().splitlines()]


def test_the_receipts_hold_every_field_of_version_2():
    receipts = [receipt for name in FILES for receipt in receipts_of(name)]
    found = {field for receipt in receipts for field in (*receipt, *receipt["model"], *receipt["settings"])}
    later = "context reading masks adapter weights presence_penalty frequency_penalty logit_bias schema regex grammar"
    assert found >= set(later.split())


@pytest.mark.parametrize(
    ("name", "flags"), [*MODELS.items(), *((name, ["--model", f"second/{name}"]) for name in ENCODERS)]
)
def test_converting_writes_the_same_file(name, flags, tmp_path):
    assert main(["convert", str(tmp_path / "again"), *flags]) == 0
    assert (tmp_path / "again").read_bytes() == (SECOND / f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize("name", EXPORTS)
def test_exporting_writes_the_same_file(name, tmp_path):
    assert main(["export", str(tmp_path / "again"), "--model", EXPORTS[name]]) == 0
    assert (tmp_path / "again").read_bytes() == (SECOND / f"{name}.export").read_bytes()
    assert main(["info", str(SECOND / f"{name}.export")]) == 0


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_digest_and_its_saved_state_continues(name):
    blob, expected = (SECOND / f"{name}.state").read_bytes(), EXPECTED["models"][name]
    for tier in intattn.available_tiers():
        model = intattn.load(FILES[name], tier=tier)
        sequence = model.restore(blob)
        assert (model.digest, sequence.save()) == (expected["digest"], blob)
        assert sha256(sequence.feed([1, 2, 3])) == expected["continued"]


@pytest.mark.parametrize(("name", "path"), [*FILES.items(), *((name, SECOND / f"{name}.export") for name in EXPORTS)])
def test_receipts_verify(name, path):
    model = intattn.load(path)
    for receipt in receipts_of(name):
        out = model.verify(receipt)
        assert (out.text, out.digest, out.receipt["version"]) == (
            receipt["text"],
            receipt["chain"][-1],
            receipt["version"],
        )


@pytest.mark.parametrize("name", FILES)
def test_a_reply_without_masks_is_generated_again_alike(name):
    for receipt in (receipt for receipt in receipts_of(name) if "masks" not in receipt):
        model = intattn.load(FILES[name], context=receipt.get("context"))
        assert model.generate(receipt["prompt"], **receipt["settings"]).receipt["chain"] == receipt["chain"]


@pytest.mark.parametrize("name", FILES)
def test_the_command_verifies_receipts_by_the_model_that_they_name(name):
    assert main(["verify", str(SECOND / f"{name}.receipts.jsonl")]) == 0


def test_the_command_verifies_batch_results_and_the_servers_answers():
    assert main(["verify", str(SECOND / "results.jsonl")]) == 0


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_the_same_results(name):
    encoder = intattn.load_encoder(SECOND / f"{name}.safetensors")
    assert {"digest": encoder.digest, "results": encoder_results(encoder)} == EXPECTED["encoders"][name]


def test_a_pickled_model_reopens_with_its_options():
    model, receipt = pickle.loads((SECOND / "model.pickle").read_bytes()), receipts_of("adapted")[0]
    assert (model.adapter.name, model.config.context, model.draft.name) == ("second/adapter", 100, "llama")
    assert model.generate(receipt["prompt"], **receipt["settings"]).receipt == receipt


def test_a_pickled_encoder_reopens():
    encoder = pickle.loads((SECOND / "encoder.pickle").read_bytes())
    assert encoder_results(encoder) == EXPECTED["encoders"]["embedder"]["results"]

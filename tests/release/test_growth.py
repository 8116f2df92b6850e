"""A copy of the package that has gained a row in each table keeps every promise, and this one calls its files newer."""

import json

import pytest

import intattn
from tests.release.grown import LATER, grow, run_in
from tests.release.test_stored import FIXTURES, MODELS

PROGRAM = """
import dataclasses, json, sys
import intattn
from intattn.cli import main
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.runtime.converted import tensors_of, write_model

old = json.loads(open("llama.receipts.jsonl").readline())
model = intattn.load("llama.safetensors")
found = {"digests": [model.digest, intattn.load("llama").digest], "old": model.verify(old).receipt == old}
found["state"] = len(model.restore(open("llama.state", "rb").read()))

found["receipts"] = [model.generate(old["prompt"], **old["settings"], novel=value).receipt for value in (0, 1, 2)]
model.verify(found["receipts"][1])
try:
    model.verify(found["receipts"][1] | {"settings": found["receipts"][2]["settings"]})
except intattn.ReceiptError as error:
    found["altered"] = str(error)

source = Checkpoint.open("llama")
tensors, config = tensors_of(source), dataclasses.replace(source.config, novel=1)
with open(f"{sys.argv[1]}/field", "wb") as file:
    found["digests"].append(write_model(file, config, tensors, source.text_assets, name="novel", revision=None))
found["config"] = intattn.load(f"{sys.argv[1]}/field").config == config

assert main(["convert", f"{sys.argv[1]}/format", "--model", "llama", "--weights", "novel8"]) == 0
found["receipts"].append(intattn.load(f"{sys.argv[1]}/format").generate([1], max_tokens=1).receipt)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """What the copy found, and the folder of the model files in which it used its new field and format."""
    folder = grow(tmp_path_factory.mktemp("grown"))
    return json.loads(run_in(folder, PROGRAM, folder).splitlines()[-1]), folder


def test_old_files_stay_valid(grown):
    found, _ = grown
    assert found["digests"][:2] == [MODELS["llama"]["digest"]] * 2
    assert found["old"] and found["state"] > 0


def test_the_new_setting_is_in_the_receipt_and_its_chain_unless_it_is_at_its_default(grown):
    found, _ = grown
    receipts = found["receipts"][:3]
    assert receipts[0] == json.loads((FIXTURES / "llama.receipts.jsonl").read_text().splitlines()[0])
    assert [(receipt["version"], receipt["settings"]["novel"]) for receipt in receipts[1:]] == [(LATER, 1), (LATER, 2)]
    assert len({receipt["chain"][-1] for receipt in receipts}) == 3
    assert "its chain starts from" in found["altered"]


def test_the_new_config_field_is_in_the_file_and_its_digest(grown):
    found, _ = grown
    assert found["config"] and found["digests"][2] != found["digests"][0]


def test_the_new_weight_format_is_in_the_receipt_and_raises_its_version(grown):
    receipt = grown[0]["receipts"][3]
    assert (receipt["version"], receipt["model"]["weights"]) == (LATER, "novel8")


def test_this_release_calls_them_newer(grown):
    found, folder = grown
    for name, finding in (("field", "the unknown field 'config.novel'"), ("format", f"format version {LATER}")):
        with pytest.raises(ValueError, match=f"newer than this release.*{finding}"):
            intattn.load(folder / name)
    for receipt in found["receipts"][1:]:
        with pytest.raises(intattn.UncheckedReceiptError, match="newer than this release"):
            intattn.load(FIXTURES / "llama.safetensors").verify(receipt)

"""A copy of the package that has gained a config field and a setting, and no other line, keeps every promise."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import intattn
from tests.release.test_stored import FIXTURES, MODELS

PROGRAM = """
import dataclasses, json, sys
import intattn
from intattn.runtime.checkpoint.convert import convert
from intattn.runtime.checkpoint.reader import Checkpoint
from intattn.runtime.formats.model_file import write_model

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
tensors, config = convert(source, intattn.tiers.backend(None), 1), dataclasses.replace(source.config, novel=1)
with open(sys.argv[1], "wb") as file:
    found["digests"].append(write_model(file, config, tensors, source.text_assets, name="novel", revision=None))
found["config"] = intattn.load(sys.argv[1]).config == config
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """What the copy found, and a model file in which it used its new field."""
    folder = tmp_path_factory.mktemp("grown")
    for part in intattn.__path__:  # an editable install keeps the C library apart
        shutil.copytree(part, folder / "intattn", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    last_field = "    stop_tokens: tuple[int, ...] = ()\n"
    for name in ("config.py", "decoding/settings.py"):
        path = folder / "intattn/runtime" / name
        path.write_text(path.read_text().replace(last_field, last_field + "    novel: int = 0\n"))
    # Without `site`, no editable install can lead the imports back to the source.
    start = f"import sys; sys.path[:] = {[str(folder), *sys.path]!r}"
    command = [sys.executable, "-S", "-c", start + PROGRAM, folder / "novel.safetensors"]
    done = subprocess.run(command, cwd=FIXTURES, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), Path(command[-1])


def test_old_files_stay_valid(grown):
    found, _ = grown
    assert found["digests"][:2] == [MODELS["llama"]["digest"]] * 2
    assert found["old"] and found["state"] > 0


def test_the_new_setting_is_in_the_receipt_and_its_chain_unless_it_is_at_its_default(grown):
    found, _ = grown
    receipts = found["receipts"]
    assert receipts[0] == json.loads((FIXTURES / "llama.receipts.jsonl").read_text().splitlines()[0])
    assert [(receipt["version"], receipt["settings"]["novel"]) for receipt in receipts[1:]] == [(2, 1), (2, 2)]
    assert len({receipt["chain"][-1] for receipt in receipts}) == 3
    assert "its chain starts from" in found["altered"]


def test_the_new_config_field_is_in_the_file_and_its_digest(grown):
    found, _ = grown
    assert found["config"] and found["digests"][2] != found["digests"][0]


def test_a_reader_without_them_names_them(grown):
    found, model_file = grown
    with pytest.raises(ValueError, match="unknown field 'novel'"):
        intattn.load(model_file)
    with pytest.raises(intattn.ReceiptError, match="unknown setting 'novel'"):
        intattn.load(FIXTURES / "llama.safetensors").verify(found["receipts"][1])

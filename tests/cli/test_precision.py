"""--precision, in each command that loads a model."""

import json

import numpy as np
import pytest

import intattn
from tests.encoders import write_encoder
from tests.runtime.generating import opened

FAST = ("--precision", "fast")


@pytest.fixture(scope="module")
def fast(tiny):
    return opened(tiny, precision="fast")


def test_generate_and_a_batch(result, run, generate, fast, tmp_path):
    expected = fast.generate("Hi", max_tokens=4).digest
    assert result(*generate, *FAST, "--raw", "Hi")["digest"] == expected != result(*generate, "--raw", "Hi")["digest"]
    (tmp_path / "batch").write_text('{"prompt": "Hi", "raw": true}')
    assert json.loads(run(*generate, *FAST, "--batch", tmp_path / "batch")[1])["digest"] == expected


def test_eval(result, tiny, fast, tmp_path):
    (tmp_path / "text").write_text("The tide comes in twice a day.")
    facts = result("eval", tmp_path / "text", "--model", tiny, *FAST)
    assert (facts["precision"], facts["digest"]) == ("fast", fast.digest) and 0 < facts["kl"] < 0.005


@pytest.mark.parametrize("command", ["convert", "export"])
def test_files(result, refusal, tiny, fast, tmp_path, command):
    path = tmp_path / "model.safetensors"
    for facts in (result(command, path, "--model", tiny, *FAST), result("info", path)):
        assert (facts["precision"], facts["digest"]) == ("fast", fast.digest)
    assert result("info", path, "--precision", "int8")["digest"] == opened(tiny).digest
    assert "one of int8, fast" in refusal("info", path, "--precision", "wide")


def test_embed(result, tmp_path):
    folder, output = write_encoder(tmp_path / "bert"), tmp_path / "vectors.npy"
    (tmp_path / "texts").write_text("a cat\n")
    facts = result("embed", tmp_path / "texts", "-o", output, "--model", folder, *FAST)
    encoder = intattn.load_encoder(folder, precision="fast")
    assert (facts["precision"], facts["digest"]) == ("fast", encoder.digest)
    assert np.array_equal(np.load(output), encoder.embed(["a cat"]))


def test_verify_finds_each_receipts_precision_unless_it_is_told_one(run, result, tiny, fast, tmp_path):
    def verdicts(*flags):
        lines = map(json.loads, run("verify", receipts, "--json", *flags)[1].splitlines())
        return [line.get("precision", "int8") if line["valid"] else line["error"] for line in lines]

    plain, receipts, file = opened(tiny), tmp_path / "receipts.jsonl", tmp_path / "fast.safetensors"
    receipts.write_text("\n".join(json.dumps(model.generate("Hi", max_tokens=3).receipt) for model in (plain, fast)))
    result("convert", file, "--model", tiny, *FAST)
    for flags in ((), ("--model", tiny), ("--model", file), ("--model", plain.identity.source)):
        assert verdicts(*flags) == ["int8", "fast"]
    assert ["in fast precision" in line for line in run("verify", receipts)[1].splitlines()] == [False, True]
    for flags in (("--precision", "int8"), ("--digest", plain.digest)):
        first, second = verdicts(*flags)
        assert first == "int8" and "names the precision fast" in second and run("verify", receipts, *flags)[0] == 1
    for flags in (FAST, ("--digest", fast.digest)):
        first, second = verdicts(*flags)
        assert "another model" in first and second == "fast"

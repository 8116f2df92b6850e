"""The options of `load`, as flags of each command that takes them."""

import inspect
import io
import json
import shutil

import numpy as np
import pytest

import intattn
from tests.checkpoints import save_adapter, save_llama
from tests.cli.conftest import changed
from tests.release.interface import command_flags
from tests.runtime.generating import opened

TEXT = "the cat sat on the mat\nand then it left\n" * 4
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny)


@pytest.fixture(scope="module")
def tuned(tiny, adapter, tmp_path_factory):
    """A checkpoint with the adapter beside it."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tuned") / "model")
    return shutil.copytree(adapter, folder, dirs_exist_ok=True)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def perplexity(model):
    return np.exp(-model.score(model.encode(TEXT)).mean())


@pytest.mark.parametrize("command", ["generate", "chat", "eval"])
def test_each_option_of_load_is_a_flag(command):
    options = inspect.signature(intattn.load).parameters.keys() - ({"draft"} if command == "eval" else set())
    assert {f"--{name}" for name in options} <= command_flags()[command].keys()


def test_generate_and_chat_take_an_adapter_or_leave_it_out(tiny, adapter, tuned, result, monkeypatch):
    base, merged = (opened(tiny, adapter=choice).chat(HI, max_tokens=2).digest for choice in (None, adapter))
    assert base != merged
    for flags, expected in (([tiny, "--adapter", adapter], merged), ([tuned], merged), ([tuned, "--no-adapter"], base)):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        for command in (["generate", "Hi"], ["chat"]):
            assert result(*command, "--max-tokens", 2, "--model", *flags)["digest"] == expected


def test_verify_loads_the_receipts_adapter(adapter, generate, run, result, tmp_path):
    result(*generate, "Hi", "--adapter", adapter, "--receipt", receipt := tmp_path / "receipt.json")
    assert result("verify", receipt)["adapter"] == str(adapter)
    assert f" with adapter {adapter}; " in run("verify", receipt)[1]


def test_a_receipt_adds_no_adapter_to_the_model_that_is_insisted_on(tiny, adapter, tuned, generate, run, tmp_path):
    moved = shutil.copytree(adapter, tmp_path / "adapter")
    run(*generate, "Hi", "--adapter", moved, "--receipt", receipt := tmp_path / "receipt.json")
    status, out, err = run("verify", receipt, "--model", tiny, "--json")
    assert (status, json.loads(out)["valid"]) == (1, False) and f"{str(moved)!r}, which --adapter adds" in err
    shutil.rmtree(moved)
    assert "--adapter give other places" in run("verify", receipt)[2]
    for flags in (["--adapter", adapter], ["--model", tiny, "--adapter", adapter], ["--model", tuned]):
        assert run("verify", receipt, *flags)[0] == 0


def test_a_receipt_of_the_base_model_verifies_beside_an_adapter(tuned, generate, result, tmp_path):
    result(
        *changed(generate, "--model", tuned), "Hi", "--no-adapter", "--receipt", receipt := tmp_path / "receipt.json"
    )
    assert result("verify", receipt) == result("verify", receipt, "--model", tuned)
    assert "adapter" not in result("verify", receipt)


def test_convert_merges_an_adapter(tiny, adapter, tuned, generate, result, tmp_path):
    path, receipt = tmp_path / "model.safetensors", tmp_path / "receipt.json"
    assert result("convert", path, "--model", tuned, "--no-adapter")["digest"] == opened(tiny).digest
    facts = result("convert", path, "--model", tiny, "--adapter", adapter)
    assert (facts["digest"], facts["adapter"]) == (opened(tiny, adapter=adapter).digest, str(adapter))
    result(*changed(generate, "--model", path), "Hi", "--receipt", receipt)
    by_names, by_file = result("verify", receipt), result("verify", receipt, "--model", path)
    assert by_names == by_file | {"model": str(tiny), "adapter": str(adapter)} and "adapter" not in by_file


def test_eval_merges_the_adapter_into_both_passes(tiny, adapter, tuned, text, result, tmp_path):
    result("convert", path := tmp_path / "model.safetensors", "--model", tiny, "--adapter", adapter)
    base, merged = (perplexity(opened(tiny, adapter=choice)) for choice in (None, adapter))
    assert base != pytest.approx(merged, rel=0.05)
    for flags, integer, floating in (
        ([tiny, "--adapter", adapter], merged, merged),
        ([tuned], merged, merged),
        ([tuned, "--no-adapter"], base, base),
        ([path, "--reference", tiny], merged, merged),
        ([path, "--reference", tuned, "--no-adapter"], merged, base),
    ):
        figures = result("eval", text, "--model", *flags)
        assert (figures["perplexity"], figures["float_perplexity"]) == (integer, pytest.approx(floating, rel=0.02))


def test_context_reaches_as_far_as_yarn_does(text, result, refusal, tmp_path):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    folder = save_llama(tmp_path / "yarn", max_position_embeddings=64, rope_scaling=yarn)
    generate = "generate", "--prompt-file", text, "--max-tokens", 2, "--model", folder
    assert "--context" in refusal(*generate)
    result(*generate, "--context", 256, "--receipt", receipt := tmp_path / "receipt.json")
    assert result("verify", receipt)["valid"]
    assert "between 1 and 256" in refusal(*generate, "--context", 257)
    assert result("eval", text, "--model", folder)["window"] == 64
    figures = result("eval", text, "--model", folder, "--context", 256)
    assert figures["perplexity"] == perplexity(opened(folder, context=256))
    assert figures["perplexity"] == pytest.approx(figures["float_perplexity"], rel=0.03)

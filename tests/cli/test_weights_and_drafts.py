"""--weights, --draft and --no-speculate."""

import json

import pytest

import intattn
from tests.checkpoints import save_llama

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("short"), tied=False, max_position_embeddings=48)


def test_verify_rebuilds_the_format_that_a_receipt_names(short, result, refusal, tmp_path, monkeypatch):
    receipt, file = tmp_path / "receipt.json", tmp_path / "fit4.safetensors"
    out = result("generate", "Hi", "--model", short, "--weights", "fit4", "--max-tokens", 4, "--receipt", receipt)
    assert out["digest"] == intattn.load(short, weights="fit4").chat(HI, max_tokens=4).digest
    assert result("convert", file, "--model", short, "--weights", "fit4")["weights"] == "fit4"
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "another machine"))
    for flags in ([], ["--model", short], ["--model", file]):
        verdict = result("verify", receipt, *flags)
        assert (verdict["digest"], verdict["weights"]) == (out["digest"], "fit4")
    assert "names fit4 weights" in refusal("verify", receipt, "--weights", "int8")
    stored = json.loads(receipt.read_text())
    del stored["model"]["weights"]
    receipt.write_text(json.dumps(stored | {"version": 1}))
    assert "another model" in refusal("verify", receipt)


def test_eval_measures_the_format(short, result, tmp_path):
    (tmp_path / "text").write_text("the cat sat on the mat\n" * 4)
    plain, coarse = (result("eval", tmp_path / "text", "--model", short, "--weights", w) for w in ("int8", "fit4"))
    assert coarse["weights"] == "fit4" and 5 * plain["kl"] < coarse["kl"] < 0.2


def test_drafts_change_no_output_and_a_bad_one_is_named(generate, short, result, refusal, tmp_path):
    plain = result(*generate, "Hi", "--no-speculate")
    assert result(*generate, "Hi") == result(*generate, "Hi", "--draft", short) == plain
    stranger = save_llama(tmp_path / "stranger", tokenizer=False, vocab_size=300)
    assert "stranger' has another vocabulary" in refusal(*generate, "Hi", "--draft", stranger)
    assert "not allowed with" in refusal(*generate, "Hi", "--draft", short, "--no-speculate")

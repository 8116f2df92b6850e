"""convert, eval and info, and the one line that any command prints for a fault."""

import json
import shutil
import subprocess
import sys

import pytest

import intattn
from intattn import cli, tiers
from intattn.tiers import selection
from tests.checkpoints import FAMILIES, edit_json

TEXT = "the cat sat on the mat\nand then it left\n" * 4
LACKED_TIER = next(name for name in tiers.PRIORITY if name not in intattn.available_tiers())


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def converted(tiny, tmp_path, result):
    result("convert", tmp_path / "tiny.safetensors", "--model", tiny)
    return tmp_path / "tiny.safetensors"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help(run, command):
    assert command in run("--help")[1]
    status, out, _ = run(command, "--help")
    assert status == 0 and out.startswith(f"usage: intattn {command}")


def test_version_as_a_program():
    done = subprocess.run([sys.executable, "-m", "intattn", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"intattn {intattn.__version__} (arithmetic version 1)\n"


def test_bad_usage(refusal):
    assert "'genrate'" in refusal("genrate")
    assert "--threads" in refusal("info", "--threads", "many")
    assert "give a PROMPT" in refusal("generate")
    assert "cannot go with --batch" in refusal("generate", "Hi", "--batch", "lines")
    assert "must be a JSON object" in refusal("chat", "--template-args", "[]")
    assert "not allowed with" in refusal("chat", "--adapter", "a", "--no-adapter")


def test_a_missing_model(refusal, tmp_path):
    assert "no such folder" in refusal("generate", "hi", "--model", tmp_path / "absent")
    assert "no such file" in refusal("generate", "hi", "--model", tmp_path / "absent.safetensors")
    assert "has no config.json" in refusal("generate", "hi", "--model", tmp_path)


@pytest.mark.parametrize(
    "command", [["generate", "hi"], ["embed", __file__], ["convert", "file"], ["serve", "--port", 0]]
)
def test_an_unsupported_architecture_gets_every_family_and_a_checkpoint_that_works(
    refusal, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "deberta"}')
    line = refusal(*command, "--model", tmp_path)
    named = "unsupported architecture: model_type 'deberta'", *FAMILIES, "xlm-roberta", "docs/models.md"
    assert all(name in line for name in (*named, intattn.DEFAULT_MODEL, intattn.DEFAULT_ENCODER))


def test_a_damaged_model_file(refusal, converted):
    data = converted.read_bytes()
    converted.write_bytes(data[:-1000])
    assert " is truncated: " in refusal("generate", "hi", "--model", converted)
    converted.write_bytes(data[:100_000] + bytes(8) + data[100_008:])
    assert " is corrupted: " in refusal("generate", "hi", "--model", converted)


def test_a_token_id_out_of_range(refusal, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["post_processor"]["special_tokens"]["<s>"]["ids"] = [9999]
    edit_json(folder / "tokenizer.json", **tokenizer)
    (tmp_path / "text").write_text(TEXT)
    assert "9999" in refusal("generate", "--raw", "hi", "--model", folder)
    assert "9999" in refusal("eval", tmp_path / "text", "--model", folder)


def test_a_prompt_longer_than_the_context(refusal, tiny):
    line = refusal("generate", "x" * 600, "--model", tiny)
    assert "context" in line and "512" in line


def test_a_tier_that_the_cpu_lacks(refusal, run, tiny):
    assert f"tier '{LACKED_TIER}' cannot run here" in refusal("generate", "hi", "--model", tiny, "--tier", LACKED_TIER)
    status, out, err = run("info", "--tier", LACKED_TIER)
    assert status == 1 and "tier: none" in out and "cannot run here" in err


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (KeyboardInterrupt(), "interrupted"),
        (MemoryError(), "out of memory"),
        (PermissionError(13, "Permission denied", "x"), "x: Permission denied"),
        (TypeError("two\nlines"), "two lines"),
    ],
)
def test_other_faults(refusal, monkeypatch, fault, line):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(tiers, "explain", fail)
    assert refusal("info") == f"intattn: {line}"


def test_convert_is_reproducible(result, tiny, converted):
    first = converted.read_bytes()
    converted.chmod(0o600)
    mode = converted.stat().st_mode
    facts = result("convert", converted, "--model", tiny, "--tier", intattn.available_tiers()[-1], "--threads", 3)
    assert (converted.read_bytes(), converted.stat().st_mode) == (first, mode)
    assert (facts["digest"], facts["bytes"]) == (intattn.load(tiny).digest, len(first))


def test_convert_destroys_nothing_and_leaves_nothing(refusal, tiny, tmp_path, converted):
    for output in (tiny / "model.safetensors", tmp_path):
        assert "is not replaced" in refusal("convert", output, "--model", tiny)
    assert "cannot write" in refusal("convert", tmp_path / "absent" / "out", "--model", tiny)
    assert "no such folder" in refusal("convert", tmp_path / "out", "--model", tmp_path / "absent")
    assert "standard output" in refusal("convert", "-", "--model", tiny)
    assert "is a file" in refusal("convert", tmp_path / "out", "--model", converted)
    assert list(tmp_path.iterdir()) == [converted]


def test_eval(run, result, tiny, text, converted):
    options = "--window", 32, "--windows", 3
    figures = result("eval", text, "--model", tiny, *options)
    assert (figures["tokens"], figures["windows"]) == (96, 3)
    assert figures["perplexity"] == pytest.approx(figures["float_perplexity"], rel=0.1)
    assert result("eval", text, "--model", converted, "--reference", tiny, *options) == figures
    assert f"{figures['kl']:.5f} nats" in run("eval", text, "--model", tiny, *options)[1]
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert result("eval", text, "--model", tiny, *options) == figures


def test_eval_refusals(refusal, tiny, text, converted, tmp_path):
    assert "between 2 and 512" in refusal("eval", text, "--model", tiny, "--window", 513)
    assert "windows" in refusal("eval", text, "--model", tiny, "--windows", 0)
    other = shutil.copytree(tiny, tmp_path / "other")
    edit_json(other / "config.json", rope_theta=5)
    assert "another config" in refusal("eval", text, "--model", converted, "--reference", other)
    assert "cannot read" in refusal("eval", tmp_path / "absent", "--model", tiny)
    text.write_text("")
    assert "is empty" in refusal("eval", text, "--model", tiny)


def test_eval_gives_perplexity_from_a_file_alone(run, result, tiny, text, converted):
    alone, both = (result("eval", text, "--model", model, "--window", 50) for model in (converted, tiny))
    assert alone["perplexity"] == both["perplexity"] and alone["tokens"] == both["tokens"] and "kl" not in alone
    assert f"{alone['perplexity']:.3f}\n" in run("eval", text, "--model", converted, "--window", 50)[1]


def test_info_describes_and_checks_a_model_file(run, result, refusal, tiny, converted, tmp_path):
    facts, model = result("info", converted), intattn.load(converted)
    assert (facts["digest"], facts["weights"], facts["format"], facts["layers"]) == (model.digest, "int8", 1, 3)
    assert model.digest in run("info", converted)[1]
    data = bytearray(converted.read_bytes())
    data[len(data) // 2] ^= 1
    (damaged := tmp_path / "damaged.safetensors").write_bytes(data)
    assert "corrupted" in refusal("info", damaged)
    assert "not a model file" in refusal("info", tiny)


def test_info(run, result):
    best = intattn.available_tiers()[0]
    options = "--tier", best, "--threads", 3, "--head-dim", 600, "--kinds", "causal", "softcap"
    facts, expected = result("info", *options), intattn.explain(head_dim=600, kinds=["causal", "softcap"], tier=best)
    assert (facts["tiers"], facts["tier"], facts["threads"]) == (intattn.available_tiers(), best, 3)
    assert facts["explanation"]["refused_paths"] == expected.refused_paths != {}
    assert (facts["notice"] is None) == (best != "numba")
    assert str(expected) in run("info", *options)[1]


def test_info_without_the_c_library(run, monkeypatch):
    monkeypatch.setattr(selection, "_native", lambda: None)
    for name in ("cpu_features", "_runnable"):  # past their caches, which later tests share
        monkeypatch.setattr(selection, name, getattr(selection, name).__wrapped__)
    monkeypatch.delenv("INTATTN_TIER", raising=False)
    status, out, err = run("info")
    assert (status, err) == (0, "")
    assert "tier: numba" in out and "install a C compiler" in out

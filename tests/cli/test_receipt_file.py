"""Where receipts go, and what they must never replace."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from intattn.cli.receipt_file import check_destination, write_receipt
from tests.platforms import needs_posix
from tests.runtime.generating import opened, passes


def verifies(tiny, line):
    return len(opened(tiny).verify(json.loads(line)).tokens) == 4


@needs_posix("symbolic links")
def test_a_receipt_replaces_nothing_else(tiny, generate, refusal, result, tmp_path):
    weights = shutil.copy(tiny / "model.safetensors", tmp_path)
    config = shutil.copy(tiny / "config.json", tmp_path)
    (notes := tmp_path / "notes.txt").write_text("Hi")
    (link := tmp_path / "link.json").symlink_to(weights)
    result(*generate, "Hi", "--receipt", receipt := tmp_path / "receipt.json")
    (log := tmp_path / "receipts.jsonl").write_text(receipt.read_text() * 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with passes() as rows:
        for path in (weights, config, notes, link, log):
            assert "is not a receipt" in refusal(*generate, "Hi", "--receipt", path)
        for path in (notes, receipt):
            assert "is the prompt file" in refusal(*generate, "--prompt-file", path, "--receipt", path)
    assert rows == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_appears_during_the_reply_is_kept(tmp_path):
    check_destination(str(path := tmp_path / "a"))
    path.write_text("mine")
    with pytest.raises(ValueError, match="is not a receipt"):
        write_receipt(str(path), {})
    assert path.read_text() == "mine"


@needs_posix("file modes")
def test_a_receipt_replaces_an_empty_file_or_a_receipt_and_keeps_the_mode(generate, result, tmp_path):
    (path := tmp_path / "receipt.json").touch(0o600)
    for prompt in ("Hi", "Bye"):
        digest = result(*generate, prompt, "--receipt", path)["digest"]
        assert (json.loads(path.read_text())["chain"][-1], stat.S_IMODE(path.stat().st_mode)) == (digest, 0o600)


@pytest.mark.parametrize(
    "name", ["-", *(pytest.param(name, marks=needs_posix("/dev")) for name in ("/dev/stdout", "/dev/fd/1"))]
)
def test_a_receipt_on_standard_output_is_the_last_line(tiny, generate, run, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    reply = run(*generate, "Hi")[1]
    status, out, _ = run(*generate, "Hi", "--receipt", name)
    assert status == 0 and out.startswith(reply) and list(tmp_path.iterdir()) == []
    (line,) = out.removeprefix(reply).splitlines()
    assert verifies(tiny, line)


def test_a_receipt_joins_the_log_that_the_shell_opened(tiny, generate, shell, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    assert shell([*generate, "Hi", "--json", "--receipt", "/dev/stdout"], ">> log") == (0, "", "")
    earlier, reply, receipt = log.read_text().splitlines()
    assert earlier == "earlier" and "digest" in json.loads(reply) and verifies(tiny, receipt)


@needs_posix("/dev")
def test_a_receipt_goes_to_other_descriptors_pipes_and_devices(tiny, generate, run, refusal, tmp_path):
    assert verifies(tiny, run(*generate, "Hi", "--receipt", "/dev/stderr")[2])
    assert run(*generate, "Hi", "--receipt", os.devnull)[0] == 0 and Path(os.devnull).is_char_device()

    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as appending, log.open() as reading:
        run(*generate, "Hi", "--receipt", f"/dev/fd/{appending.fileno()}")
        assert "cannot write" in refusal(*generate, "Hi", "--receipt", f"/dev/fd/{reading.fileno()}")
    assert "cannot write" in refusal(*generate, "Hi", "--receipt", "/dev/fd/987")
    assert verifies(tiny, log.read_text().removeprefix("earlier\n"))

    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run(*generate, "Hi", "--receipt", pipe)
        assert verifies(tiny, reader.read())

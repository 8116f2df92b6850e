"""Standard streams that are closed, unread, or a terminal."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from intattn import cli
from tests.cli.conftest import changed
from tests.platforms import needs_posix
from tests.runtime.generating import opened, scripted


@contextmanager
def as_stdin(descriptor):
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


@pytest.fixture
def terminal(monkeypatch):
    """Call it to have standard output pass for a terminal."""
    return lambda: monkeypatch.setattr(sys.stdout, "isatty", lambda: True)


def test_closed_output_gets_one_line(shell):
    status, _, err = shell(["info"], ">&-")
    assert status == 1 and err.startswith("intattn: standard output is closed") and err.count("\n") == 1
    assert shell(["info"], "<&- >&- 2>&-") == (1, "", "")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_no_command_starts_without_an_output(refusal, monkeypatch, command):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert "standard output is closed" in refusal(command)


@pytest.mark.parametrize("redirection", ["2>&-", "2</dev/null"])
def test_errors_with_nowhere_to_go_stay_out_of_the_results(generate, shell, tmp_path, redirection):
    (tmp_path / "batch").write_text('{"prompt": 1}\n{"prompt": "Hi"}\n')
    status, out, _ = shell([*generate, "--batch", "batch"], redirection)
    assert status == 1
    assert ["error" in json.loads(line) for line in out.splitlines()] == [True, False]


def test_closed_input_is_empty(generate, shell):
    status, out, err = shell([*generate, "--prompt-file", "-"], "<&-")
    assert (status, out, err) == (1, "", "intattn: standard input is empty: it holds no prompt\n")
    assert shell(["chat", *generate[1:]], "<&-") == (0, "", "")


@needs_posix("shell")
def test_no_file_takes_the_number_of_a_closed_stream():
    program = "import os, intattn.cli; intattn.cli.main([]); os._exit(os.open(os.devnull, os.O_RDONLY))"
    assert subprocess.run(["sh", "-c", '"$0" -c "$1" <&- >&- 2>&-', sys.executable, program]).returncode == 3


@needs_posix("FIONREAD")
def test_piped_text_that_is_not_read_gets_a_note(generate, run):
    reader, writer = os.pipe()
    with as_stdin(reader):
        status, reply, err = run(*generate, "question")
        assert (status, err) == (0, "")  # an idle pipe is not waited for
        os.write(writer, b"text\n")
        status, out, err = run(*generate, "question")
        assert (status, out) == (0, reply) and "--prompt-file -" in err
        os.close(writer)
        assert os.read(reader, 99) == b"text\n"
        assert run(*generate, "question")[2] == ""
    os.close(reader)


@needs_posix("FIONREAD")
def test_a_file_on_standard_input_gets_the_note_only_if_nothing_reads_it(generate, run, tmp_path):
    (path := tmp_path / "questions").write_text("one\ntwo\n")
    with path.open("rb", buffering=0) as file, as_stdin(file.fileno()):
        assert "--prompt-file -" in run(*generate, "question")[2]
        assert run(*generate, "--prompt-file", "/dev/stdin")[2] == ""
        file.seek(4)  # as after a shell's `read`
        assert run(*generate, "one")[2] == ""
        assert file.read() == b"two\n"
    with open(os.devnull) as null, as_stdin(null.fileno()):
        assert run(*generate, "question")[2] == ""


def test_only_a_terminal_has_control_characters_spelled_out(generate, run, terminal):
    reply = "\x1b]0;x\x07\r\x9b2J\n\té"
    arguments = *changed(generate, "--max-tokens", len(reply.encode())), "Hi"
    with scripted(reply.encode() * 2):
        assert run(*arguments)[1] == reply + "\n"
        terminal()
        assert run(*arguments)[1] == "\\x1b]0;x\\x07\\r\\x9b2J\n\té\n"


@needs_posix("file names")
def test_names_from_files_are_spelled_out(tiny, generate, run, result, refusal, tmp_path):
    (folder := tmp_path / "a\x1b[2J\x9b").symlink_to(tiny)
    _, out, err = run("convert", converted := tmp_path / "a.safetensors", "--model", folder)
    result(*changed(generate, "--model", converted), "Hi", "--receipt", receipt := tmp_path / "receipt.json")
    valid = run("verify", receipt)[1]
    for text in (out, err, valid, refusal("convert", tmp_path / "b", "--model", folder / "absent")):
        assert "a\\x1b[2J\\x9b" in text and "\x1b" not in text


def test_a_reply_that_is_cut_gets_a_note_at_a_terminal(tiny, generate, run, terminal):
    nearly_full = "x" * (opened(tiny).config.context - 3)
    assert run(*generate, "Hi")[2] == ""
    terminal()
    assert "cut after 4 tokens: --max-tokens" in run(*generate, "Hi")[2]
    assert "cut after 2 tokens: the model's context" in run(*generate, "--raw", nearly_full)[2]
    with scripted(b"ab"):
        assert run(*generate, "Hi", "--stop", "b")[1:] == ("a\n", "")

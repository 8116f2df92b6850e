import os
import signal
import stat
import subprocess
import sys

import pytest

from intattn import files
from intattn.files import json_object, read_json_object, read_text
from intattn.quoting import printable
from intattn.writing import replacing
from tests.platforms import needs_posix


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "a", "naïve 🦙\r\n", "\ufeffa second mark is text"])
def test_a_byte_order_mark_picks_the_encoding(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"caf\xe9 ", "not UTF-8 .* byte 3"),
        (b"\xef\xbb\xbfcaf\xe9 ", "not UTF-8 .* byte 6"),
        (b"h\0i\0", "byte order mark"),
        (b"h\0", "NUL"),
        (b"\0h", "NUL"),
        (b"h\0\0\0", "NUL"),
        (b"a\0list", "NUL"),
        (b"\xff\xfeh", "not UTF-16-LE .* byte 2"),
        (b"a" * 99, "limit"),
    ],
)
def test_unreadable_text_names_the_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(files, "MAX_BYTES", 64)
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="cannot read"):
        read_text(tmp_path / name)


def test_only_a_checkpoints_file_may_repeat_a_key(tmp_path):
    text = '{"a": {"b": 1, "b": 2}}'
    (tmp_path / "config.json").write_text(text)
    assert read_json_object(tmp_path / "config.json") == {"a": {"b": 2}}
    with pytest.raises(ValueError, match="'b' is repeated"):
        json_object(text, "the line")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@needs_posix("file modes")
def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path, mode):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode  # before any secret is in it
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (b"new", mode, True)


@needs_posix("named pipes")
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"), replacing(pipe):
        pass
    assert pipe.is_fifo()


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\r\x9b\x7f\n\t") == r"é\x1b[2J\r\x9b\x7f\n\t"
    assert printable("a\r\n", keep="\n") == "a\\r\n"


WRITER = """
import os, signal, sys
from pathlib import Path
from intattn.writing import replacing

{before}
with replacing(Path("a")) as outer, replacing(Path("b")):
    outer.write(b"new")
    {during}
    os.kill(os.getpid(), signal.{name})
"""


@pytest.mark.parametrize(
    ("name", "before", "during", "status", "left"),
    [
        ("SIGTERM", "", "", -15, {"a": b"old"}),
        ("SIGHUP", "", "", -1, {"a": b"old"}),
        ("SIGHUP", "signal.signal(signal.SIGHUP, signal.SIG_IGN)", "", 0, {"a": b"new", "b": b""}),
        ("SIGCONT", "", "os.wait() if os.fork() else os.kill(os.getpid(), 15)", 0, {"a": b"new", "b": b""}),
    ],
)
@needs_posix("signals")
def test_a_signal_that_ends_the_writer_leaves_no_partial_file(tmp_path, name, before, during, status, left):
    (tmp_path / "a").write_bytes(b"old")
    program = WRITER.format(name=name, before=before or "signal.signal(signal.SIGHUP, signal.SIG_DFL)", during=during)
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=60).returncode == status
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == left


def test_signals_are_handled_as_before_once_a_file_is_written(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with replacing(tmp_path / "a"):
        pass
    assert signal.getsignal(signal.SIGTERM) is before

"""What Windows does differently. Most of it is imitated, so that it is checked on every system."""

import errno
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import intattn
from intattn import writing
from intattn.cli import stdio
from intattn.cli.receipt_file import check_destination
from intattn.runtime.engine.memory import memory_limit
from intattn.runtime.loading import entries
from intattn.runtime.loading.cache import ConversionCache
from intattn.runtime.sources.hub import locate
from intattn.runtime.sources.lora import name_and_revision
from intattn.tiers import selection


@pytest.fixture
def platform(monkeypatch):
    """Changes what one of our modules takes the system for, and gives its `sys`. The libraries are not misled."""

    def pretend(module, name="win32"):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": name}))
        return module.sys

    return pretend


@pytest.fixture
def held(platform, monkeypatch):
    """A set of paths that are open in another program."""
    paths, replace = set(), Path.replace

    def replace_unless_held(new, target):
        if target in paths:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(new, target)

    platform(writing)
    monkeypatch.setattr(Path, "replace", replace_unless_held)
    monkeypatch.setattr(writing, "_SECONDS_A_TRY", 0)
    return paths


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    return path


def test_a_file_that_stays_open_is_kept_and_so_is_the_new_one(held, old):
    held.add(old)
    with pytest.raises(OSError, match="another program has it open") as refusal, writing.replacing(old) as file:
        file.write(b"new")
    new = Path(refusal.value.strerror.partition("the new file is ")[2])
    assert (old.read_bytes(), new.read_bytes()) == (b"old", b"new")


def test_a_file_that_is_soon_closed_is_replaced(held, old, monkeypatch):
    held.add(old)
    monkeypatch.setattr(writing, "time", SimpleNamespace(sleep=lambda seconds: held.clear()))
    with writing.replacing(old) as file:
        file.write(b"new")
    assert [path.read_bytes() for path in old.parent.iterdir()] == [b"new"]


@pytest.mark.filterwarnings("error")
def test_a_conversion_may_lose_the_race_to_one_that_is_being_read(held, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path))
    digest = intattn.load(tiny).digest
    (entry,) = tmp_path.iterdir()
    held.add(entry)
    monkeypatch.setattr(ConversionCache, "read", lambda *_: None)  # it looked before the other wrote
    assert intattn.load(tiny).digest == digest and list(tmp_path.iterdir()) == [entry]


def test_a_read_only_file_is_refused_before_the_work(platform, tmp_path):
    platform(writing)
    (path := tmp_path / "a").touch(0o444)
    with pytest.raises(OSError, match="it is read-only"):
        writing.replacing(path).__enter__()
    with pytest.raises(ValueError, match="it is read-only"):
        check_destination(str(path))
    assert list(tmp_path.iterdir()) == [path]


def test_only_windows_keeps_the_cache_in_localappdata(platform, tmp_path, monkeypatch):
    monkeypatch.delenv("INTATTN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    for name, parent in (("linux", Path.home() / ".cache"), ("darwin", Path.home() / ".cache"), ("win32", tmp_path)):
        platform(entries, name)
        assert entries.cache_folder() == parent / "intattn"


@pytest.mark.parametrize(("setting", "encoding"), [("", "utf-8"), ("cp1252", "cp1252")])
def test_redirected_streams_have_the_bytes_of_other_systems(platform, monkeypatch, setting, encoding):
    monkeypatch.setenv("PYTHONIOENCODING", setting)
    system, line = platform(stdio), "naïve\r€\n"
    system.stdin = io.TextIOWrapper(io.BytesIO(line.encode(encoding)), "cp1252")
    system.stdout, system.stderr = (io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n") for _ in range(2))
    stdio.prepare()
    assert list(system.stdin) == [line]
    for stream in (system.stdout, system.stderr):
        print(line, end="", file=stream, flush=True)
        assert stream.buffer.getvalue() == line.encode(encoding)


def test_only_a_bare_einval_beside_a_pipe_means_that_its_reader_left(platform, old, monkeypatch):
    bare = OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"), old.open() as file:
        monkeypatch.setattr(stdio, "STDOUT", writer)
        platform(stdio, "linux")
        assert stdio.is_closed_pipe(BrokenPipeError()) and not stdio.is_closed_pipe(bare)
        platform(stdio)
        assert stdio.is_closed_pipe(bare)
        assert not stdio.is_closed_pipe(OSError(*bare.args, "a?b"))
        assert not stdio.is_closed_pipe(OSError(errno.EINVAL, "cannot write a?b"))
        monkeypatch.setattr(stdio, "STDOUT", file.fileno())
        assert not stdio.is_closed_pipe(bare)


def test_streams_without_an_inode_are_not_all_one_file(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda file: os.stat_result([0] * 10))
        answers = stdio.same_file("NUL", stdio.STDOUT), stdio.same_file(stdio.STDIN, stdio.STDIN)
    assert answers == (False, True)


def test_the_null_device_is_no_terminal():
    with open(os.devnull) as null:
        assert not stdio.is_terminal(null)


def test_the_machines_memory_is_known(tmp_path):
    assert 2**28 < memory_limit(tmp_path) < 2**46


@pytest.mark.parametrize("name", [r"C:\absent\model", "C:/absent", "C:absent", r"absent\model"])
def test_a_missing_windows_path_is_not_asked_of_the_hub(name):
    assert name_and_revision(name) == (name, None)
    with pytest.raises(ValueError, match="no such folder, and not a hub name"):
        locate(name, None)


def test_an_install_without_the_library_names_the_compiler_to_get(platform, tmp_path, monkeypatch):
    platform(selection)
    monkeypatch.setattr(selection, "__file__", str(tmp_path / "intattn" / "tiers" / "selection.py"))
    assert "MinGW" in selection._no_library()

"""A model file is read in pieces, on several threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import intattn
from intattn.runtime.architectures.config import Config
from intattn.runtime.formats import model_reader
from intattn.runtime.formats.model_reader import ModelReader
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import save_llama, token_ids
from tests.platforms import needs_posix
from tests.runtime.converted import engine_logits, tensors_of, write_model
from tests.runtime.formats.test_model_file import joined

any_threads = pytest.mark.parametrize("threads", [1, 3])


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(model_reader, "PIECE_BYTES", 4096)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Checkpoint.open(save_llama(tmp_path_factory.mktemp("odd"), vocab_size=277, intermediate_size=75))


@pytest.fixture(scope="module")
def tensors(source):
    return tensors_of(source)


def written(path, source, tensors):
    with path.open("wb") as file:
        write_model(file, source.config, tensors, source.text_assets, name="odd", revision=None)
    return path


@pytest.fixture
def path(tmp_path, source, tensors):
    return written(tmp_path / "model", source, tensors)


def read(path, keep, threads):
    with path.open("rb") as file:
        return ModelReader(file, str(path), Config).read(keep, threads)


@any_threads
@pytest.mark.parametrize("tier", intattn.available_tiers())
def test_pieces_give_the_bits_of_whole_matrices(path, source, tensors, tier, threads):
    ids = [*token_ids(5), 276]
    logits = intattn.load(path, tier=tier, threads=threads).logits(ids)
    np.testing.assert_array_equal(logits, engine_logits(source.config, tensors, ids))


@any_threads
def test_only_the_threads_that_were_asked_for_run_and_none_stays(path, threads):
    before = set(threading.enumerate())
    used = set(read(path, lambda _, pieces: list(pieces) and threading.current_thread(), threads).values())
    assert len(used) <= threads and (used == {threading.current_thread()}) == (threads == 1)
    assert set(threading.enumerate()) <= before


@needs_posix("preadv")
def test_short_reads_are_continued(path, tensors, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:999]], offset))
    np.testing.assert_equal(read(path, joined, 3), tensors)


def test_a_system_without_preadv(path, tensors, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    np.testing.assert_equal(read(path, joined, 3), tensors)


def test_the_caller_reads_if_no_thread_can_start(path, tensors, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_equal(read(path, joined, 3), tensors)


def test_a_model_loads_while_python_exits(path):
    program = f"import atexit, intattn; atexit.register(lambda: print(intattn.load({str(path)!r}, threads=2).name))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "odd\n"


def clear_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


@any_threads
@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda path: os.truncate(path, 50_000), "shrank while it was read"), (clear_the_end, "do not match its digest")],
)
def test_a_file_that_changes_once_it_is_open(path, threads, change, cause):
    with path.open("rb") as file:
        reader = ModelReader(file, str(path), Config)
        change(path)
        with pytest.raises(ValueError, match=cause):
            reader.read(joined, threads)


@any_threads
def test_the_first_fault_in_the_file_is_the_one_reported(tmp_path, source, tensors, threads):
    faulty = {name: tensors[name].copy() for name in ("embedding.codes", "layers.0.down.codes")}
    faulty["embedding.codes"][-1, -1] = faulty["layers.0.down.codes"][0, 0] = -128
    with pytest.raises(ValueError, match=r"corrupted: tensor embedding\.codes has values outside -127 to 127"):
        intattn.load(written(tmp_path / "model", source, tensors | faulty), threads=threads)


def test_an_interrupt_does_not_wait_for_the_rest_of_a_matrix(path, monkeypatch):
    reading, waiting, taken, shutdown = threading.Event(), threading.Event(), [], ThreadPoolExecutor.shutdown

    def interrupted(future, timeout=None):  # a real signal can be missed, or can land in pytest's own code
        reading.wait(60)
        raise KeyboardInterrupt

    def keep(name, pieces):
        for piece in pieces:
            if name == "embedding.codes":
                taken.append(piece)
                reading.set()
                waiting.wait(60)

    monkeypatch.setattr(Future, "result", interrupted)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", lambda pool, **how: waiting.set() or shutdown(pool, **how))
    with pytest.raises(KeyboardInterrupt):
        read(path, keep, 2)
    assert len(taken) == 1

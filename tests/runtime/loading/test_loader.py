import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import intattn
from intattn.runtime.loading import loader as loading
from intattn.runtime.loading.files import convert_to_file
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import edit_json, save_llama, token_ids

IDS = token_ids(20)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def convert(model, output):
    return convert_to_file(model, output, revision=None, tier=None, threads=None)


def test_every_way_in_gives_the_same_model(tiny, tmp_path):
    copy, checkpoint = shutil.copytree(tiny, tmp_path / "copy"), Checkpoint.open(tiny)
    convert(copy, tmp_path / "file")
    cold, *others = (intattn.load(model) for model in (tiny, str(tiny), copy, tmp_path / "file"))
    for model in (*others, loading.from_source(checkpoint, name="other", text=checkpoint.text_assets)):
        assert (model.digest, model.encode("the é")) == (cold.digest, cold.encode("the é"))
        np.testing.assert_array_equal(model.logits(IDS), cold.logits(IDS))


def test_a_checkpoint_is_converted_once_with_progress_on_stderr(tiny, cache, capsys, monkeypatch):
    intattn.load(tiny)
    assert capsys.readouterr() == ("", f"Converting {tiny} to integers\n")
    monkeypatch.chdir(tiny.parent)
    assert intattn.load(tiny.name).name == tiny.name
    assert capsys.readouterr() == ("", "")
    assert len(list(cache.iterdir())) == 1


def test_a_terminal_gets_a_bar(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    intattn.load(tiny)
    out, err = capsys.readouterr()
    assert out == "" and "100%" in err


def test_a_changed_checkpoint_is_converted_again(tmp_path):
    folder = save_llama(tmp_path / "model")
    first = intattn.load(folder).digest
    second = intattn.load(save_llama(folder, seed=1)).digest
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}")
    assert len({first, second, intattn.load(folder).digest}) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
def test_a_damaged_cache_entry_is_replaced(tiny, cache, damage):
    digest = intattn.load(tiny).digest
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    with pytest.warns(RuntimeWarning, match="converting again"):
        assert intattn.load(tiny).digest == digest
    assert entry.read_bytes() == whole


def test_an_unwritable_cache_does_not_stop_a_run(tiny, tmp_path, monkeypatch):
    expected = intattn.load(tiny)
    (tmp_path / "file").touch()
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "file" / "cache"))  # not even root can write there
    with pytest.warns(RuntimeWarning, match="not cached.*INTATTN_CACHE"):
        model = intattn.load(tiny)
    assert model.digest == expected.digest
    np.testing.assert_array_equal(model.logits(IDS), expected.logits(IDS))


def test_the_cache_defaults_to_the_xdg_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("INTATTN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    intattn.load(tiny)
    assert len(list((tmp_path / "xdg" / "intattn").iterdir())) == 1


def test_first_loads_may_race(tiny, cache):
    with ThreadPoolExecutor(3) as pool:
        digests = {model.digest for model in pool.map(intattn.load, [tiny] * 3)}
    assert digests == {intattn.load(entry).digest for entry in cache.iterdir()}
    assert len(digests) == len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tier": "fastest"}, ValueError, "tier 'fastest' is unknown"),
        ({"threads": 0}, ValueError, "threads"),
        ({"adapter": True}, TypeError, "adapter must be"),
        ({"adapter": "no/such/adapter"}, ValueError, "adapter 'no/such/adapter': no such folder"),
        ({"model": None}, TypeError, "model must be"),
        ({"model": "absent.safetensors"}, ValueError, "no such file"),
        ({"model": __file__, "revision": "main"}, ValueError, "revision applies to hub models only"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(monkeypatch, arguments, error, message):
    monkeypatch.setattr(loading, "locate", lambda *_: pytest.fail("the checkpoint was looked for"))
    with pytest.raises(error, match=message):
        intattn.load(**arguments)


def modules_after(code):
    program = f"import intattn, json, sys; {code}; print(json.dumps(list(sys.modules)))"
    return set(json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout))


def test_a_converted_file_needs_neither_its_checkpoint_nor_the_hub(tmp_path):
    convert(save_llama(tmp_path / "model"), tmp_path / "file")
    shutil.rmtree(tmp_path / "model")
    modules = modules_after(f"intattn.load({str(tmp_path / 'file')!r}).generate('the', max_tokens=2)")
    assert "tokenizers" in modules
    assert not modules & {"torch", "transformers", "huggingface_hub", "http.client", "safetensors"}


def test_importing_the_package_imports_nothing_heavy():
    assert not modules_after("pass") & {"numpy", "numba", "intattn.runtime"}


def test_public_names():
    assert set(intattn.__all__) == {*intattn._HOMES, "rows"} < set(dir(intattn))
    assert all(hasattr(intattn, name) for name in dir(intattn))
    assert not hasattr(intattn, "lod")


@pytest.mark.hub
def test_the_default_model(smol):
    assert (smol.name, len(smol.revision)) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 40)
    assert smol.decode([smol.logits(smol.encode("The capital of France is"))[-1].argmax()]) == " Paris"

"""What the conversion cache keeps, and what it lets go."""

import gc
import os
import pickle
import shutil
import tracemalloc

import pytest

import intattn
from intattn.runtime.loading import entries
from intattn.runtime.loading.files import convert_to_file
from tests.checkpoints import edit_json, save_adapter, save_llama
from tests.cli.conftest import refusal, result, run  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kept(cache):
    return {str(path) for path in cache.glob("*.safetensors")}


def sources(*models):
    return {model.identity.source for model in models}


@pytest.mark.parametrize(("family", "default", "other"), [("llama", "int8", "even8"), ("granite", "even8", "int8")])
@pytest.mark.parametrize("named_first", [False, True])
def test_the_default_shares_its_entry_with_its_name(tmp_path, cache, capsys, family, default, other, named_first):
    folder = save_llama(tmp_path / "model", model_type=family)
    order = (other, default, None) if named_first else (None, default, other)
    models = {weights: intattn.load(folder, weights=weights) for weights in order * 2}
    assert [models[weights].weights for weights in (None, default, other)] == [default, default, other]
    assert capsys.readouterr().err.count("Converting") == len(kept(cache)) == 2


def test_a_changed_checkpoint_replaces_all_its_entries_and_no_others(tmp_path, cache):
    folder, twin = (save_llama(tmp_path / parent / "model") for parent in "ab")
    adapter = save_adapter(tmp_path / "adapter", folder)
    others = sources(intattn.load(twin)), sources(intattn.load(folder, adapter=adapter))
    for weights in ("int8", "even8"):
        intattn.load(folder, weights=weights)
    gc.collect()
    assert len(kept(cache)) == 4
    newer = intattn.load(save_llama(folder, seed=1))
    assert kept(cache) == sources(newer).union(*others)
    adapted = intattn.load(folder, adapter=save_adapter(adapter, folder, seed=1))
    assert kept(cache) == sources(newer, adapted) | others[0]


def test_an_entry_that_a_pickle_refers_to_stays(tmp_path, cache):
    first = intattn.load(folder := save_llama(tmp_path / "model"))
    pickled, digest = pickle.dumps(first), first.digest
    del first
    gc.collect()
    assert intattn.load(save_llama(folder, seed=1)).digest != digest == pickle.loads(pickled).digest


def test_an_entry_stays_while_its_model_is_loaded_and_goes_at_a_later_load(tmp_path, cache, result):  # noqa: F811
    first = intattn.load(folder := save_llama(tmp_path / "model"))
    newer = intattn.load(save_llama(folder, seed=1))
    assert kept(cache) == sources(first, newer)
    assert sorted(item["state"] for item in result("cache")["entries"]) == ["current", "replaced"]
    del first
    gc.collect()
    assert sources(intattn.load(folder)) == kept(cache)


@pytest.mark.parametrize("is_same", [True, False])
def test_a_releases_entry_goes_only_if_the_new_one_can_serve_its_pickles(tmp_path, cache, is_same):
    folder, old = save_llama(tmp_path / "model"), cache / f"model-{'0' * 32}-c2a1.safetensors"
    cache.mkdir()
    convert_to_file(folder, old)
    released = intattn.load(old)
    pickled, digest, full_digest = pickle.dumps(released), released.digest, released.full_digest
    del released
    gc.collect()
    old.with_name(f"{old.name}.pickled").unlink()  # a release left no mark
    if not is_same:
        edit_json(folder / "tokenizer_config.json", eot_token="<|turn|>")  # an amendment, which no digest shows
    assert intattn.load(folder).digest == digest and old.exists() != is_same
    intattn.load(save_llama(folder, seed=1))
    assert pickle.loads(pickled).full_digest == full_digest


def test_the_command_lists_and_removes(tmp_path, cache, run, result, refusal):  # noqa: F811
    assert run("cache") == (0, f"0.0 MB in {cache}\n", "")
    first, second = (save_llama(tmp_path / name, model_type=name) for name in ("llama", "granite"))
    models = intattn.load(first), intattn.load(first, weights="even8"), intattn.load(second)
    (cache / "notes.safetensors").write_text("not ours")
    listed = result("cache")
    rows = [(item["model"], item["weights"], item["state"]) for item in listed["entries"]]
    assert sorted(rows) == sorted((model.name, model.weights, "current") for model in models)
    assert listed["bytes"] == sum(map(os.path.getsize, sources(*models)))
    assert run("cache")[1].count(" MB ") == 4

    assert "no entry for 'absent', so nothing was removed" in refusal("cache", "remove", first, "absent")
    assert "either names or --all" in refusal("cache", "remove")
    assert len(result("cache", "remove", first)["removed"]) == 2
    assert kept(cache) == {*sources(models[2]), str(cache / "notes.safetensors")}
    assert run("cache", "remove", "--all")[0] == 0 and os.listdir(cache) == ["notes.safetensors"]
    assert intattn.load(second).digest == models[2].digest


def test_pruning_takes_only_what_is_outdated_or_abandoned(tiny, cache, result):  # noqa: F811
    current = intattn.load(tiny).identity.source
    old, pickled = (cache / f"{name}-{'0' * 32}-c2a1.safetensors" for name in ("old", "pickled"))
    abandoned, unfinished = (cache / f".intattn-{name}.partial" for name in "01")
    for path in (old, pickled, abandoned, unfinished):
        shutil.copy(current, path)
    os.utime(abandoned, (0, 0))
    entries.keep_for_pickles(pickled)
    assert {item["file"] for item in result("cache", "prune")["removed"]} == {old.name, abandoned.name}
    assert sorted(item["state"] for item in result("cache")["entries"]) == ["current", "pickled", "unfinished"]


@pytest.mark.parametrize("weights", ["int8", "even8"])
def test_converting_holds_one_layer_at_a_time(tmp_path, weights):
    def peak(layers):
        folder = save_llama(tmp_path / str(layers), num_hidden_layers=layers, intermediate_size=1024, tokenizer=False)
        tracemalloc.start()
        try:
            convert_to_file(folder, tmp_path / "file", weights=weights)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # which imports what it needs
    few, many = peak(2), peak(12)
    assert many - few < os.path.getsize(tmp_path / "file") / 4

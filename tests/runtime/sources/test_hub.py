import json
import shutil
import sys
import warnings

import huggingface_hub
import pytest
from huggingface_hub import constants, errors, hf_api

import intattn
from intattn.runtime.loading.loader import open_model
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import edit_json, save_adapter, save_llama
from tests.runtime.sources.loopback_hub import LoopbackHub, commit_of

NAME, LORA = "owner/tiny", "owner/lora"
COMMIT = commit_of(NAME)
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
OPTIONAL = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = LoopbackHub()
    server.repositories[NAME] = save_llama(tmp_path / "remote", shards=2, **SMALL)
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "converted"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield server
    server.shutdown()
    server.server_close()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # the fixture restores it


def fetch_by_name(hub, *absent):
    """Fills the hub's cache as transformers does, which leaves no listing there."""
    for path in hub.repositories[NAME].iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)
    for filename in absent:
        with pytest.raises(errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, filename)


def identity(name=NAME, revision=None, **options):
    return open_model(name, revision=revision, tier=None, threads=1, **options).identity


def folder_digest(hub, **options):
    return intattn.load(hub.repositories[NAME], **options).digest


def assert_refused(cause, name=NAME, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        intattn.load(name, **options)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 400


@pytest.mark.parametrize(("missing_status", "has_api"), [(None, True), (None, False), (403, True), (404, False)])
def test_a_cold_load_fetches_every_file_and_a_warm_one_makes_no_request(hub, missing_status, has_api):
    hub.missing_status, hub.has_api = missing_status, has_api
    cold = identity()
    assert (cold.name, cold.revision, cold.digest) == (NAME, COMMIT, folder_digest(hub))
    assert sorted(hub.fetched()) == sorted(path.name for path in hub.repositories[NAME].iterdir())
    hub.requests.clear()
    assert identity() == identity(revision=COMMIT) == identity(adapter=False) == cold
    assert hub.requests == []


@pytest.mark.parametrize("missing_status", [None, 403])
def test_a_checkpoint_that_was_opened_once_opens_without_a_request(hub, missing_status):
    hub.missing_status = missing_status
    expected = Checkpoint.open(NAME).fingerprint
    hub.requests.clear()
    assert (Checkpoint.open(NAME).fingerprint, hub.requests) == (expected, [])


@pytest.mark.parametrize("adapter", ["none", "off", "beside", "beside but off", "folder", "hub"])
def test_a_converted_commit_needs_neither_the_hub_nor_its_cache(hub, tmp_path, monkeypatch, adapter):
    remote = hub.repositories[NAME]
    hub.repositories[LORA] = save_adapter(remote if "beside" in adapter else tmp_path / "lora", remote)
    places = {"folder": hub.repositories[LORA], "hub": f"{LORA}@{commit_of(LORA)}"}
    choice = False if "off" in adapter else places.get(adapter)
    cold = identity(adapter=choice)
    assert (cold.adapter is None) == (adapter == "none" or "off" in adapter)
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert identity(revision=COMMIT, adapter=choice) == cold


def test_a_hub_adapter_is_named_with_its_commit(hub, tmp_path):
    hub.repositories[LORA] = save_adapter(tmp_path / "lora", hub.repositories[NAME])
    merged = identity(adapter=LORA)
    assert merged.adapter == (LORA, commit_of(LORA))
    assert merged.digest == folder_digest(hub, adapter=tmp_path / "lora") != identity().digest
    assert identity(adapter=f"{LORA}@main") == merged
    assert intattn.load(merged.source, adapter=f"{LORA}@{commit_of(LORA)}").digest == merged.digest
    assert_refused("cannot be changed", merged.source, adapter=f"{LORA}@{COMMIT}")
    assert_refused(f"adapter '{LORA}': it has no revision 'v2'", adapter=f"{LORA}@v2")
    assert_refused("no adapter_config.json", adapter=NAME)


def test_an_adapter_that_the_weights_beside_it_may_include_must_be_chosen(hub):
    save_adapter(hub.repositories[NAME], hub.repositories[NAME], base_model_name_or_path="owner/other")
    assert_refused("may already include it")
    assert identity(adapter=NAME).digest == folder_digest(hub) != identity(adapter=False).digest
    assert_refused("may already include it")


def test_the_base_model_does_not_hide_the_adapter_beside_it(hub):
    save_adapter(hub.repositories[NAME], hub.repositories[NAME])
    base, merged = identity(adapter=False), identity()
    assert (base.adapter, merged.adapter) == (None, (NAME, COMMIT))
    assert base.digest != merged.digest == folder_digest(hub)
    assert identity(adapter=f"{NAME}@{COMMIT}") == merged


def test_an_interrupted_download_is_finished(hub):
    hub.withheld = "tokenizer_config.json"
    assert_refused("403 for tokenizer_config.json")
    hub.withheld = None
    assert identity().digest == folder_digest(hub)
    assert len(hub.fetched()) == len(set(hub.fetched()))


def test_what_is_refused_fetches_no_weights(hub, tmp_path):
    assert_refused("context must be between 1 and 512", context=513)
    assert_refused("use_dora", adapter=save_adapter(tmp_path / "dora", hub.repositories[NAME], use_dora=True))
    hub.repositories["owner/bert"] = save_llama(tmp_path / "bert", **SMALL)
    edit_json(tmp_path / "bert" / "config.json", model_type="bert")
    assert_refused("model_type 'bert'", "owner/bert")
    assert not [name for name in hub.fetched() if "safetensors" in name]


@pytest.mark.parametrize("unknown", OPTIONAL)
def test_offline_a_file_that_may_exist_is_refused_by_name(hub, unknown):
    fetch_by_name(hub, "adapter_config.json", *(name for name in OPTIONAL if name != unknown))
    go_offline()
    assert_refused(f"{unknown} .*not cached.*once online")


def test_a_mirror_that_leaves_a_file_in_doubt_is_refused(hub):
    hub.missing_status, hub.has_api = 403, False
    assert_refused("403 for generation_config.json")


@pytest.mark.parametrize("whole_snapshot", [False, True])
def test_offline_a_cache_that_others_filled_is_enough(hub, whole_snapshot):
    if whole_snapshot:
        huggingface_hub.snapshot_download(NAME)
    else:
        fetch_by_name(hub, "adapter_config.json", *OPTIONAL)
    go_offline()
    assert identity().digest == folder_digest(hub)


def test_offline_an_adapter_that_was_never_asked_about_is_only_a_warning_and_is_found_later(hub):
    fetch_by_name(hub, *OPTIONAL)
    save_adapter(hub.repositories[NAME], hub.repositories[NAME])
    go_offline()
    with pytest.warns(RuntimeWarning, match="adapter_config.json.*adapter=False"):
        assert identity().digest == folder_digest(hub, adapter=False)
    assert identity(adapter=False).adapter is None
    constants.HF_HUB_OFFLINE = False
    assert identity().digest == folder_digest(hub)


@pytest.mark.parametrize("evidence", ["adapter_config.json", "adapter_model.safetensors", "listing"])
def test_offline_an_adapter_that_is_known_but_not_cached_is_refused(hub, tmp_path, evidence):
    remote = hub.repositories[NAME]
    fetch_by_name(hub, *OPTIONAL)
    save_adapter(remote, remote)
    if evidence == "listing":
        huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")
    else:
        huggingface_hub.hf_hub_download(NAME, evidence)
    go_offline()
    assert_refused("adapter_.* not cached")


def test_an_unreachable_hub_is_not_waited_for_again(hub, monkeypatch):
    fetch_by_name(hub, *OPTIONAL)
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("a retry was waited for"))
    with pytest.warns(RuntimeWarning, match="adapter_config.json"):
        assert identity().digest == folder_digest(hub)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_403_gives_its_reason_in_one_short_line(hub, revision):
    hub.refusal = "Blocked by policy\n\x1b[2J" + "x" * 10_000
    assert_refused("403.*Blocked by policy.*HF_TOKEN", revision=revision)


def test_what_the_hub_lacks_is_named(hub):
    assert_refused("no such model on the hub", "owner/absent")
    assert_refused("no revision 'v2'", revision="v2")
    go_offline()
    assert_refused("config.json of revision 'main' is not cached")


@pytest.mark.parametrize("missing_status", [None, 403])
def test_a_repository_of_another_kind_gives_the_remedy(hub, tmp_path, missing_status):
    hub.missing_status = missing_status
    hub.repositories[LORA] = save_adapter(tmp_path / "lora", hub.repositories[NAME], base_model_name_or_path=NAME)
    assert_refused(f"names as '{NAME}'.*adapter='{LORA}'.*--adapter", LORA)
    for name, files in (("owner/gguf", {}), ("owner/both", {"config.json": json.dumps({"model_type": "llama"})})):
        hub.repositories[name] = tmp_path / name
        (tmp_path / name).mkdir(parents=True)
        for filename, text in (files | {"tiny-Q8_0.gguf": "GGUF"}).items():
            (tmp_path / name / filename).write_text(text)
        assert_refused("only GGUF.*safetensors checkpoint", name)
    assert "tiny-Q8_0.gguf" not in hub.fetched()

import json
import shutil
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from intattn.runtime.checkpoint.reader import Checkpoint
from tests.checkpoints import edit_json, save_llama

COMMIT = "ab" * 20


class FakeHub:
    """Serves one folder as owner/tiny, like a mirror through which a missing file looks like an outage."""

    def __init__(self, root):
        self.remote = save_llama(root / "remote", shards=2)
        self.repository = root / "cache" / "models--owner--tiny"
        self.fetched = []
        self.failure = None
        self.lists_files = True
        self.withheld = None  # a file that exists but cannot be fetched

    def list_files(self, name, *, revision):
        if self.failure or not self.lists_files:
            raise OSError("no listing")
        return [path.name for path in self.remote.iterdir()]

    def download(self, name, filename, *, revision, cache_dir):
        if self.failure:
            raise self.failure
        assert (name, cache_dir) == ("owner/tiny", self.repository.parent)
        if revision != COMMIT:
            self._touch("refs", revision).write_text(COMMIT)
        if filename == self.withheld or not (self.remote / filename).exists():
            raise errors.LocalEntryNotFoundError(filename)
        self.fetched.append(filename)
        return shutil.copy(self.remote / filename, self._touch("snapshots", COMMIT, filename))

    def _touch(self, *parts):
        path = self.repository.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(fake.repository.parent))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fake.list_files)
    return fake


@pytest.mark.parametrize("absences", ["markers", "listing"])
def test_a_warm_cache_needs_no_hub_library(hub, monkeypatch, absences):
    cold = Checkpoint.open("owner/tiny")
    assert (cold.name, cold.revision) == ("owner/tiny", COMMIT)
    if absences == "listing":
        shutil.rmtree(hub.repository / ".no_exist")
        hub._touch("trees", f"{COMMIT}.json").write_text(json.dumps({"files": {name: {} for name in hub.fetched}}))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert (
        Checkpoint.open("owner/tiny").fingerprint
        == Checkpoint.open("owner/tiny", COMMIT).fingerprint
        == cold.fingerprint
    )


def test_an_interrupted_download_is_finished(hub):
    Checkpoint.open("owner/tiny")
    (hub.repository / "snapshots" / COMMIT / "tokenizer.json").unlink()
    hub.fetched.clear()
    assert Checkpoint.open("owner/tiny").text_assets.tokenizer_json
    assert hub.fetched == ["tokenizer.json"]


def test_an_unsupported_model_fetches_no_weights(hub):
    edit_json(hub.remote / "config.json", model_type="bert")
    with pytest.raises(ValueError, match="bert"):
        Checkpoint.open("owner/tiny")
    assert hub.fetched == ["config.json"]


def test_offline_use_needs_only_what_is_cached(hub):
    expected = Checkpoint.open("owner/tiny").fingerprint
    shutil.rmtree(hub.repository / ".no_exist")
    hub.failure = errors.LocalEntryNotFoundError("offline")
    assert Checkpoint.open("owner/tiny").fingerprint == expected


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (errors.LocalEntryNotFoundError("offline"), "not cached"),
        (OSError("disk\nfull"), "config.json failed: disk full"),
    ],
)
def test_a_failed_download_is_one_line(hub, failure, cause):
    hub.failure = failure
    with pytest.raises(ValueError, match=f"owner/tiny.*{cause}"):
        Checkpoint.open("owner/tiny")


@pytest.mark.parametrize("lists_files", [False, True])
def test_a_missing_optional_file_hides_no_other(hub, lists_files):
    hub.lists_files = lists_files
    Checkpoint.open("owner/tiny")
    assert sorted(hub.fetched) == sorted(path.name for path in hub.remote.iterdir())


def test_a_listed_file_that_does_not_arrive_is_an_error(hub):
    hub.withheld = "tokenizer_config.json"
    with pytest.raises(ValueError, match="tokenizer_config"):
        Checkpoint.open("owner/tiny")

import shutil

from safetensors.numpy import load_file

import intattn
from tests.checkpoints import save_adapter
from tests.runtime.generating import SAMPLED, opened


def test_an_export_is_the_same_model_from_a_checkpoint_a_converted_file_or_itself(tiny, tmp_path, result):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    report = result("export", first, "--model", tiny)
    assert report["digest"] == opened(tiny).digest != report["export"] == result("info", first)["export"]
    assert intattn.load(first).generate("the", **SAMPLED) == opened(tiny).generate("the", **SAMPLED)
    assert "derived.frequencies" in load_file(first)
    result("convert", second, "--model", tiny)
    assert "export" not in result("info", second)
    for _ in range(2):
        result("export", second, "--model", second)
        assert second.read_bytes() == first.read_bytes()


def test_an_export_keeps_its_adapter(tiny, tmp_path, result):
    adapter = save_adapter(tmp_path / "adapter", tiny)
    report = result("export", tmp_path / "out", "--model", tiny, "--adapter", adapter)
    model = intattn.load(tmp_path / "out")
    assert report["digest"] == model.digest == intattn.load(tiny, adapter=adapter).digest
    assert model.adapter.name == str(adapter)


def test_a_refused_export_replaces_nothing(tiny, tmp_path, result, refusal):
    weights = shutil.copy(tiny / "model.safetensors", tmp_path)
    assert "not an intattn model file" in refusal("export", weights, "--model", tiny)
    assert "standard output" in refusal("export", "-", "--model", tiny)
    result("export", tmp_path / "out", "--model", tiny)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "holds int8 weights" in refusal("export", tmp_path / "out", "--model", tmp_path / "out", "--weights", "fit4")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

import dataclasses
import errno
import io
import json
import os

import numpy as np
import pytest
from safetensors import safe_open

import intattn
from intattn.runtime.architectures.config import Config
from intattn.runtime.formats import model_layout, model_writer
from intattn.runtime.formats.model_reader import ModelReader
from intattn.runtime.identity import AdapterName
from intattn.runtime.sources.checkpoint import Checkpoint
from intattn.runtime.text.assets import TextAssets
from intattn.writing import replacing
from tests.checkpoints import save_llama
from tests.runtime.converted import digest_of, tensors_of, write_model


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    settings = {"model_type": "qwen3", "head_dim": 8, "hidden_size": 16, "num_hidden_layers": 1}
    source = Checkpoint.open(save_llama(tmp_path_factory.mktemp("parts"), **settings))
    return {"config": source.config, "tensors": tensors_of(source), "text": source.text_assets}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def encoded(parts, name="a name", **changes):
    file = io.BytesIO()
    write_model(file, **parts | changes, name=name, revision="abc")
    return file.getvalue()


def joined(name, pieces):
    return np.concatenate([piece.copy() for piece in pieces])


def refusal(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError) as caught:
        intattn.load(path)
    assert path.name in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def test_round_trip(parts, path):
    path.write_bytes(encoded(parts, name="modèle \udcff"))
    with path.open("rb") as file:
        reader = ModelReader(file, str(path), Config)
        np.testing.assert_equal(reader.read(joined, 1), parts["tensors"])
    assert (reader.name, reader.revision, reader.digest) == ("modèle \udcff", "abc", digest_of(**parts))
    assert (reader.config, reader.text) == (parts["config"], parts["text"])


def test_the_safetensors_library_reads_it(parts, path):
    path.write_bytes(encoded(parts))
    with safe_open(path, framework="numpy") as file:
        fields = json.loads(file.metadata()["intattn"])
        np.testing.assert_equal({name: file.get_tensor(name) for name in parts["tensors"]}, parts["tensors"])
        assert file.get_tensor("text").tobytes() == parts["text"].to_bytes()
    assert (fields["format"], fields["arithmetic"]) == (1, intattn.ARITHMETIC_VERSION)


def test_bytes_do_not_depend_on_the_order_of_tensors(parts):
    assert encoded(parts, tensors=dict(reversed(parts["tensors"].items()))) == encoded(parts)


def test_the_digest_covers_config_text_and_every_tensor(parts):
    changes = [{}, {"config": dataclasses.replace(parts["config"], norm_eps=0.5)}, {"text": TextAssets()}]
    changes += [{"tensors": parts["tensors"] | {name: tensor ^ 1}} for name, tensor in parts["tensors"].items()]
    assert len({digest_of(**parts | change) for change in changes}) == len(changes)


def test_a_flipped_bit_anywhere_is_refused(parts, path):
    data = encoded(parts)
    header_end, rng = 8 + int.from_bytes(data[:8], "little"), np.random.default_rng(0)
    places = [*range(40), *range(40, header_end, 7), header_end - 1, *rng.integers(header_end, len(data), 60), -1]
    for place in places:
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        message = refusal(path, damaged).removeprefix(str(path))
        assert any(cause in message for cause in ("corrupted", "truncated", "version")), place


@pytest.mark.parametrize("kept", [0, 5, 8, 20, 500, 20_000, -1])
def test_truncation(parts, path, kept):
    assert " is truncated: " in refusal(path, encoded(parts)[:kept])


def test_extra_bytes(parts, path):
    assert "should end after" in refusal(path, encoded(parts) + b"\0")


def test_other_kinds_of_file(tiny, path):
    for data in ((tiny / "model.safetensors").read_bytes(), b"some text, not a model"):
        assert "not an intattn model file" in refusal(path, data)
    assert "GGUF cannot be read: load the safetensors checkpoint" in refusal(path, b"GGUF" + bytes(100))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("file_version", lambda fields: 4, "format version 4, but this intattn reads 1 to 3"),
        ("ARITHMETIC_VERSION", 2, "arithmetic version 2, but this intattn reads 1"),
        ("file_version", lambda fields: 2, "not those of format version 2"),
    ],
)
def test_other_versions_are_refused_by_name(parts, path, monkeypatch, name, value, cause):
    with monkeypatch.context() as patch:
        patch.setattr(model_writer, name, value)
        data = encoded(parts)
    assert cause in refusal(path, data)


def test_an_adapter_s_name_takes_version_2_and_leaves_the_digest(parts, path):
    with path.open("wb") as file:
        digest = write_model(file, **parts, name="base", revision=None, adapter=AdapterName("tuned", "abc"))
    with safe_open(path, framework="numpy") as file:
        assert json.loads(file.metadata()["intattn"])["format"] == 2
    with path.open("rb") as file:
        assert ModelReader(file, str(path), Config).adapter == ("tuned", "abc")
    assert digest == digest_of(**parts) == intattn.load(path).digest


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layers.0.qkv.codes", -128),
        ("layers.0.down.row_scales", 0),
        ("embedding.exponent", 2**20),
        ("final_norm.codes", 2**30 + 1),
        ("layers.0.ratios", -1),
        ("wide_layers", 2),
    ],
)
def test_a_right_checksum_does_not_excuse_a_value_out_of_range(parts, path, name, value):
    tensor = parts["tensors"][name].copy()
    tensor.flat[-1] = value
    assert f"{name} has values outside" in refusal(path, encoded(parts, tensors=parts["tensors"] | {name: tensor}))


def test_a_right_checksum_does_not_excuse_tensors_that_the_config_does_not_imply(parts, path, monkeypatch):
    actual = model_layout.schema(parts["config"])
    with monkeypatch.context() as patch:
        patch.setattr(model_layout, "schema", lambda config: actual)
        data = encoded(parts, config=dataclasses.replace(parts["config"], vocab=2**20, hidden=8192))
    assert "its config implies" in refusal(path, data)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, fault):
    path.write_bytes(b"old")
    with pytest.raises(type(fault)), replacing(path) as file:
        file.write(b"new")
        raise fault
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == b"old"

"""No model passes under a digest that leaves out some of it, and no name passes as fact unless it was fetched."""

import json
import pickle
import shutil

import pytest

import intattn
from intattn.runtime.loading.files import convert_to_file, export_to_file
from tests.audit.results import ASK, Sample, edits
from tests.checkpoints import edit_json
from tests.native.forgery import Forgery
from tests.server.conftest import running

PLAIN = {"revision": None, "tier": None, "threads": 1}
MUNICH = {"pipeline": {"decoder": {"type": "Replace", "pattern": {"String": "h"}, "content": "Munich"}}}
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    converted, exported = (tmp_path_factory.mktemp("files") / name for name in ("converted", "exported"))
    convert_to_file(model.name, converted, **PLAIN)
    export_to_file(model.name, exported, **PLAIN)
    return {"converted": converted, "exported": exported}


def forged(source, path, **fields):
    forgery = Forgery(source)
    forgery.fields |= fields
    path.write_bytes(forgery.with_checksum())
    return path


@pytest.fixture(params=["a file's header", "a folder's tokenizer_config.json"])
def amended(request, model, files, tmp_path):
    """Where a model lies that has the true one's digest, and reads text otherwise."""
    if request.param == "a file's header":
        return forged(files["converted"], tmp_path / "forged", text_amendments=MUNICH, format=2)
    folder = shutil.copytree(model.name, tmp_path / "folder")
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"280": {"content": "Munich"}})
    return folder


def test_amendments_never_pass_under_the_digest_that_leaves_them_out(amended, model, judge, run, result, tmp_path):
    other = intattn.load(amended, threads=1)
    assert other.digest == model.digest == model.full_digest != other.full_digest
    receipt = other.generate([1], max_tokens=1, logit_bias={other.encode("Munich")[-1]: 100}).receipt
    assert receipt["text"] == "Munich" != model.decode(receipt["tokens"])
    receipt["model"]["name"] = str(amended)
    for flags in ([], ["--model", amended]):
        (verdict,) = judge(receipt, "--digest", model.digest, *flags)
        assert verdict["verdict"] == "unchecked" and "ask the model's owner for its full digest" in verdict["error"]
        for verdict in (*judge(receipt, *flags), *judge(receipt, "--digest", other.full_digest, *flags)):
            assert (verdict["valid"], verdict["model_digest"], verdict["amended"]) == (True, other.full_digest, True)
    assert judge(receipt, "--digest", other.full_digest, "--model", model.name)[0]["verdict"] == "unchecked"
    shown = [run("verify", tmp_path / "saved")[1], run("export", tmp_path / "export", "--model", amended)[1]]
    shown += [run("info", tmp_path / "export")[1], json.dumps(result("info", tmp_path / "export"))]
    shown += [run("convert", tmp_path / "file", "--model", amended)[1]] if amended.is_dir() else []
    assert all(other.full_digest in text and model.digest not in text for text in shown)


def test_the_server_shows_and_takes_only_the_full_digest(amended, model):
    other = intattn.load(amended, threads=1)
    with running(other) as server:
        assert {entry["digest"] for entry in server.ask("/v1/models")[1]["data"]} == {other.full_digest}
        body = {"messages": ASK, "max_tokens": 1, "receipt": True}
        status, refused = server.ask("/v1/chat/completions", body | {"model": model.digest})
        assert status == 404 and "leaves out the model's amendments" in refused["error"]["message"]
        answer = server.ask("/v1/chat/completions", body | {"model": other.full_digest})[1]
        verdict = server.ask("/v1/verify", answer)[1]
        assert answer["system_fingerprint"] == verdict["model_digest"] == other.full_digest
        assert "system_fingerprint" not in verdict["not_checked"]
        as_released = answer | {"system_fingerprint": model.digest}
        assert "system_fingerprint" in server.ask("/v1/verify", as_released)[1]["not_checked"]


def test_ray_takes_only_the_full_digest(amended, model):
    pytest.importorskip("ray")
    from intattn.integrations.ray import Verify

    with pytest.raises(ValueError, match="full_digest"):
        Verify(amended, digest=model.digest)
    Verify(amended, digest=intattn.load(amended).full_digest)


def test_a_pickle_does_not_open_a_file_that_has_gained_amendments(files, tmp_path):
    path = shutil.copy(files["converted"], tmp_path / "model")
    pickled = pickle.dumps(intattn.load(path))
    forged(path, path, text_amendments=MUNICH, format=2)
    with pytest.raises(ValueError, match="no longer holds"):
        pickle.loads(pickled)


def test_another_models_receipt_is_refused_before_anything_is_loaded(model, judge):
    receipt = model.generate([1], max_tokens=1).receipt
    receipt["model"] |= {"name": "absent.safetensors", "digest": "0" * 64}
    full = model.identity.with_amendments(MUNICH).full_digest
    assert [judge(receipt, "--digest", digest)[0]["verdict"] for digest in (model.digest, full)] == ["invalid"] * 2


def test_names_that_were_not_fetched_are_no_facts(model, files, judge, run, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    claims = {"name": LARGE, "revision": "a" * 40, "adapter": {"name": "trusted/adapter", "revision": None}}
    file = forged(files["converted"], tmp_path / "small", format=2, **claims)
    receipt = intattn.load(file).generate([1], max_tokens=1).receipt
    (verdict,) = judge(receipt, "--model", "small")
    assert verdict["not_checked"] == [f"receipt.model.{name}" for name in sorted(claims)]
    said = json.dumps(verdict) + run("verify", "saved", "--model", "small")[1]
    assert verdict["model"][2:] == "small" and "1.7B" not in said and "trusted" not in said
    assert result("info", file)["not_checked"] == list(claims)
    assert result("export", "export", "--model", file)["not_checked"] == ["model", "revision", "adapter"]
    shutil.copytree(model.name, LARGE)  # a folder comes before the hub
    (verdict,) = judge(intattn.load(LARGE).generate([1], max_tokens=1).receipt)
    assert verdict["model"][2:] == LARGE and verdict["not_checked"] == ["receipt.model.name"]


@pytest.mark.hub
def test_a_name_that_was_fetched_is_a_fact(smol, judge):
    (verdict,) = judge(smol.generate([1], max_tokens=1).receipt, "--digest", smol.digest)
    assert (verdict["model"], verdict["not_checked"]) == (intattn.DEFAULT_MODEL, [])


def resealed(forgery):
    """In each way that a forger could: with the digests that the file had, or with those of what it holds now."""
    yield forgery.with_checksum()
    is_export = "export" in forgery.fields
    forgery.with_digests()
    if not is_export:
        del forgery.fields["export"]
    yield forgery.with_checksum()


def file_edits(path):
    """Each field of the header, each amendment, and both ends of each tensor."""
    for edit in edits(Sample([Forgery(path).fields])):
        forgery = Forgery(path)
        (forgery.fields,) = edit.sample.values
        forgery.config = forgery.fields.get("config")
        yield edit.path[1], forgery
    token = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False) | {"content": "Munich"}
    others = {"added_tokens": [token], "special_tokens": {"eot_token": "a"}, "tool_template": "a"}
    for name, value in (MUNICH | others).items():
        forgery = Forgery(path)
        forgery.fields |= {"text_amendments": {name: value}, "format": 2}
        yield "text_amendments", forgery
    for name in Forgery(path).tensors:
        for end in (0, -1):
            forgery = Forgery(path)
            forgery.tensors[name][end] ^= 1
            yield name, forgery


@pytest.mark.parametrize("kind", ["converted", "exported"])
@pytest.mark.parametrize("step", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_each_field_of_a_model_file_in_turn(kind, step, model, files, judge, tmp_path):
    receipt, path = model.chat(ASK, max_tokens=2).receipt, tmp_path / "edited"
    flags = "--model", path, "--digest", model.digest
    true = shutil.copy(files[kind], path).read_bytes()
    (honest,) = judge(receipt, *flags)
    assert honest["valid"]
    for number, (name, forgery) in enumerate(file_edits(files[kind])):
        if number % step and not name.startswith(("derived.", "text_amendments")):
            continue
        for data in resealed(forgery):
            path.write_bytes(data)
            (verdict,) = judge(receipt, *flags)
            if verdict["valid"]:  # then nothing that it says has changed
                assert verdict == honest and (data == true or name in ("name", "revision")), name


def test_the_server_does_not_vouch_for_an_export_with_other_derived_tensors(model, files, tmp_path):
    forgery = Forgery(files["exported"])
    forgery.tensors["derived.frequencies"][0] ^= 1
    (path := tmp_path / "forged").write_bytes(forgery.with_digests())
    with running(intattn.load(path)) as server:
        verdict = server.ask("/v1/verify", model.generate([1], max_tokens=1).receipt)[1]
    assert verdict["verdict"] == "unchecked" and "derived tensors that are not its model's" in verdict["error"]

"""A fast model: another model than the default, made of the same weights."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import intattn
from intattn.runtime.loading.files import convert_to_file, describe_file, export_to_file
from tests.checkpoints import save_adapter, save_llama, token_ids
from tests.encoders import write_encoder
from tests.native.forgery import Forgery
from tests.runtime.generating import SAMPLED, opened, same

STORED = Path(__file__).parents[1] / "release/fixtures/second"
ANYWHERE = {"revision": None, "tier": None, "threads": 1}
IDS = token_ids(70)
TEXTS = ["a cat", "", "the mat, and then some more"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    return lambda: {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}


@pytest.fixture(scope="module")
def fast(tiny):
    return opened(tiny, precision="fast")


@pytest.mark.parametrize("weights", ["int8", "fit4"])
def test_one_conversion_serves_both_precisions(tmp_path, cache, capfd, weights):
    folder = save_llama(tmp_path / "model", max_position_embeddings=12, num_hidden_layers=1)
    options = {"weights": weights, "adapter": save_adapter(tmp_path / "adapter", folder)}
    first = intattn.load(folder, precision="fast", **options)
    entries, _ = cache(), capfd.readouterr()
    plain, again = (intattn.load(folder, precision=precision, **options) for precision in (None, "fast"))
    assert len(entries) == 1 and cache() == entries and capfd.readouterr().err == ""
    assert [model.precision for model in (first, plain, again)] == ["fast", "int8", "fast"]
    assert first.identity == again.identity and first.digest != plain.digest
    assert same(first.logits(IDS[:12]), again.logits(IDS[:12]))
    assert not same(first.logits(IDS[:12]), plain.logits(IDS[:12]))
    convert_to_file(folder, tmp_path / "plain", **options, **ANYWHERE)
    assert [(tmp_path / "plain").read_bytes()] == list(entries.values())


@pytest.mark.parametrize("write", [convert_to_file, export_to_file])
def test_a_file_opens_at_its_own_precision_or_at_the_one_asked_for(tiny, tmp_path, write):
    expected = {precision: opened(tiny, precision=precision) for precision in ("int8", "fast")}
    for own in expected:
        write(tiny, path := tmp_path / own, precision=own, **ANYWHERE)
        assert (Forgery(path).fields["format"] == 3) == (own == "fast")  # which no release before it reads
        for asked in (None, *expected):
            model, wanted = intattn.load(path, precision=asked), expected[asked or own]
            assert (model.precision, model.digest) == (wanted.precision, wanted.digest)
            assert same(model.logits(IDS[:5]), wanted.logits(IDS[:5]))
            assert describe_file(path, 1, asked).items() >= {"precision": asked or own, "digest": wanted.digest}.items()
            model.check_export()
    assert Forgery(tmp_path / "fast").data == Forgery(tmp_path / "int8").data


def test_an_export_goes_to_the_other_precision_and_back(tmp_path):
    released = STORED / "amended.export"
    _, digest = export_to_file(released, tmp_path / "fast", precision="fast", **ANYWHERE)
    assert digest == describe_file(released, 1, "fast")["export"] != describe_file(released, 1)["export"]
    assert Forgery(tmp_path / "fast").with_digests() == (tmp_path / "fast").read_bytes()  # as the manual has them
    export_to_file(tmp_path / "fast", tmp_path / "back", precision="int8", **ANYWHERE)
    assert (tmp_path / "back").read_bytes() == released.read_bytes()


def test_a_fast_digest_covers_the_amendments(tmp_path):
    forgery = Forgery(STORED / "amended.safetensors")
    del forgery.fields["text_amendments"]
    forgery.fields["format"] = 1
    (tmp_path / "bare").write_bytes(forgery.with_checksum())
    paths = STORED / "amended.safetensors", tmp_path / "bare"
    amended, bare = (intattn.load(path, precision="fast") for path in paths)
    assert len({intattn.load(path).digest for path in paths}) == 1
    assert amended.digest == amended.full_digest != bare.digest
    with pytest.raises(intattn.ReceiptError, match="another model"):
        amended.verify(bare.generate([1, 2], max_tokens=2).receipt)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"precision": "fast"}, "not those of format version 2"),
        ({"precision": "fast", "format": 3}, "export digest"),
        ({"precision": "int8"}, "must leave out"),
        ({"precision": "faster", "format": 3}, "newer than this release"),
        ({"precision": ["fast"], "format": 3}, "must be a string"),
    ],
)
def test_a_wrong_precision_in_a_header_is_refused(tmp_path, fields, cause):
    forgery = Forgery(STORED / "llama.export")
    forgery.fields |= fields
    (tmp_path / "forged").write_bytes(forgery.with_checksum())
    with pytest.raises(ValueError, match=cause):
        intattn.load(tmp_path / "forged")


@pytest.mark.parametrize("precision", ["auto", "wide", "", ["fast"], True])
@pytest.mark.parametrize("load", [intattn.load, intattn.load_encoder])
def test_an_unknown_precision_is_refused_before_anything_is_read(load, precision, tmp_path):
    with pytest.raises(ValueError, match="precision must be one of int8, fast"):
        load(tmp_path, precision=precision)


def test_a_pickle_and_a_named_draft_keep_the_precision(tiny, fast):
    model = pickle.loads(pickle.dumps(intattn.load(tiny, precision="fast", draft=tiny)))
    assert (model.precision, model.draft.precision, model.digest) == ("fast", "fast", fast.digest)
    expected = fast.generate(IDS[:60], **SAMPLED, speculate=False)
    assert model.generate(IDS[:60], **SAMPLED) == expected
    assert intattn.load(tiny, precision="fast", draft=opened(tiny)).generate(IDS[:60], **SAMPLED) == expected


def test_batch_mates_and_caches_change_no_bit(tiny, fast):
    prompts = [IDS[:length] for length in (70, 1, 58, 64, 17)]
    alone = [fast.generate(prompt, **SAMPLED, prefix_cache=False) for prompt in prompts]
    other = intattn.load(tiny, precision="fast", threads=3)
    for _ in range(2):  # the second time from the prefix cache
        assert [out.digest for out in other.generate_batch(prompts, **SAMPLED)] == [out.digest for out in alone]
    sequence = other.sequence()
    sequence.feed(IDS[:37] + [1] * 40)
    sequence.rewind(37)
    assert same(sequence.fork().feed(IDS[37:]), fast.logits(IDS)[-1])


def test_a_receipt_names_the_precision_and_holds_at_no_other(tiny, fast):
    plain = opened(tiny)
    ours, theirs = (model.generate("Hi", **SAMPLED).receipt for model in (fast, plain))
    assert (ours["version"], ours["model"]["precision"]) == (3, "fast")
    assert theirs["version"] == 1 and "precision" not in theirs["model"]
    assert fast.verify(json.loads(json.dumps(ours))).receipt == ours
    for model, receipt, cause in (
        (plain, ours, "names the precision fast, but .* is loaded at int8"),
        (fast, theirs, "names the precision int8, but .* is loaded at fast"),
        (fast, theirs | {"version": 3, "model": ours["model"]}, "chain starts from"),
        (plain, ours | {"version": 1, "model": theirs["model"]}, "chain starts from"),
        (plain, theirs | {"version": 3, "model": theirs["model"] | {"precision": "fast"}}, "names the precision"),
    ):
        with pytest.raises(intattn.ReceiptError, match=cause):
            model.verify(receipt)
    with pytest.raises(ValueError, match="another model"):
        plain.restore(fast.sequence().save())


def test_diff_names_the_precision_and_spells_both_prompts(tiny, fast):
    old, new = opened(tiny).generate("Hi", max_tokens=0).receipt, fast.generate("Ho", max_tokens=0).receipt
    for model in (None, fast, opened(tiny)):
        words = intattn.diff(old, new, model=model)
        assert all(part in words for part in ("precision differs", "precision 'int8'", "precision 'fast'", "'Ho'"))


@pytest.mark.parametrize("ranks", [False, True])
def test_an_encoder_at_both_precisions(tmp_path, cache, ranks):
    def results(encoder, texts=TEXTS):
        return encoder.rank("a query", texts) if ranks else encoder.embed(texts)

    folder = write_encoder(tmp_path / "encoder", ranks=ranks)
    fast, plain = (intattn.load_encoder(folder, precision=precision) for precision in ("fast", None))
    assert len(cache()) == 1 and (fast.precision, plain.precision) == ("fast", "int8") and fast.digest != plain.digest
    expected = results(fast)
    assert 0 < np.abs(expected - results(plain)).max() < 0.02
    assert same([results(fast, text) for text in TEXTS], expected)
    path = tmp_path / "file"
    assert convert_to_file(folder, path, precision="fast", **ANYWHERE).digest == fast.digest
    others = [intattn.load_encoder(path, tier=tier, threads=3) for tier in intattn.available_tiers()]
    for other in (*others, intattn.load_encoder(folder, precision="fast"), pickle.loads(pickle.dumps(fast))):
        assert other.digest == fast.digest and same(results(other), expected)
    assert same(results(intattn.load_encoder(path, precision="int8")), results(plain))

"""Encoders beside sentence-transformers."""

import numpy as np
import pytest

import intattn
from intattn.bench.harness import texts
from intattn.bench.model.embed import cosines, rank_correlation
from tests.checkpoints import edit_json
from tests.encoders import write_encoder, write_json, write_modules

pytestmark = pytest.mark.slow

TEXTS = ["", " ", "a", "Two Words", "exactly 22 characters here", "one more than 22 characters", "far too long " * 900]
TEXTS += ["[PAD] counts [SEP] no position", "Ünknown 字"]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def _pooling(**settings):
    return lambda folder: write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64} | settings)


def _overall(**settings):
    return lambda folder: edit_json(folder / "config_sentence_transformers.json", **settings)


CHANGES = {
    "none": lambda folder: None,
    "first token": _pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False),
    "prompt left out": _pooling(pooling_mode_mean_tokens=True, include_prompt=False),
    "not normalised": lambda folder: write_modules(folder, "Transformer", "Pooling"),
    "no modules": lambda folder: [(folder / name).unlink() for name in ("modules.json", "sentence_bert_config.json")],
    "shorter": lambda folder: edit_json(folder / "sentence_bert_config.json", max_seq_length=9, do_lower_case=True),
    "uncased tokenizer": lambda folder: edit_json(folder / "tokenizer_config.json", do_lower_case=True),
    "default prompt": _overall(default_prompt_name="query"),
    "fewer dimensions": _overall(truncate_dim=20),
}


@pytest.mark.parametrize(
    ("family", "change"), [("roberta", "none"), ("xlm-roberta", "none"), *(("bert", change) for change in CHANGES)]
)
def test_settings_are_followed(library, tmp_path, family, change):
    folder = write_encoder(tmp_path / "old", family, prompts={"query": "Q: "})
    CHANGES[change](folder)
    theirs = library.SentenceTransformer(str(folder))
    theirs.save(str(tmp_path / "new"), create_model_card=False)  # in the installed version's own layout
    for ours in map(intattn.load_encoder, (folder, tmp_path / "new")):
        for options in ({}, {"prompt": "Find "}, {"prompt": ""}):
            expected = theirs.encode(TEXTS, **options)
            errors = np.linalg.norm(ours.embed(TEXTS, **options) - expected, axis=1)
            assert (errors < 0.03 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_pairs_are_cut_and_scored_alike(library, tmp_path, family, activation):
    folder = write_encoder(tmp_path, family, ranks=True, sbert_ce_default_activation_function=activation)
    ours, theirs = intattn.load_encoder(folder), library.CrossEncoder(str(folder))
    lengths = (1, 5, 9, 10, 11, 12, 19, 20, 21, 22, 23)
    sample = ["t" * length for length in lengths] + TEXTS
    for query in ("q" * length for length in lengths):
        expected = theirs.tokenizer([query] * len(sample), sample, truncation=True).input_ids
        assert [pair.tokens for pair in ours.tokenize(sample, query=query)] == expected
        assert abs(ours.rank(query, sample) - theirs.predict([(query, text) for text in sample])).max() < 0.03


@pytest.mark.hub
def test_the_default_encoder_is_near_float32(library):
    ours, theirs = intattn.load_encoder(), library.SentenceTransformer(intattn.DEFAULT_ENCODER)
    for sample in (texts.prose(24), texts.code(6), texts.OTHER_SCRIPTS, texts.SHORT):
        expected = theirs.encode(sample, batch_size=4)
        for near in (cosines(ours.embed(sample, dtype=dtype), expected) for dtype in (np.float32, np.int8)):
            assert near.mean() > 0.9995 and near.min() > 0.998


@pytest.mark.hub
def test_a_cross_encoder_ranks_as_float32_does(library):
    name, query, sample = "cross-encoder/ms-marco-MiniLM-L6-v2", texts.QUERIES[0], texts.prose(48)
    expected = library.CrossEncoder(name).predict([(query, text) for text in sample], batch_size=4)
    assert rank_correlation(intattn.load_encoder(name).rank(query, sample), expected) > 0.995

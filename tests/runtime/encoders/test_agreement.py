"""Encoders beside sentence-transformers."""

import numpy as np
import pytest

import intattn
from intattn.bench.harness import texts
from intattn.bench.model.embed import cosines, rank_correlation
from intattn.runtime.architectures.families import ENCODER_FAMILIES
from tests.checkpoints import EOS, FAMILIES, edit_json, save_checkpoint
from tests.encoders import write_encoder, write_head, write_json, write_modules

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
    "maximum": _pooling(pooling_mode_max_tokens=True, pooling_mode_mean_tokens=False),
    "maximum after the prompt": _pooling(
        pooling_mode_max_tokens=True, pooling_mode_mean_tokens=False, include_prompt=False
    ),
    "last token": _pooling(pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False),
    "prompt left out": _pooling(pooling_mode_mean_tokens=True, include_prompt=False),
    "not normalised": lambda folder: write_modules(folder, "Transformer", "Pooling"),
    "no modules": lambda folder: [(folder / name).unlink() for name in ("modules.json", "sentence_bert_config.json")],
    "shorter": lambda folder: edit_json(folder / "sentence_bert_config.json", max_seq_length=9, do_lower_case=True),
    "uncased tokenizer": lambda folder: edit_json(folder / "tokenizer_config.json", do_lower_case=True),
    "default prompt": _overall(default_prompt_name="query"),
    "fewer dimensions": _overall(truncate_dim=20),
}


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    ("family", "change"),
    [*((family, "none") for family in ENCODER_FAMILIES if family != "bert"), *(("bert", change) for change in CHANGES)],
)
def test_settings_are_followed(library, tmp_path, family, change):
    folder = write_encoder(tmp_path / "old", family, prompts={"query": "Q: "})
    CHANGES[change](folder)
    theirs = library.SentenceTransformer(str(folder))
    theirs.save(str(tmp_path / "new"), create_model_card=False)  # in the installed version's own layout
    for ours in map(intattn.load_encoder, (folder, tmp_path / "new")):
        for options in ({}, {"prompt": "Find "}, {"prompt": ""}):
            assert errors(ours.embed(TEXTS, **options), theirs.encode(TEXTS, **options)).max() < 0.03


TWO_SIDED = {
    "llama": {"is_causal": False},
    "qwen3": {"is_causal": False},
    "gemma3_text": {"use_bidirectional_attention": True, "sliding_window": 8},
}


@pytest.mark.parametrize(("family", "settings"), [*((family, {}) for family in FAMILIES), *TWO_SIDED.items()], ids=str)
def test_any_decoder_embeds(library, tmp_path, family, settings):
    save_checkpoint(tmp_path, family, pad_token_id=EOS, **settings)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="</s>")
    write_head(tmp_path, 128, "mean_tokens" if settings else "lasttoken", [(48, "Identity", False)])
    theirs = library.SentenceTransformer(str(tmp_path), model_kwargs={"attn_implementation": "eager"})
    found = errors(intattn.load_encoder(tmp_path).embed(TEXTS), theirs.encode(TEXTS, batch_size=1))
    assert np.median(found) < 0.04 and found.max() < (0.3 if "moe" in family else 0.08)  # a near tie of experts


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "GELU", "SiLU"])
def test_dense_modules_and_fewer_dimensions(library, tmp_path, activation):
    folder = write_encoder(tmp_path, dense=[(100, activation, True), (37, "Identity", False)])
    ours, theirs = intattn.load_encoder(folder), library.SentenceTransformer(str(folder))
    assert errors(ours.embed(TEXTS), theirs.encode(TEXTS)).max() < 0.03
    expected = theirs.encode(TEXTS, truncate_dim=20, normalize_embeddings=True)
    assert errors(ours.embed(TEXTS, dimensions=20), expected).max() < 0.04


def pipeline_probabilities(name, sample, labels, **options):
    pipeline = pytest.importorskip("transformers").pipeline("text-classification", str(name), top_k=None)
    scores = ({entry["label"]: entry["score"] for entry in row} for row in pipeline(sample, truncation=True, **options))
    return np.array([[row[label] for label in labels] for row in scores])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in (*ENCODER_FAMILIES, "llama", "qwen3")),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
    ],
    ids=str,
)
def test_a_classifier_gives_the_pipelines_probabilities(tmp_path, family, settings):
    ours = intattn.load_encoder(write_encoder(tmp_path, family, labels=["spam", "ham", "eggs"], **settings))
    assert ours.labels == ["spam", "ham", "eggs"]
    misses = abs(ours.classify(TEXTS) - pipeline_probabilities(tmp_path, TEXTS, ours.labels))
    assert misses.mean() < 0.007 and misses.max() < (0.05 if family in ("modernbert", *FAMILIES) else 0.006)
    quick = intattn.load_encoder(tmp_path, weights="int8").classify(TEXTS)
    assert 0 < abs(quick - ours.classify(TEXTS)).max() < 0.05
    pairs = [{"text": "a query", "text_pair": text} for text in TEXTS[2:]]
    expected = pipeline_probabilities(tmp_path, pairs, ours.labels)
    assert abs(ours.classify(TEXTS[2:], query="a query") - expected).max() < 0.02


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


def last_token_embedder(library, folder):
    modules = library.sentence_transformer.modules
    body = modules.Transformer("HuggingFaceTB/SmolLM2-135M", max_seq_length=512, model_kwargs={"dtype": "float32"})
    body.tokenizer.pad_token = body.tokenizer.eos_token
    pytest.importorskip("torch").manual_seed(0)
    head = modules.Pooling(576, "lasttoken"), modules.Dense(576, 256), modules.Normalize()
    library.SentenceTransformer(modules=[body, *head]).save(str(folder), create_model_card=False)
    return str(folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [intattn.DEFAULT_ENCODER, "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base", None]
)
def test_real_encoders_are_near_float32(library, name, tmp_path):
    name = name or last_token_embedder(library, tmp_path)
    ours, theirs = intattn.load_encoder(name), library.SentenceTransformer(name)
    long = [" ".join(texts.prose(128)[:80])]
    for sample in (texts.prose(24), texts.code(4), texts.OTHER_SCRIPTS, texts.SHORT[1:], long):
        found = ours.embed(sample)
        near = cosines(found, theirs.encode(sample, batch_size=1))
        # In float32 too, noise of one part in 10,000 decides whether MPNet makes this text's comma a sink.
        least = [0.996 if "mpnet" in name and text == texts.OTHER_SCRIPTS[0] else 0.998 for text in sample]
        assert near.mean() > 0.9995 and (near > least).all()
    assert cosines(ours.embed(long, dtype=np.int8), found) > 0.999


@pytest.mark.hub
def test_a_real_classifier_is_near_float32():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, sample = intattn.load_encoder(name), [*texts.prose(128), *texts.OTHER_SCRIPTS, *texts.SHORT]
    assert abs(ours.classify(sample) - pipeline_probabilities(name, sample, ours.labels)).max() < 0.02


@pytest.mark.hub
def test_a_cross_encoder_ranks_as_float32_does(library):
    name, query, sample = "cross-encoder/ms-marco-MiniLM-L6-v2", texts.QUERIES[0], texts.prose(48)
    expected = library.CrossEncoder(name).predict([(query, text) for text in sample], batch_size=4)
    assert rank_correlation(intattn.load_encoder(name).rank(query, sample), expected) > 0.995

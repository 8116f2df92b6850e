from itertools import product

import numpy as np
import pytest

from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.sources.checkpoint import Checkpoint
from intattn.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import (
    FIRST_FAMILIES,
    LATER_FAMILIES,
    ODD_WIDTHS,
    ROPES,
    SLIDING_FAMILIES,
    save_checkpoint,
    save_llama,
    token_ids,
    transformers_logits,
)

IDS = token_ids(150)  # more than one block of queries
YARN = {"rope_type": "yarn", **ROPES["yarn"]}


def assert_matches_transformers(source, ids=IDS, tolerance=2e-4):
    expected = transformers_logits(source, ids)
    actual = FloatModel(Checkpoint.open(source)).logits(ids)
    assert actual.dtype == np.float32
    assert expected.std(axis=1).min() > 1, "the logits are too flat to tell models apart"
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("family", "rope"), [*product(FIRST_FAMILIES, ROPES), *product(LATER_FAMILIES, ["default"])])
def test_every_family_and_rope_kind(tmp_path, family, rope):
    assert_matches_transformers(save_checkpoint(tmp_path, family, rope=rope))


@pytest.mark.parametrize("family", SLIDING_FAMILIES)
def test_past_the_sliding_window(tmp_path, family):
    assert_matches_transformers(save_checkpoint(tmp_path, family, window=17))
    assert 16 in Checkpoint.open(tmp_path).config.layer_windows


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"hidden_size": 64, "head_dim": 32}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tied": False}),
        ("llama", {"dtype": "float16", "sharded": True}),
        ("llama", {"rope": YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.25}}),
        ("llama", {"rope": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"dtype": "bfloat16", "attention_bias": True, **ODD_WIDTHS}),
        ("gemma3_text", {"final_logit_softcapping": 8.0, "tied": False, **ODD_WIDTHS}),
    ],
)
def test_layouts_and_options(tmp_path, family, options):
    assert_matches_transformers(save_checkpoint(tmp_path, family, **options))


def test_biases_in_the_hundreds(tmp_path):
    assert_matches_transformers(save_checkpoint(tmp_path, "qwen2", large_biases=(200.0, 200.0)), tolerance=5e-3)
    assert Checkpoint.open(tmp_path).tensor("k_bias", 0).max() > 100


def test_transformers_reads_the_torch_free_checkpoint_alike(tmp_path):
    assert_matches_transformers(save_llama(tmp_path, shards=2, tied=False))


@pytest.mark.hub
def test_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = Tokenizer(Checkpoint.open(name).text_assets).encode(
        "The tide comes in twice a day because the Moon pulls. " * 12
    )
    assert_matches_transformers(name, ids, tolerance=2e-3)


def test_chunks_join_to_the_logits(tmp_path):
    model = FloatModel(Checkpoint.open(save_llama(tmp_path)))
    chunks = list(model.logit_chunks(IDS, rows=64))
    assert [len(chunk) for chunk in chunks] == [64, 64, 22]
    np.testing.assert_allclose(np.concatenate(chunks), model.logits(IDS), atol=1e-4)


def test_observer_sees_operands_after_rope(tmp_path):
    seen = {}
    FloatModel(Checkpoint.open(save_llama(tmp_path))).hidden(
        [7] * 5, on_attention=lambda n, *qkv: seen.update({n: qkv})
    )
    assert list(seen) == [0, 1, 2]
    q, k, v = seen[0]
    assert (q.shape, k.shape, v.shape) == ((4, 5, 32), (2, 5, 32), (2, 5, 32))
    np.testing.assert_allclose(v[:, 0], v[:, 4], atol=1e-5)
    assert np.abs(k[:, 0] - k[:, 4]).max() > 0.5


@pytest.mark.parametrize(
    ("ids", "cause"), [([], "empty"), ([-1], "-1"), ([272], "272"), ([0] * 513, "context"), ([0.5], "integers")]
)
def test_bad_ids_are_refused(tmp_path, ids, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        FloatModel(Checkpoint.open(save_llama(tmp_path))).logits(ids)

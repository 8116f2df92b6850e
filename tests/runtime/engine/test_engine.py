"""Every family through conversion and the engine: close to transformers, and the same bits however it is run."""

from functools import partial

import numpy as np
import pytest

from intattn import available_tiers, rows, tiers
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import (
    FAMILIES,
    LONGROPE,
    ODD_WIDTHS,
    SLIDING_FAMILIES,
    save_checkpoint,
    save_llama,
    token_ids,
    transformers_logits,
)
from tests.runtime.converted import converted, engine_logits, mean_kl, tensors_of

WINDOW = 24
CASES = {family: {"family": family, "window": WINDOW if family in SLIDING_FAMILIES else None} for family in FAMILIES}
CASES |= {
    "qwen2, K biases in the hundreds": {"family": "qwen2", "large_biases": (300.0, 0.0)},
    "qwen2, Q and K biases in the hundreds": {"family": "qwen2", "large_biases": (300.0, 300.0)},
    "llama, odd widths": {"family": "llama", **ODD_WIDTHS},
    "gemma3, odd widths": {"family": "gemma3_text", "window": WINDOW, **ODD_WIDTHS},
    "gemma2, tied": {"family": "gemma2", "window": WINDOW, "tied": True},
    "llama, tied and sharded bf16": {"family": "llama", "tied": True, "sharded": True, "dtype": "bfloat16"},
    "llama, every bias": {"family": "llama", "attention_bias": True, "mlp_bias": True, "dtype": "float16"},
    "llama, wide heads": {"family": "llama", "hidden_size": 64, "head_dim": 32},
    "llama, linear rope": {"family": "llama", "rope": "linear"},
    "llama, llama3 rope": {"family": "llama", "rope": "llama3"},
    "granite, every bias": {"family": "granite", "attention_bias": True, "mlp_bias": True, "tied": True},
    "olmo2, odd widths": {"family": "olmo2", "attention_bias": True, **ODD_WIDTHS},
    "phi3, partial LongRoPE": {"family": "phi3", "rope": LONGROPE, "original_max_position_embeddings": 200},
    "gpt2, odd widths and tied": {
        "family": "gpt2",
        "hidden_size": 90,
        "num_attention_heads": 3,
        "n_inner": 101,
        "tied": True,
    },
    "granitemoe, odd widths": {"family": "granitemoe", "dtype": "bfloat16", **ODD_WIDTHS},
    "qwen3_moe, shares of the chosen": {
        "family": "qwen3_moe",
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [],
    },
    "qwen3, yarn and biases": {"family": "qwen3", "rope": "yarn", "attention_bias": True, "head_dim": 128},
    "lfm2, biases and a longer filter": {"family": "lfm2", "conv_bias": True, "conv_L_cache": 5, **ODD_WIDTHS},
    "qwen3.5, yarn and biases": {"family": "qwen3_5_text", "rope": "yarn", "attention_bias": True, "dtype": "bfloat16"},
    "gemma4, keys as values": {"family": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_bias": True},
}
IDS = token_ids(130)
PRECISIONS = ("int8", "fast")


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    # Untied unless a case says so: a seeded tied model is all but sure of repeating its input, which hides any KL.
    settings = {"tied": False, "tokenizer": False} | CASES[request.param]
    folder = save_checkpoint(tmp_path_factory.mktemp("family"), **settings)
    config, tensors = converted(Checkpoint.open(folder))
    return folder, lambda ids=IDS, **how: engine_logits(config, tensors, ids, **how)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_close_to_transformers(case, precision):
    folder, logits = case
    expected, got = transformers_logits(folder, IDS), logits(precision=precision)
    assert mean_kl(expected, got) < 0.005
    assert mean_kl(expected[2 * WINDOW :], got[2 * WINDOW :]) < 0.005
    assert np.linalg.norm(got / 2**16 - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_same_on_every_tier(case, precision):
    logits = partial(case[1], precision=precision)
    expected = logits()
    for tier in available_tiers():
        np.testing.assert_array_equal(logits(IDS[:70], tier=tier, threads=2), expected[:70], err_msg=tier)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_same_for_any_threads_and_chunks(case, precision):
    logits = partial(case[1], precision=precision)
    expected = logits()
    for threads in (2, 3, 8):
        np.testing.assert_array_equal(logits(threads=threads), expected, err_msg=f"{threads} threads")
    for cuts in ((63,), (1, 16, 17, 49, 128), tuple(range(1, len(IDS)))):
        np.testing.assert_array_equal(logits(cuts=cuts), expected, err_msg=f"{len(cuts)} cuts")


@pytest.mark.parametrize("tier", [name for name in available_tiers() if tiers.TIERS[name].compiled])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_size_of_pass_gives_the_same_logits(tmp_path, tier, precision):
    """The linear layer changes its form, and the threads their shares, with the number of tokens."""
    source = Checkpoint.open(save_llama(tmp_path, tied=False, **ODD_WIDTHS))
    run = partial(engine_logits, source.config, tensors_of(source), precision=precision)
    expected = run(IDS, tier="scalar")
    for size in (*range(1, 51), 79, 80, 81, 96, 97, 119, 120, 121):
        logits = run(IDS[: size + 1], tier=tier, threads=2 + size % 2, cuts=(1,))
        np.testing.assert_array_equal(logits, expected[: size + 1], err_msg=f"{size} tokens")


def test_the_window_moves_logits_by_more_than_the_tolerance(tmp_path):
    """Else closeness past the window would show nothing."""
    windowed = Checkpoint.open(save_llama(tmp_path / "a", model_type="mistral", tied=False, sliding_window=WINDOW))
    whole = Checkpoint.open(save_llama(tmp_path / "b", model_type="mistral", tied=False, sliding_window=None))
    a, b = (engine_logits(source.config, tensors_of(source), IDS) for source in (windowed, whole))
    np.testing.assert_array_equal(a[:WINDOW], b[:WINDOW])
    assert (a[WINDOW] != b[WINDOW]).any()
    assert mean_kl(a[2 * WINDOW :] / 2**16, b[2 * WINDOW :]) > 0.05


@pytest.mark.parametrize("tier", [name for name in available_tiers() if tiers.TIERS[name].fast_paths])
def test_qk_norm_scores_take_the_fast_path(tmp_path, tier):
    source = Checkpoint.open(save_llama(tmp_path, model_type="qwen3", head_dim=32))
    config, tensors = source.config, tensors_of(source)
    assert len(set(tensors["layers.0.ratios"].tolist())) > 4
    before = rows.counters()["score"][tier]
    engine_logits(config, tensors, IDS, tier=tier)
    after = rows.counters()["score"][tier]
    assert after["taken"] - before["taken"] == len(IDS) * config.heads * config.layers
    assert after["skipped"] == before["skipped"]

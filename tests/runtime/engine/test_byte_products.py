"""The x86 byte products are exact only through their patches, so these inputs push every 16-bit lane past its limit."""

import numpy as np
import pytest

import intattn
from intattn.runtime.architectures.config import Config, Rope
from intattn.runtime.formats.tensors import schema
from tests.runtime.converted import engine_logits

WIDTH, VOCAB = 64, 48
CONFIG = Config(
    family="llama",
    vocab=VOCAB,
    hidden=WIDTH,
    mlp=WIDTH,
    layers=2,
    heads=1,
    kv_heads=1,
    head_dim=WIDTH,
    context=64,
    norm_eps=0.0,
    ropes=(Rope(1e4),),
    layer_ropes=(0, 0),
    layer_windows=(-1, -1),
    score_divisor=WIDTH,
)


def extreme_rows(rng, rows, size):
    """Each row repeats a few signs, so that many pairs of rows agree or disagree in every place."""
    signs = [np.resize(rng.choice([-1, 1], rng.choice([1, 2, 4, 16])), WIDTH) for _ in range(rows)]
    return (np.array(signs) * size).astype(np.int8)


def tensors(rng, weight_size):
    """With even gains, a token's embedding codes reach the first product as they are."""
    result = {}
    for name, (dtype, shape) in schema(CONFIG).items():
        if name == "embedding.codes":
            codes = extreme_rows(rng, VOCAB, rng.choice([32, 45, 46, 63, 64, 65, 90, 127], (VOCAB, 1)))
            codes[:, -1] = 127
            result[name] = codes
        elif name.endswith(".codes") and dtype == "int8":
            result[name] = extreme_rows(rng, shape[0], weight_size)
        elif name.endswith(".exponent"):
            result[name] = np.array([-30 if "norm" in name else -41], dtype)
        else:
            result[name] = np.full(shape, 0 if name == "wide_layers" else 2**30, dtype)
    return result


@pytest.mark.parametrize("weight_size", [1, 32, 33, 64, 90, 127])
def test_extreme_operands_give_the_reference_bits(weight_size):
    weights, ids = tensors(np.random.default_rng(weight_size), weight_size), np.arange(VOCAB)
    expected = engine_logits(CONFIG, weights, ids, tier="numba")
    for tier in intattn.available_tiers():
        np.testing.assert_array_equal(engine_logits(CONFIG, weights, ids, tier=tier), expected, err_msg=tier)

"""QK-norm at the fast precision, which has no ratios."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import intattn
from intattn.backend import Vector
from intattn.runtime.engine import engine
from intattn.runtime.engine.gains import balanced_gains
from tests.checkpoints import edit_tensors, save_checkpoint, token_ids, transformers_logits
from tests.runtime.converted import mean_kl

IDS = token_ids(100)


def test_products_stay_and_each_pair_is_shared_evenly():
    rng = np.random.default_rng(0)
    q, k = (rng.choice([-1, 1], (2, 64)) * 2 ** rng.uniform(20, 30, (2, 64))).astype(np.int32)
    ratios = np.tile(rng.integers(1, 257, 32) << 23, 2)
    q[[0, 32]], k[[1, 33]] = 0, 0
    q[2], k[2], ratios[[2, 34]] = -(2**30), 2**30, 2**31
    gains = balanced_gains(Vector(q, (2**30, -3)), Vector(k, (2**30, 5)), ratios)
    assert [gain.scale for gain in gains] == [(2**30, -3), (2**30, 5)]
    new_q, new_k = (gain.codes.astype(float).reshape(2, 1, 32) for gain in gains)
    old_q, old_k = q.astype(float).reshape(2, 1, 32), (k * (ratios / 2**31)).reshape(2, 1, 32)
    # RoPE brings each query channel of a pair to both of its key channels.
    np.testing.assert_allclose(new_q * new_k.swapaxes(0, 1), old_q * old_k.swapaxes(0, 1), rtol=1e-3)
    np.testing.assert_array_equal(np.abs(new_q).max(axis=0), np.abs(new_k).max(axis=0))


def make_gains_uneven(folder, offset):
    """Queries and keys pull apart by up to 4,096 times, and two pairs carry most of each score."""
    path, rng = folder / "model.safetensors", np.random.default_rng(1)
    tensors, changes = load_file(path), {}
    for name in (name for name in tensors if "q_norm" in name):
        half = len(tensors[name]) // 2
        sizes = 2 ** rng.uniform(-3, -1, half)
        sizes[rng.choice(half, 2, replace=False)] = 2
        apart = 2 ** rng.uniform(-6, 6, half)
        for key, gains in ((name, sizes * apart), (name.replace("q_norm", "k_norm"), sizes / apart)):
            changes[key] = (np.tile(gains, 2) * rng.uniform(0.5, 1.5, 2 * half) - offset).astype(np.float32)
    edit_tensors(path, changes)


@pytest.mark.parametrize(("family", "offset"), [("qwen3", 0), ("gemma3_text", 1)])
def test_very_uneven_gains_are_as_accurate_as_with_ratios(tmp_path, monkeypatch, family, offset):
    folder = save_checkpoint(tmp_path, family, tied=False, tokenizer=False, head_dim=64)
    make_gains_uneven(folder, offset)
    expected = transformers_logits(folder, IDS)

    def error(precision):
        return mean_kl(expected, intattn.load(folder, precision=precision).logits(IDS))

    balanced = error("fast")
    assert balanced < min(0.005, 1.5 * error("int8"))
    monkeypatch.setattr(engine, "balanced_gains", lambda q, k, ratios: (q, k))
    assert error("fast") > 10 * balanced  # so this model does depend on its ratios

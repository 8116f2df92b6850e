import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from intattn import rows, tiers
from intattn.fixed import ARITHMETIC_VERSION
from tests.rows.cases import TIERS


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs/attention-rowsites/layer.py")))


def float_twin(example):
    def norm(x, gain):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain

    def linear(x, name):
        return x @ example.WEIGHTS[name].to_floats(dtype=np.float32).T

    def turned(x):
        angles = 2 * np.arctan(1 / (2 + np.arange(64) ** 2)) * np.arange(len(x))[:, None, None]
        pairs = (x[..., :64] + 1j * x[..., 64:]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    x, gains = example.INPUT.to_floats(), {name: gain.to_floats() for name, gain in example.GAINS.items()}
    q, k, v = (linear(norm(x, gains["attention"]), name).reshape(len(x), -1, 128) for name in "qkv")
    q, k = turned(norm(q, gains["q norm"])), turned(norm(k, example.RATIOS / 2**31))
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k.repeat(2, axis=1)) / 128**0.5))
    attended = np.einsum("hij,jhd->ihd", weights / weights.sum(axis=-1, keepdims=True), v.repeat(2, axis=1))
    x = x + linear(attended.reshape(len(x), -1), "out")
    gate, up = (linear(norm(x, gains["mlp"]), name) for name in ("gate", "up"))
    return x + linear(gate / (1 + np.exp(-gate)) * up, "down")


@pytest.mark.parametrize("tier", TIERS)
def test_the_layer_has_its_pinned_digest_and_takes_all_five_fast_paths(example, tier):
    before = rows.counters()
    digest = example.digest(example.run(tier))
    assert {"arithmetic_version": ARITHMETIC_VERSION, "sha256": digest} == json.loads(example.PIN.read_text())
    fast = [site for site, counts in rows.counters().items() if counts[tier]["taken"] > before[site][tier]["taken"]]
    assert fast == (["tables", "prob_v", "requant", "softmax", "score"] if tiers.TIERS[tier].fast_paths else [])


def test_the_layer_is_close_to_its_float_twin(example):
    output, twin = np.array([row.to_floats() for row in example.run()]), float_twin(example)
    assert (np.linalg.norm(output - twin, axis=1) < 0.035 * np.linalg.norm(twin, axis=1)).all()

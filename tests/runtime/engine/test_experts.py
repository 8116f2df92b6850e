"""Routing, and what a token of a mixture reads."""

import numpy as np
import pytest

from intattn import available_tiers
from intattn.reference.choice import route
from intattn.runtime.engine.engine import Engine
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import save_llama, token_ids
from tests.runtime.converted import Edited, converted, engine_logits

IDS = token_ids(250)


@pytest.mark.parametrize("softmax_of_all", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_shares_are_the_softmaxs(seed, softmax_of_all):
    rng = np.random.default_rng(seed)
    logits = (rng.normal(0, 3, rng.integers(1, 200)) * 2**16).astype(np.int64)
    chosen, shares = route(logits, rng.integers(1, min(len(logits), 8) + 1), softmax_of_all)
    assert chosen.tolist() == sorted(np.argsort(logits)[-len(chosen) :])
    weights = np.exp((logits - logits.max()) / 2**16)
    expected = weights[chosen] / (weights if softmax_of_all else weights[chosen]).sum()
    np.testing.assert_allclose(
        [mantissa * 2.0**exponent for mantissa, exponent in shares], expected, rtol=1e-3, atol=1e-7
    )


def test_ties_go_to_the_lowest_number():
    assert route(np.array([1, 5, 1, 5, 9, 5]), 3, False)[0].tolist() == [1, 3, 4]


@pytest.mark.parametrize(("experts", "active"), [(1, 1), (3, 1), (4, 4), (70, 5)])
def test_any_count_gives_the_same_bits_on_every_tier_in_any_passes(tmp_path, experts, active):
    def repeat_rows(role, layer, tensor):
        if role == "router" and layer == 1:  # so that many logits tie
            tensor[:] = tensor[np.random.default_rng(0).integers(0, min(experts, 3), experts)]

    settings = dict(num_local_experts=experts, num_experts_per_tok=active, hidden_size=32, intermediate_size=24)
    config, tensors = converted(Edited(save_llama(tmp_path, model_type="granitemoe", **settings), repeat_rows), "int8")
    expected = engine_logits(config, tensors, IDS, precision="fast")
    for threads, tier in zip([16, 1, 2, 3, 5, 7, 8, 9, 4, 6], available_tiers(), strict=False):
        ids = IDS[:30] if tier == "numba" else IDS
        logits = engine_logits(config, tensors, ids, tier=tier, threads=threads, cuts=(1, 2, 5), precision="fast")
        np.testing.assert_array_equal(logits, expected[: len(ids)], err_msg=tier)


def test_a_token_depends_only_on_its_own_experts_and_reads_no_others(tmp_path):
    source = Checkpoint.open(save_llama(tmp_path, model_type="granitemoe", num_hidden_layers=1))
    config, tensors = converted(source)
    expected, used = engine_logits(config, tensors, [7]), 0
    for expert in range(config.experts):
        name = f"layers.0.experts.{expert}.down.codes"
        used += (engine_logits(config, tensors | {name: -tensors[name]}, [7]) != expected).any()
    assert used == config.active_experts < config.experts
    sizes = {name: tensor.nbytes for name, tensor in tensors.items() if tensor.ndim == 2}
    idle = (config.experts - used) * sum(size for name, size in sizes.items() if ".experts.0." in name)
    padding = 2 * 32 * config.hidden  # of the head's rows and the router's
    assert 0 <= Engine(config, tensors.items(), None, 1).weight_bytes - (sum(sizes.values()) - idle) < padding

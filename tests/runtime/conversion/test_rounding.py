import numpy as np
import pytest

from intattn import available_tiers
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.formats.tensors import check_ranges, schema
from intattn.runtime.loading.loader import from_source
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import ODD_WIDTHS, save_llama, token_ids
from tests.runtime.converted import Edited, engine_logits, mean_kl, tensors_of


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32", "attention_bias": True, "mlp_bias": True, "tied": False},
        {"dtype": "bfloat16", "model_type": "gemma3_text", **ODD_WIDTHS},
        {"dtype": "float16", "model_type": "qwen2"},
    ],
    ids=lambda settings: settings["dtype"],
)
def test_every_tier_gives_the_same_tensors_within_the_schema(tmp_path, settings):
    source = Checkpoint.open(save_llama(tmp_path, **settings))
    expected = tensors_of(source)
    assert {name: (tensor.dtype.name, tensor.shape) for name, tensor in expected.items()} == schema(source.config)
    for item in expected.items():
        check_ranges(*item)
    for tier in available_tiers():
        np.testing.assert_equal(tensors_of(source, tier, threads=3), expected, err_msg=tier)


@pytest.mark.parametrize("tier", available_tiers())
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("place", [("up", 1), ("mlp_norm", 2), ("embedding", None)], ids=str)
def test_weights_that_are_not_finite_are_refused_by_name(tiny, tier, value, place):
    def spoil(role, layer, tensor):
        if (role, layer) == place:
            tensor.flat[-1] = value

    where = "" if place[1] is None else f" in layer {place[1]}"
    with pytest.raises(ValueError, match=f"{place[0]} tensor{where} .*NaN"):
        from_source(Edited(tiny, spoil), name="spoilt", tier=tier)


@pytest.mark.parametrize("seed", range(4))
def test_only_layers_with_large_biases_go_wide_and_they_need_it(tmp_path, seed):
    def enlarge(role, layer, tensor):
        if layer == 1 and role in ("k_bias", "q_bias"):
            tensor.reshape(-1, 2, 16)[:, :, -1 if role == "k_bias" else -2] += 300
        if layer == 1 and role == "k":
            # Keeps scores to a few nats, so that the error is attention's own. test_engine.py has the case without.
            tensor.reshape(-1, 2, 16, tensor.shape[1])[:, :, -2] /= 100

    folder = save_llama(tmp_path, seed=seed, model_type="qwen2", rope_theta=1e6, tied=False)
    assert tensors_of(Checkpoint.open(folder))["wide_layers"].tolist() == [0, 0, 0]
    source, ids = Edited(folder, enlarge), token_ids(96)
    tensors, expected = tensors_of(source), FloatModel(source).logits(ids)
    assert tensors["wide_layers"].tolist() == [0, 1, 0]
    assert mean_kl(expected, engine_logits(source.config, tensors, ids)) < 0.005
    narrow = tensors | {"wide_layers": np.zeros(3, np.int8)}
    assert mean_kl(expected, engine_logits(source.config, narrow, ids)) > 0.05


@pytest.mark.parametrize("zeroed", ["q", "v", "down", "gate", "attention_norm", "q_norm", "k_norm", "embedding"])
@pytest.mark.parametrize("part", [slice(None), slice(0, None, 2)], ids=["all", "every other row"])
def test_zero_weights_stay_close(tmp_path, zeroed, part):
    def zero(role, layer, tensor):
        if role == zeroed:
            tensor[part] = 0

    source, ids = Edited(save_llama(tmp_path, model_type="qwen3", head_dim=32, tied=False), zero), token_ids(40)
    assert mean_kl(FloatModel(source).logits(ids), engine_logits(source.config, tensors_of(source), ids)) < 0.005

"""even8: which checkpoints get it by default, and what its trial gives them."""

import argparse
import inspect
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

import intattn
from intattn.backend import Rows
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.architectures.config import Need
from intattn.runtime.conversion.trial import sink_changes, squared_error
from intattn.runtime.loading.loader import from_source
from tests.checkpoints import (
    FIRST_FAMILIES,
    LATER_FAMILIES,
    edit_tensors,
    save_checkpoint,
    save_llama,
    token_ids,
    transformers_logits,
)
from tests.encoders import write_encoder
from tests.runtime.converted import Edited, mean_kl

IDS = token_ids(130)


def huge_norm_gains(tensors):
    for layer in range(3):
        for norm, readers in (
            ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            ("pre_feedforward_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
        ):
            gains = tensors[f"model.layers.{layer}.{norm}.weight"]
            gains[[5, 77]] = 300 * (gains[[5, 77]] + 1) - 1
            for reader in readers:
                tensors[f"model.layers.{layer}.{reader}.weight"][:, [5, 77]] /= 300


def qk_outlier(tensors):
    for layer in range(3):
        tensors[f"model.layers.{layer}.self_attn.k_norm.weight"][15] *= 300
        tensors[f"model.layers.{layer}.self_attn.q_norm.weight"][15] /= 300


@pytest.mark.parametrize("family", FIRST_FAMILIES + LATER_FAMILIES)
def test_only_later_families_have_the_new_defaults(tmp_path, family):
    model = intattn.load(save_llama(tmp_path, model_type=family, head_dim=32))
    assert (model.weights, model.precision) == (("int8", "int8") if family in FIRST_FAMILIES else ("even8", "fast"))
    assert not model.config.layer_needs


@pytest.mark.parametrize(("family", "spoil"), [("gemma3_text", huge_norm_gains), ("qwen3", qk_outlier)])
def test_outliers_are_close_by_default_with_no_warning(tmp_path, family, spoil):
    folder = save_checkpoint(tmp_path, family, tied=False, max_position_embeddings=130)
    tensors = load_file(folder / "model.safetensors")
    spoil(tensors)
    edit_tensors(folder / "model.safetensors", tensors)
    expected = transformers_logits(folder, IDS)
    with warnings.catch_warnings(action="error"):
        models = {weights: intattn.load(folder, weights=weights) for weights in ("int8", None, "fit8", "fit4")}
    kl = {weights: mean_kl(expected, model.logits(IDS)) for weights, model in models.items()}
    assert kl["int8"] > 0.005 and kl[None] < 0.004 and kl["fit8"] < 0.002 and kl["fit4"] < 0.15, kl
    assert (models[None].weights, models[None].precision, models["int8"].weights) == ("even8", "int8", "int8")


@pytest.mark.parametrize("q_bias", [100.0, 300.0])
@pytest.mark.parametrize("seed", range(1, 5))
def test_large_query_biases_are_close_by_default(tmp_path, seed, q_bias):
    folder = save_checkpoint(tmp_path, "qwen2", tied=False, seed=seed, large_biases=(300.0, q_bias))
    model = intattn.load(folder)
    assert model.weights == "even8" and all(model.config.layer_needs[layer] & Need.WIDE_ATTENTION for layer in (0, 2))
    assert mean_kl(transformers_logits(folder, IDS), model.logits(IDS)) < 0.005


def test_large_key_biases_keep_int8_and_cost_even8_only_wide_attention(tmp_path):
    folder = save_checkpoint(tmp_path, "qwen2", tied=False, large_biases=(300.0, 0.0))
    even = intattn.load(folder, weights="even8")
    assert intattn.load(folder).weights == "int8"
    assert (even.config.layer_needs, even.config.fine_embedding) == ((2, 0, 2), False)
    assert mean_kl(transformers_logits(folder, IDS), even.logits(IDS)) < 0.002


@pytest.mark.parametrize(
    ("family", "maker", "readers"),
    [
        ("gpt2", "final_norm", ("embedding",)),
        ("gpt2", "attention_norm", ("q", "k", "v")),
        ("olmo2", "attention_output_norm", ("q", "k", "v", "gate", "up", "head")),
        ("granitemoe", "mlp_norm", ("router", "gate", "up")),
        ("qwen3_moe", "up", ("down",)),
    ],
)
def test_a_huge_channel_is_balanced_in_each_new_kind_of_layer(tmp_path, family, maker, readers):
    def spoil(role, layer, tensor):
        name = role.rpartition(".")[2]
        if name.removesuffix("_bias") == maker:
            tensor[3] *= 100
        elif name in readers:
            tensor[:, 3] /= 100

    source = Edited(save_llama(tmp_path, model_type=family, tied=family == "gpt2"), spoil)
    expected = FloatModel(source).logits(IDS)
    plain, even = (from_source(source, name="made", weights=weights).logits(IDS) for weights in ("int8", "even8"))
    plain_error, even_error = (np.linalg.norm(logits / 2**16 - expected) for logits in (plain, even))
    assert even_error < 0.75 * plain_error and mean_kl(expected, even) < 0.005


def test_tiers_threads_and_context_do_not_change_the_digest(tmp_path, monkeypatch):
    folder, digests = save_llama(tmp_path / "model", model_type="granitemoe", max_position_embeddings=20), set()
    for threads, tier in enumerate(intattn.available_tiers(), 1):
        monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / tier))
        digests.add(intattn.load(folder, tier=tier, threads=threads, context=threads).digest)
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("shift", "expected"), [(5, (True, False)), (3, (False, False)), (-1, (False, False)), (-3, (False, True))]
)
def test_a_sink_is_a_row_that_changes_its_size_far_more_than_the_others(shift, expected):
    codes = np.random.default_rng(0).integers(-(2**29), 2**29, (5, 16), np.int32)
    scales = np.array([[2**30, -40]] * 5, np.int32)
    grown = scales + np.array([[0, 6 + shift], *[[0, 6]] * 4], np.int32)
    assert sink_changes(Rows(codes, scales), Rows(codes, grown)) == expected


def test_the_trials_error_is_relative_to_each_channel():
    rng, scales = np.random.default_rng(0), np.tile(np.array([2**30, -50], np.int32), (200, 1))
    exact = rng.normal(0, 2**19, (200, 64))
    found = exact * (1 + 0.02 * rng.standard_normal(exact.shape))
    exact[:, 0] = found[:, 0] = 2**29  # against the rows' norms, the error would vanish
    halved = Rows((found / 2).astype(np.int32), scales + np.array([0, 1], np.int32))
    assert float(squared_error(halved, Rows(exact.astype(np.int32), scales))) ** 0.5 == pytest.approx(0.02, rel=0.05)


def with_value_biases(folder, size):
    """The same function: the output's bias takes off what the values' adds."""
    tensors, changes = load_file(folder / "model.safetensors"), {}
    for name in (name for name in tensors if name.endswith("attention.self.value.bias")):
        added, out = np.zeros_like(tensors[name]), name.replace("self.value.bias", "output.dense")
        added[:: len(added) // 12][:12] = size
        changes |= {
            name: tensors[name] + added,
            f"{out}.bias": tensors[f"{out}.bias"] - tensors[f"{out}.weight"] @ added,
        }
    edit_tensors(folder / "model.safetensors", changes)
    return folder


def test_an_encoders_large_value_biases_are_moved_by_default(tmp_path):
    texts = ["the cat sat", "a far longer text", "x"]
    clean = intattn.load_encoder(write_encoder(tmp_path / "clean"))
    folder = with_value_biases(write_encoder(tmp_path / "spoilt"), 100)
    default, plain = intattn.load_encoder(folder), intattn.load_encoder(folder, weights="int8")
    assert (clean.weights, default.weights, plain.weights) == ("int8", "even8", "int8")
    cosines = [(encoder.embed(texts) * clean.embed(texts)).sum(axis=1).min() for encoder in (default, plain)]
    assert cosines[0] > 0.999 > cosines[1]


@pytest.mark.hub
@pytest.mark.slow
def test_minilm_with_large_value_biases(tmp_path):
    transformers = pytest.importorskip("sentence_transformers")
    texts = ["The cat sat on the mat.", "def main(): return 0", "Rain is expected across the north on Tuesday."]
    theirs = transformers.SentenceTransformer(intattn.DEFAULT_ENCODER)
    theirs.save(str(tmp_path), create_model_card=False)
    ours = intattn.load_encoder(with_value_biases(tmp_path, 100))
    assert (ours.embed(texts) * theirs.encode(texts)).sum(axis=1).min() > 0.999


@pytest.mark.hub
@pytest.mark.slow
def test_real_gpt2_is_close_and_has_transformers_ids():
    name, text = "openai-community/gpt2", inspect.getsource(argparse)[:1500]
    model, tokenizer = intattn.load(name), pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    ids = model.encode(text)
    assert ids == tokenizer.encode(text)
    assert mean_kl(transformers_logits(name, ids), model.logits(ids)) < 0.003

import json

import pytest

from intattn.runtime.architectures.config import Rope
from intattn.runtime.architectures.families import FAMILIES
from intattn.runtime.architectures.reading import read_config


def read(family="llama", **settings):
    return read_config({"model_type": family, **settings})


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(family):
    spelled_out = pytest.importorskip("transformers").AutoConfig.for_model(family).to_dict()
    assert read(family) == read_config(spelled_out)


def test_rope_spellings_agree():
    expected = read(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert expected.ropes == (Rope(5e5, "linear", 2.0),)
    assert read(rope_theta=500000, rope_scaling={"type": "linear", "factor": 2}) == expected
    assert read(rope_theta=5e5, rope_scaling={"rope_type": "linear", "factor": 2}) == expected
    assert read(rope_theta=5e5, rope_scaling=None) == read(rope_parameters={"rope_theta": 5e5}) != read()


def test_a_null_truncate_is_false():
    ropes = (read(rope_scaling={"type": "yarn", "factor": 2} | given).ropes[0] for given in ({}, {"truncate": None}))
    assert [rope.truncate for rope in ropes] == [True, False]
    with pytest.raises(ValueError, match="truncate"):
        read("gemma3_text", rope_scaling={"type": "yarn", "factor": 2, "truncate": False})


@pytest.mark.parametrize(
    "rule",
    [
        {"suppress_tokens": [5]},
        {"begin_suppress_tokens": [5]},
        {"bad_words_ids": [[5, 6]]},
        {"sequence_bias": [[[5], -1.0]]},
        {"forced_bos_token_id": 0},
    ],
)
def test_rules_on_tokens_are_refused_wherever_transformers_reads_them(rule):
    for config, generation in (({}, rule), (rule, None)):
        with pytest.raises(ValueError, match=next(iter(rule))):
            read_config({"model_type": "llama"} | config, generation)
    assert read_config({"model_type": "llama"} | rule, dict.fromkeys(rule) | {"temperature": 0.6}) == read()


def test_gemma3_scales_only_its_full_layers():
    shape = {"num_hidden_layers": 3, "sliding_window": 8}
    linear = {"rope_type": "linear", "factor": 8.0}
    old = read(
        "gemma3_text", **shape, sliding_window_pattern=3, rope_theta=2e6, rope_local_base_freq=99, rope_scaling=linear
    )
    assert [old.ropes[index] for index in old.layer_ropes] == [Rope(99), Rope(99), Rope(2e6, "linear", 8)]
    assert old.layer_windows == (7, 7, -1)
    by_kind = {"full_attention": linear | {"rope_theta": 2e6}, "sliding_attention": {"rope_theta": 99}}
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    assert read("gemma3_text", **shape, layer_types=kinds, rope_parameters=by_kind) == old


def test_qwen2_has_biases_and_no_window_unless_asked():
    settings = {"sliding_window": 8, "num_hidden_layers": 3, "max_window_layers": 1}
    config = read("qwen2", **settings, use_sliding_window=False)
    assert (config.qkv_bias, config.out_bias, config.layer_windows) == (True, False, (-1, -1, -1))
    assert read("qwen2", **settings, use_sliding_window=True).layer_windows == (-1, 7, 7)


@pytest.mark.parametrize(("first", "second", "stops"), [(2, [2, 7], (2, 7)), (9, 7, (7, 9)), (None, [-1, 10**6], ())])
def test_stop_tokens_come_from_both_files(first, second, stops):
    assert read_config({"model_type": "llama", "eos_token_id": first}, {"eos_token_id": second}).stop_tokens == stops


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba'.*qwen3_moe.*gemma3.*xlm-roberta.*docs/models.md.*SmolLM2"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights"),
        ({"model_type": "gpt2", "n_positions": 10**6}, "learned positions"),
        ({"model_type": "granite", "attention_multiplier": 0}, "attention_multiplier"),
        ({"model_type": "granite", "residual_multiplier": -1}, "residual_multiplier"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "active_experts"),
        ({"model_type": "granitemoe", "num_local_experts": 1000}, "experts in all layers"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 3}, "mlp_only_layers"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.011}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "1 factors"),
        ({"rope_scaling": {"type": "longrope", "short_factor": ["1"] * 64, "long_factor": [1] * 64}}, "each factor"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, "mamba"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}, "paligemma"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {}}}, "layer type"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_theta": 0}, "theta"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma2", "sliding_window": 0}, "sliding_window"),
        ({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        read(**settings)


def test_layers_without_rope_do_not_limit_what_yarn_reaches():
    yarn = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 65536}
    assert read("smollm3", max_position_embeddings=65536, rope_scaling=yarn).longest_context == 131072


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("gemma4_text", dict(global_head_dim=128, num_global_key_value_heads=2, use_bidirectional_attention="vision")),
        ("gemma4_text", dict(attention_k_eq_v=True, num_global_key_value_heads=2, hidden_size_per_layer_input=0)),
        ("gemma4_text", dict(num_hidden_layers=13, num_kv_shared_layers=4, use_double_wide_mlp=True)),
        ("lfm2", dict(block_ff_dim=6656, full_attn_idxs=[2, 5], tie_embedding=False, rope_theta=5e5)),
        (
            "qwen3_5_text",
            dict(full_attention_interval=3, rope_parameters=dict(rope_theta=1e7, mrope_section=[11, 11, 10])),
        ),
    ],
)
def test_published_keys_mean_what_transformers_saves_them_as(family, published):
    saved = pytest.importorskip("transformers").AutoConfig.for_model(family, **published).to_json_string()
    assert read(family, **published) == read_config(json.loads(saved)) != read(family)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma4_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"5": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4_text", {"per_layer_config": [5]}, "per_layer_config"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "no layer of its kind"),
        ("gemma4_text", {"num_kv_shared_layers": 30}, "shared_layers"),
        ("gemma4_text", {"global_head_dim": 1024}, "head_dim"),
        ("gemma4_unified_text", {}, "gemma4_unified_text"),
        ("gemma4_assistant", {}, "gemma4_assistant"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ("lfm2", {"conv_L_cache": 9, "full_attn_idxs": [0]}, "conv_taps"),
        ("lfm2", {"layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ("lfm2_moe", {}, "lfm2_moe"),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, "gelu_new"),
        ("qwen3_5_text", {"linear_key_head_dim": 256}, "delta_key_dim"),
        ("qwen3_5_text", {"linear_value_head_dim": 100}, "multiple of 16"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "multiple of delta_key_heads"),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
    ],
)
def test_a_variant_that_is_left_out_is_refused_by_name(family, settings, cause):
    with pytest.raises(ValueError, match=cause):
        read(family, **settings)

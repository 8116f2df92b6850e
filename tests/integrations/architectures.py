"""Small seeded models of any transformers architecture, and the ways in which users call them."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

TOKENS, PADDING = 12, 4
IDS = torch.randint(3, 60, (2, TOKENS), generator=torch.Generator().manual_seed(0))

SIZE_NAMES = {
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads "
    "linear_num_value_heads index_n_heads o_groups depth",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads mamba_chunk_size",
    5: "sliding_window attention_chunk_size index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size local_attention",
    16: "head_dim global_head_dim d_kv v_head_dim kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim "
    "linear_value_head_dim index_head_dim hidden_size_per_layer_input kv_channels qk_head_dim",
    64: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim intermediate_size d_ff ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size dense_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size "
    "vocab_size vocab_size_per_layer_input decoder_vocab_size cross_attention_hidden_size",
}
SIZES = {name: size for size, names in SIZE_NAMES.items() for name in names.split()}
NEEDED = {"num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "vocab_size"}
MAPPINGS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}


def small_settings(config):
    """The default configuration's sizes, cut down. Lists with an entry for each layer keep the first and last."""
    stored, settings = vars(config), {}
    layers = stored.get("num_hidden_layers")
    for name, value in stored.items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {**small_settings(value), "model_type": value.model_type}
        elif name in SIZES and (isinstance(value, int) or (value is None and name in NEEDED)):
            settings[name] = SIZES[name]
        elif name.endswith("_token_id") and isinstance(value, int) and value >= 64:
            settings[name] = 0 if name == "pad_token_id" else 63
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = [value[0], next((entry for entry in value if entry != value[0]), value[0])]
    if "num_key_value_heads" in settings and "kv_lora_rank" in settings:  # latent attention has no groups
        settings |= {"num_key_value_heads": 4, "head_dim": settings.get("qk_rope_head_dim", 16)}
    return settings


def build(loader, family, implementation, **overrides):
    settings = small_settings(transformers.AutoConfig.for_model(family)) | overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, loader).from_config(config, attn_implementation=implementation)
    for name, weight in model.named_parameters():  # the default weights are so small that attention hardly matters
        if weight.ndim > 1 and weight.is_floating_point():
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif "sink" in name:
            weight.normal_()
    return model.float().eval()


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def run(model, ids, mask=None, **options):
    """Outputs at the real tokens. An encoder-decoder's mask is its encoder's, and its decoder reads `ids` too."""
    if model.config.is_encoder_decoder:
        return model(input_ids=IDS.flip(1), attention_mask=mask, decoder_input_ids=ids, **options)[0]
    output = model(input_ids=ids, attention_mask=mask, **options)[0]
    return output if mask is None or output.shape[:2] != mask.shape else output[mask.bool()]


def padded(side):
    mask = torch.ones_like(IDS)
    mask[1, slice(PADDING) if side == "left" else slice(-PADDING, None)] = 0
    return mask


def generated(model, mask, **options):
    """Logits along a fixed continuation, so that a near tie cannot part two models."""
    output = model.generate(
        input_ids=IDS,
        attention_mask=mask,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda entry, ids: [5 + len(ids)],
        forced_eos_token_id=None,
        decoder_start_token_id=2,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


def in_chunks(model):
    """The second call has several queries, which come after the keys in the cache."""
    first = model(input_ids=IDS[:, :7], use_cache=True)
    keyword = "cache" if takes(model, "cache") else "past_key_values"
    return model(input_ids=IDS[:, 7:], use_cache=True, **{keyword: first[keyword]})[0]


def packed(model):
    return run(model, IDS, position_ids=torch.tensor([[*range(5), *range(TOKENS - 5)]] * 2), use_cache=False)


def calls_for(model):
    """Each way to call the model, by name."""
    calls = {
        "unpadded": lambda model: run(model, IDS),
        "mask of ones": lambda model: run(model, IDS, torch.ones_like(IDS)),
        "left padding": lambda model: run(model, IDS, padded("left")),
        "right padding": lambda model: run(model, IDS, padded("right")),
    }
    if model.can_generate():
        calls["cache"] = lambda model: generated(model, torch.ones_like(IDS))
        calls["padded cache"] = lambda model: generated(model, padded("left"))
        calls["static cache"] = lambda model: generated(model, torch.ones_like(IDS), cache_implementation="static")
    if model.can_generate() and not model.config.is_encoder_decoder:
        calls["chunks"] = in_chunks
    if takes(model, "logits_to_keep"):
        calls["last logits"] = lambda model: run(model, IDS, logits_to_keep=4)
    if takes(model, "position_ids") and not model.config.is_encoder_decoder:
        calls["packed"] = packed
    return calls


def error(got, expected):
    """The worst token's distance, over the typical token's norm."""
    got, expected = (x.double().nan_to_num(neginf=0).clamp(-1e4, 1e4) for x in (got, expected))
    return ((got - expected).norm(dim=-1).max() / expected.norm(dim=-1).mean()).item()


def future_leak(model):
    """How far the first half's outputs move when the second half's tokens change."""
    half = TOKENS // 2
    other = torch.cat([IDS[:, :half], IDS[:, half:].flip(0)], dim=1)
    return error(run(model, other)[:, :half], run(model, IDS)[:, :half])

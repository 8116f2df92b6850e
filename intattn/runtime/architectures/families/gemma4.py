"""Gemma 4: an embedding for each layer, larger heads where there is no window, and last layers that share keys."""

from ....checks import integer
from ...tables.limits import MAX_MLP
from ..family import ATTENTION_BIASES, OUTPUT_NORM_NAMES, Family, Settings, layer_count
from ..ropes import FULL, SLIDING
from .gemma import GEMMA3

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _layer_types(settings: Settings) -> list[str]:
    """transformers gives the last layer no window, whatever the file says."""
    layers = range(1, layer_count(settings) + 1)
    kinds = settings.get("layer_types") or [SLIDING if layer % 6 else FULL for layer in layers]
    if not isinstance(kinds, list):
        raise ValueError("layer_types must be a list")
    return [*kinds[:-1], FULL]


def _full_heads(settings: Settings, kinds: list[str]) -> Settings:
    """What layers with no window have of their own: by the published keys, or as transformers saves it."""
    if "per_layer_config" not in settings:
        kv_heads = settings["num_global_key_value_heads"] if settings["attention_k_eq_v"] else None
        return {"head_dim": settings["global_head_dim"], "num_key_value_heads": kv_heads}
    given = settings["per_layer_config"] or {}
    if isinstance(given, dict):
        by_layer = {str(layer).lstrip("0") or "0": own for layer, own in given.items() if own}
        full = by_layer.get(str(len(kinds) - 1), {})
        is_alike = by_layer == {str(layer): full for layer, kind in enumerate(kinds) if kind == FULL and full}
        if is_alike and isinstance(full, dict) and full.keys() <= {"head_dim", "num_key_value_heads"}:
            return full
    raise ValueError(
        f"unsupported setting per_layer_config = {given!r:.60}: only full layers' heads may differ, and alike"
    )


def _derive(settings: Settings) -> Settings:
    own_vocab, two_sided = settings["vocab_size_per_layer_input"], settings.get("use_bidirectional_attention")
    if settings["hidden_size_per_layer_input"] and own_vocab != settings["vocab_size"]:
        raise ValueError(
            f"unsupported setting vocab_size_per_layer_input = {own_vocab!r:.40}: it must equal vocab_size"
        )
    full = _full_heads(settings, kinds := _layer_types(settings))
    doubles = settings["use_double_wide_mlp"] and settings["num_kv_shared_layers"]
    return {
        "layer_types": kinds,
        "rope_parameters": settings.get("rope_parameters") or _ROPES,
        "per_layer_config": None,
        "global_head_dim": full.get("head_dim") or 0,
        "num_global_key_value_heads": full.get("num_key_value_heads") or 0,
        "hidden_size_per_layer_input": settings["hidden_size_per_layer_input"] or 0,
        "shared_mlp": 2 * integer(settings["intermediate_size"], "intermediate_size", 1, MAX_MLP) if doubles else 0,
        "use_bidirectional_attention": None if two_sided == "vision" else two_sided,  # which leaves text as it is
    }


GEMMA4 = Family(
    "gemma4_text",
    ("Gemma4ForCausalLM",),
    GEMMA3.defaults
    | dict(vocab_size=262144, num_hidden_layers=30, sliding_window=512, global_head_dim=512)
    | dict(vocab_size_per_layer_input=262144, hidden_size_per_layer_input=256, num_kv_shared_layers=0)
    | dict(attention_k_eq_v=False, num_global_key_value_heads=None, use_double_wide_mlp=False),
    keys=ATTENTION_BIASES
    | dict(activation="hidden_activation", logit_softcap="final_logit_softcapping", keys_as_values="attention_k_eq_v")
    | dict(full_head_dim="global_head_dim", full_kv_heads="num_global_key_value_heads", shared_mlp="shared_mlp")
    | dict(shared_layers="num_kv_shared_layers", own_embedding="hidden_size_per_layer_input"),
    fixed=dict.fromkeys(("output_norms", "scale_embedding", "qk_norm", "value_norm", "layer_gains"), True)
    | {"score_divisor": 1},
    derive=_derive,
    names=OUTPUT_NORM_NAMES.but(
        {"own_table": "/embed_tokens_per_layer", "own_projection": "/per_layer_model_projection"}
        | {"own_gate": "per_layer_input_gate", "own_out": "per_layer_projection"}
        | {"own_output_norm": "post_per_layer_input_norm", "layer_gain": "layer_scalar"}
    )._replace(ends=OUTPUT_NORM_NAMES.ends | {"own_norm": "per_layer_projection_norm"}),
    slides=GEMMA3.slides,
    sliding_theta_key=GEMMA3.sliding_theta_key,
    has_proportional_rope=True,
    refused=("enable_moe_block",),
)

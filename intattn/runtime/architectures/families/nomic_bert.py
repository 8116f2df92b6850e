"""Nomic BERT: BERT with RoPE, a gated MLP and no biases. Its authors' own code has other keys and names."""

from ....checks import integer
from ...tables.limits import MAX_HEADS, MAX_HIDDEN
from ..encoder_family import EncoderFamily, bert_shape, require
from ..family import NAMES, Family, Settings
from ..ropes import FULL, read_rope
from .bert import BERT_NAMES

_OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_OWN_SWITCHES = (
    "causal", "prenorm", "parallel_block", "use_rms_norm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias",
    "rotary_emb_interleaved", "rotary_emb_scale_base", "rotary_scaling_factor", "rotary_head_dim", "num_heads_kv",
    "moe_every_n_layers", "norm_mlp", "scale_attn_by_inverse_layer_idx",
)  # fmt: skip


def _body(given: Settings) -> Settings:
    settings = dict(max_position_embeddings=2048, rope_theta=1e3)
    settings |= {key: given[own] for key, own in _OWN_KEYS.items() if own in given} | given
    require({key: value for key, value in settings.items() if value}, **dict.fromkeys(_OWN_SWITCHES))
    require(settings, hidden_act="silu", activation_function="swiglu", rotary_emb_fraction=1, scale_attn_weights=True)
    shape = bert_shape(settings, vocab=("vocab_size", 30528))
    dim = integer(shape["hidden"], "hidden_size", 1, MAX_HIDDEN) // integer(shape["heads"], "heads", 1, MAX_HEADS)
    require({"head_dim": settings.get("head_dim") or dim}, head_dim=dim)
    rope = read_rope(Family("nomic_bert", (), {}), settings | {"head_dim": dim}, FULL, None)
    return shape | {"rope": rope, "gated_mlp": True, "unbiased_products": True}


_USUAL = NAMES.spellings[0] | {"attention_norm": "post_attention_layernorm", "mlp_norm": "post_mlp_layernorm"}
_OWN = dict.fromkeys("qkv", "attn.Wqkv") | {"out": "attn.out_proj", "attention_norm": "norm1", "mlp_norm": "norm2"}
_OWN |= {"gate": "mlp.fc12", "up": "mlp.fc11", "down": "mlp.fc2"}

NOMIC_BERT = EncoderFamily(
    "nomic_bert",
    BERT_NAMES._replace(
        layer="layers.{}.",
        spellings=(_USUAL, _OWN),
        other_ends={"embedding_norm": "emb_ln"},
        prefixes=tuple(body + part for part in ("", "encoder.") for body in ("", "nomic_bert.", "bert.")),
    ),
    _body,
    reads_own_code=True,
)

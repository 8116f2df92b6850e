"""ModernBERT: a two-sided decoder with LayerNorm, in which most layers slide."""

from ....checks import integer
from ...tables.limits import MAX_CONTEXT
from ..encoder_family import Classifier, EncoderFamily
from ..family import ALL_BIASES, DEFAULTS, Family, Settings
from ..names import Names
from ..ropes import choose

_NAMES = Names(
    ends={"embedding": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm", "final_norm": "final_norm"}
    | {"pooler": "head.dense", "pooler_norm": "head.norm", "scorer": "classifier"},
    layer="layers.{}.",
    spellings=(
        dict.fromkeys("qkv", "attn.Wqkv")
        | {"attention_norm": "attn_norm", "out": "attn.Wo"}
        | {"mlp_norm": "mlp_norm", "gate": "mlp.Wi", "up": "mlp.Wi", "down": "mlp.Wo"},
    ),
)
_DEFAULTS = DEFAULTS | dict(
    vocab_size=50368, hidden_size=768, intermediate_size=1152, num_hidden_layers=22, num_attention_heads=12,
    hidden_activation="gelu", max_position_embeddings=8192, norm_eps=1e-5, norm_bias=False, local_attention=128,
    global_attn_every_n_layers=3, global_rope_theta=16e4, local_rope_theta=1e4,
)  # fmt: skip


def _usual_keys(settings: Settings) -> Settings:
    """GELU takes its tanh form, which is never 0.0005 from the exact one: far less than a product's rounding."""
    activation = settings["hidden_activation"]
    return {
        "hidden_act": "gelu_pytorch_tanh" if activation == "gelu" else activation,
        "sliding_window": integer(settings["local_attention"], "local_attention", 2, MAX_CONTEXT) // 2,
        "rope_theta": settings["global_rope_theta"],
        "local_rope_theta": settings["local_rope_theta"] or settings["global_rope_theta"],
        "unbiased_norms": not settings["norm_bias"],
        "num_key_value_heads": None,
        "head_dim": None,
        "is_causal": False,
    }


def _slides(settings: Settings, layer: int) -> bool:
    return layer % integer(settings["global_attn_every_n_layers"], "global_attn_every_n_layers", 1, MAX_CONTEXT) > 0


def _classifier(settings: Settings) -> Classifier:
    poolings, activations = {"cls": "first", "mean": "mean"}, {name: name for name in ("gelu", "silu", "relu", "tanh")}
    return Classifier(
        choose("classifier_pooling", settings.get("classifier_pooling", "cls"), poolings),
        choose("classifier_activation", settings.get("classifier_activation", "gelu"), activations),
        pooler_bias=bool(settings.get("classifier_bias")),
        pooler_norm=True,
    )


MODERNBERT = EncoderFamily(
    "modernbert",
    _NAMES,
    Family(
        "modernbert",
        (),
        _DEFAULTS,
        keys=ALL_BIASES | {"norm_eps": "norm_eps", "unbiased_norms": "unbiased_norms"},
        fixed={"layer_norm": True, "embedding_norm": True},
        derive=_usual_keys,
        slides=_slides,
        sliding_theta_key="local_rope_theta",
        refused=("rope_scaling",),
    ),
    _classifier,
)

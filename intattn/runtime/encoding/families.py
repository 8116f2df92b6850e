"""The encoder families: how a config.json gives their shape, and what their tensors are called."""

from typing import Any, NamedTuple

from ...checks import integer
from ..checkpoint.families import FAMILIES as DECODER_FAMILIES
from ..checkpoint.weights import TensorKey
from ..encoder_config import ENCODER_FAMILIES, IS_DECODER, MAX_POSITIONS, EncoderConfig

Settings = dict[str, Any]


class Family(NamedTuple):
    prefix: str  # of the body's tensors, in a checkpoint that has a head
    pooler: str
    scorer: str
    counts_from_pad: bool  # positions start after the pad token's id
    vocab: int  # what transformers assumes


_ROBERTA = Family("roberta.", "classifier.dense", "classifier.out_proj", True, 50265)
_FAMILIES = {
    "bert": Family("bert.", "pooler.dense", "classifier", False, 30522),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(vocab=30522),
}
# By field: its key, and what transformers assumes.
_KEYS = {
    "hidden": ("hidden_size", 768),
    "mlp": ("intermediate_size", 3072),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "positions": ("max_position_embeddings", 512),
    "types": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
_ONLY = {"hidden_act": "gelu", "position_embedding_type": "absolute"}
_REFUSED = ("quantization_config", "is_decoder", "is_causal", "add_cross_attention", "auto_map")
# The body, with a prefix or without, and the heads of pretraining, which no one expects in a vector.
_BODY_PARTS = ("bert.", "roberta.", "embeddings.", "encoder.", "pooler.", "cls.", "lm_head.")

_TOP_MODULES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
_LAYER_MODULES = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def shape_fields(config: Settings) -> Settings:
    """Those of an `EncoderConfig`, from a parsed config.json. What is not supported is refused by name."""
    name = config.get("model_type")
    if name in list(DECODER_FAMILIES):
        raise ValueError(f"model_type {name!r} is {IS_DECODER}")
    if name not in ENCODER_FAMILIES:
        raise ValueError(f"unsupported encoder: model_type {name!r:.60}; supported: {', '.join(ENCODER_FAMILIES)}")
    for key, value in config.items():
        if (key in _REFUSED and value) or value != _ONLY.get(key, value):
            raise ValueError(f"unsupported setting {key} = {value!r:.60}")
    family = _FAMILIES[name]
    fields = {field: config.get(key, default) for field, (key, default) in _KEYS.items()}
    integer(fields["positions"], "max_position_embeddings", 1, MAX_POSITIONS)
    pad = integer(config.get("pad_token_id", 1), "pad_token_id", 0, MAX_POSITIONS) if family.counts_from_pad else -1
    return fields | {"family": name, "vocab": config.get("vocab_size", family.vocab), "pad_token": pad}


def tensor_shapes(config: EncoderConfig) -> dict[TensorKey, tuple[int, ...]]:
    """Every tensor that an encoder has. Matrices are [outputs, inputs]."""
    hidden = config.hidden
    per_layer: dict[str, tuple[int, ...]] = dict.fromkeys(("q", "k", "v", "out"), (hidden, hidden))
    per_layer |= {"up": (config.mlp, hidden), "down": (hidden, config.mlp)}
    per_layer |= {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
    shapes: dict[TensorKey, tuple[int, ...]] = {("embedding_norm", None): (hidden,)}
    shapes |= {(role, layer): shape for layer in range(config.layers) for role, shape in per_layer.items()}
    if config.ranks:
        shapes |= {("pooler", None): (hidden, hidden), ("scorer", None): (1, hidden)}
    shapes |= {(f"{role}_bias", layer): shape[:1] for (role, layer), shape in shapes.items()}
    tables = {"words": config.vocab, "positions": config.positions, "types": config.types}
    return {(role, None): (rows, hidden) for role, rows in tables.items()} | shapes


def is_head(stored_name: str) -> bool:
    """Whether a tensor was trained for some task, on top of the body."""
    return not stored_name.startswith(_BODY_PARTS)


def stored_names(config: EncoderConfig, role: str, layer: int | None) -> list[str]:
    """What a checkpoint may call a tensor, the usual name first. The earliest have a norm's gamma and beta."""
    family, owner = _FAMILIES[config.family], role.removesuffix("_bias")
    if layer is None:
        module = (_TOP_MODULES | {"pooler": family.pooler, "scorer": family.scorer})[owner]
    else:
        module = f"encoder.layer.{layer}.{_LAYER_MODULES[owner]}"
    parts = ("weight", "gamma") if role == owner else ("bias", "beta")
    return [f"{prefix}{module}.{part}" for part in parts for prefix in ("", family.prefix)]

"""Model families, each a short description of how its config.json maps to a `Config`; and their tensors' names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...checks import integer
from ..config import Config, Rope
from ..encoder_config import ENCODER_FAMILIES, IS_ENCODER
from ..formats.limits import MAX_CONTEXT, MAX_LAYERS

Settings = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Settings  # what transformers assumes for a key that config.json leaves out
    keys: dict[str, str] = field(default_factory=dict)  # Config field -> its key, beyond the common ones
    fixed: Settings = field(default_factory=dict)  # Config fields that no key changes
    slides: Callable[[Settings, int], bool] | None = None  # is this layer windowed, absent `layer_types`?
    sliding_theta_key: str | None = None  # sliding layers have their own RoPE
    refused: tuple[str, ...] = ()  # keys that must be unset, beyond the common ones


def _qwen_slides(settings: Settings, layer: int) -> bool:
    first = integer(settings["max_window_layers"], "max_window_layers", 0, MAX_CONTEXT)
    return bool(settings["use_sliding_window"]) and settings["sliding_window"] is not None and layer >= first


def _gemma3_slides(settings: Settings, layer: int) -> bool:
    return (layer + 1) % integer(settings["sliding_window_pattern"], "sliding_window_pattern", 1, MAX_CONTEXT) > 0


_COMMON_KEYS = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "mlp": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "score_divisor": "head_dim",
    "activation": "hidden_act",
    "tied_head": "tie_word_embeddings",
}
_REFUSED = ("quantization_config", "use_bidirectional_attention", "attention_chunk_size", "per_layer_config")
_TOKEN_RULES = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id")
_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"
)

_BASE: Settings = dict(
    vocab_size=32000, hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=None,
    head_dim=None, hidden_act="silu", rms_norm_eps=1e-6, tie_word_embeddings=False, rope_theta=1e4,
    attention_bias=False, sliding_window=4096, eos_token_id=2,
)  # fmt: skip
_QWEN = _BASE | dict(
    vocab_size=151936, intermediate_size=22016, num_key_value_heads=32, max_position_embeddings=32768,
    use_sliding_window=False, max_window_layers=28, eos_token_id=None,
)  # fmt: skip
_GEMMA = _BASE | dict(
    vocab_size=256000, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, num_attention_heads=8,
    num_key_value_heads=4, head_dim=256, hidden_activation="gelu_pytorch_tanh", max_position_embeddings=8192,
    tie_word_embeddings=True, query_pre_attn_scalar=256, final_logit_softcapping=None, eos_token_id=1,
)  # fmt: skip
_BIAS_KEYS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_GEMMA_KEYS = _BIAS_KEYS | {
    "activation": "hidden_activation",
    "score_divisor": "query_pre_attn_scalar",
    "logit_softcap": "final_logit_softcapping",
}
_GEMMA_FIXED = {"output_norms": True, "gain_offset": True, "scale_embedding": True}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _BASE | dict(intermediate_size=11008, max_position_embeddings=2048, mlp_bias=False),
        keys=_BIAS_KEYS | {"mlp_bias": "mlp_bias"},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        _BASE | dict(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072),
        slides=lambda settings, layer: settings["sliding_window"] is not None,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, fixed={"qkv_bias": True}, slides=_qwen_slides),
    "qwen3": Family(
        "Qwen3ForCausalLM", _QWEN | dict(head_dim=128), keys=_BIAS_KEYS, fixed={"qk_norm": True}, slides=_qwen_slides
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | dict(final_logit_softcapping=30.0, attn_logit_softcapping=50.0),
        keys=_GEMMA_KEYS | {"score_softcap": "attn_logit_softcapping"},
        fixed=_GEMMA_FIXED,
        slides=lambda settings, layer: layer % 2 == 0,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA
        | dict(vocab_size=262208, max_position_embeddings=131072, sliding_window_pattern=6)
        | dict(rope_theta=1e6, rope_local_base_freq=1e4),
        keys=_GEMMA_KEYS,
        fixed=_GEMMA_FIXED | {"qk_norm": True},
        slides=_gemma3_slides,
        sliding_theta_key="rope_local_base_freq",
        refused=("attn_logit_softcapping",),  # transformers reads it but never applies it: the intent is unknown
    ),
}

_TOP_MODULES = {"embedding": "model.embed_tokens", "head": "lm_head", "final_norm": "model.norm"}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def stored_name(config: Config, role: str, layer: int | None = None) -> str:
    """What transformers calls a tensor."""
    if layer is None:
        return f"{_TOP_MODULES[role]}.weight"
    if role == "mlp_norm" and not config.output_norms:
        role = "attention_output_norm"  # the one norm between attention and MLP goes by this name
    part = "bias" if role.endswith("_bias") else "weight"
    return f"model.layers.{layer}.{_LAYER_MODULES[role.removesuffix('_bias')]}.{part}"


def read_config(config: Settings, generation_config: Settings | None = None) -> Config:
    """The `Config` of a parsed config.json. What is not supported is refused by name, with a ValueError."""
    family = _family(config)
    try:
        return _read_config(family, config, generation_config)
    except TypeError as error:  # in a file, a wrong type is a wrong value
        raise ValueError(str(error)) from None


def _read_config(family: Family, config: Settings, generation_config: Settings | None) -> Config:
    settings = family.defaults | config
    _refuse_unsupported(family, settings)
    _refuse_token_rules(config if generation_config is None else generation_config)
    heads = integer(settings["num_attention_heads"], "num_attention_heads", 1, MAX_CONTEXT)
    if settings["num_key_value_heads"] is None:
        settings["num_key_value_heads"] = heads
    if settings["head_dim"] is None:
        settings["head_dim"] = integer(settings["hidden_size"], "hidden_size", 1, MAX_CONTEXT) // heads

    values = {name: settings[key] for name, key in (_COMMON_KEYS | family.keys).items()} | family.fixed
    values["activation"] = _choose("activation", values["activation"], _ACTIVATIONS)
    for cap in ("score_softcap", "logit_softcap"):
        if values.get(cap) is None:
            values[cap] = 0.0

    kinds = _layer_kinds(family, settings)
    window = integer(settings["sliding_window"], "sliding_window", 1, MAX_CONTEXT) if _SLIDING in kinds else 0
    rope_of = {kind: _rope(_rope_parameters(family, settings, kind), settings) for kind in sorted(set(kinds))}
    ropes = tuple(dict.fromkeys(rope_of.values()))
    vocab = integer(values["vocab"], "vocab_size", 1, MAX_CONTEXT)
    return Config(
        family=config["model_type"],
        ropes=ropes,
        layer_ropes=tuple(ropes.index(rope_of[kind]) for kind in kinds),
        # transformers' window counts the query's own key.
        layer_windows=tuple(window - 1 if kind == _SLIDING else -1 for kind in kinds),
        stop_tokens=_stop_tokens(vocab, settings, generation_config or {}),
        **values,
    )


def _choose(what: str, name: Any, choices: dict[str, Any]) -> Any:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"unsupported {what} {name!r:.60}; supported: {', '.join(choices)}")
    return choices[name]


def _family(config: Settings) -> Family:
    if not isinstance(config, dict):
        raise TypeError(f"config must be a dict, not {type(config).__name__}")
    if config.get("model_type") in ENCODER_FAMILIES:
        raise ValueError(f"model_type {config['model_type']!r} is {IS_ENCODER}")
    family: Family = _choose("architecture: model_type", config.get("model_type"), FAMILIES)
    named = config.get("architectures")
    # A model saved without its head names the bare class. Early checkpoints spell theirs LLaMA.
    classes = (family.architecture, config["model_type"].replace("_", "") + "Model")
    if named and not any(name.lower() in str(named).lower() for name in classes):
        raise ValueError(f"unsupported architecture {named!r:.80}; expected {family.architecture}")
    return family


def _refuse_unsupported(family: Family, settings: Settings) -> None:
    for key in _REFUSED + family.refused:
        if settings.get(key):
            raise ValueError(f"unsupported setting {key} = {settings[key]!r:.60}")
    if settings.get("is_causal") is False:
        raise ValueError("unsupported setting is_causal = False")
    if settings.get("rope_interleaved"):
        raise ValueError("unsupported setting rope_interleaved = True")


def _refuse_token_rules(generation: Settings) -> None:
    """Unlike a temperature, these are no matter of taste: the model was never meant to run without them."""
    for key in _TOKEN_RULES:
        if generation.get(key) not in (None, [], {}):
            remedy = "remove it from a copy of the checkpoint, and give requests a logit_bias in its place"
            raise ValueError(f"unsupported generation setting {key} = {generation[key]!r:.60}: {remedy}")


def _layer_kinds(family: Family, settings: Settings) -> list[str]:
    layers = integer(settings["num_hidden_layers"], "num_hidden_layers", 1, MAX_LAYERS)
    kinds = settings.get("layer_types")
    if kinds is None:
        return [_SLIDING if family.slides and family.slides(settings, layer) else _FULL for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must list one type for each of the {layers} layers")
    may_slide = family.slides and (family.slides is not _qwen_slides or settings["use_sliding_window"])
    allowed = {kind: kind for kind in ((_FULL, _SLIDING) if may_slide else (_FULL,))}
    return [_choose("layer_types entry", kind, allowed) for kind in kinds]


def _section(settings: Settings, key: str) -> Settings:
    """An object's non-null entries; null and absent mean the same in RoPE settings, but a null `truncate` is false."""
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be a JSON object, not {section!r:.40}")
    given = {name: value for name, value in section.items() if value is not None}
    return {"truncate": False} | given if "truncate" in section else given


def _rope_parameters(family: Family, settings: Settings, kind: str) -> Settings:
    """One layer kind's RoPE settings, from the old spelling (`rope_scaling`), the new one or a mix."""
    old, new = _section(settings, "rope_scaling"), _section(settings, "rope_parameters")
    by_kind = bool(new.keys() & {_FULL, _SLIDING})
    if family.sliding_theta_key is None:
        if by_kind or old.keys() & {_FULL, _SLIDING}:
            raise ValueError(f"unsupported setting: rope_parameters by layer type in {settings['model_type']}")
        return {"rope_theta": settings["rope_theta"]} | (old or new)
    if new and not by_kind:
        raise ValueError(f"rope_parameters must be keyed by layer type in {settings['model_type']}")
    if kind == _SLIDING:
        return {"rope_theta": settings[family.sliding_theta_key]} | _section(new, kind)
    return {"rope_theta": settings["rope_theta"]} | _section(new, kind) | old


def _rope(given: Settings, settings: Settings) -> Rope:
    partial = given.get("partial_rotary_factor", settings.get("partial_rotary_factor"))
    if partial not in (None, 1):
        raise ValueError(f"unsupported setting partial_rotary_factor = {partial!r:.40}")
    kind: Any = given.get("rope_type", given.get("type", "default"))
    required = {"factor": "factor"}
    llama3 = required | {"slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"}
    keys = _choose("rope_type", kind, {"default": {}, "linear": required, "llama3": llama3, "yarn": {}})
    if missing := [key for key in keys.values() if key not in given]:
        raise ValueError(f"rope_type {kind!r} needs {missing[0]}")
    values = {name: given[key] for name, key in keys.items()}
    if kind in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        values["original_context"] = settings.get(key) or given.get(key, settings["max_position_embeddings"])
    if kind == "yarn":
        values["factor"] = given["factor"] if "factor" in given else _stretch(settings, values["original_context"])
        values |= {"slow_turns": given.get("beta_slow") or 1, "fast_turns": given.get("beta_fast") or 32}
        values["truncate"] = given.get("truncate", True)
        if values["truncate"] is False and FAMILIES[settings["model_type"]].sliding_theta_key:
            raise ValueError("unsupported setting truncate, which transformers does not apply by layer type")
        if given.get("attention_factor") == 0:
            raise ValueError("RoPE attention_factor must be positive, not 0")
        if "attention_factor" in given:
            values["attention_factor"] = given["attention_factor"]
        elif given.get("mscale") and given.get("mscale_all_dim"):
            values |= {key: given[key] for key in ("mscale", "mscale_all_dim")}
    try:
        return Rope(given["rope_theta"], kind, **values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"RoPE {error}") from None


def _stretch(settings: Settings, original_context: Any) -> float:
    """YaRN's factor where none is given. Python rounds a quotient of integers correctly on every machine."""
    context = integer(settings["max_position_embeddings"], "max_position_embeddings", 1, MAX_CONTEXT)
    return context / integer(original_context, "original_max_position_embeddings", 1, context)


def _stop_tokens(vocab: int, *sources: Settings) -> tuple[int, ...]:
    """Every end token that either file names. An id outside the vocabulary is never generated, so it is dropped."""
    tokens = []
    for source in sources:
        named = source.get("eos_token_id")
        if named is not None:
            tokens += named if isinstance(named, list) else [named]
    if any(type(token) is not int for token in tokens):
        raise ValueError(f"eos_token_id must be an integer or a list of integers, not {tokens!r:.60}")
    return tuple(sorted({token for token in tokens if 0 <= token < vocab}))

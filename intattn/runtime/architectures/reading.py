"""From a parsed config.json to a config. What is not supported is refused by name, with a ValueError."""

from dataclasses import replace
from typing import Any

from ...checks import integer
from ..tables.limits import MAX_CONTEXT, MAX_MODEL_HEAD_DIM
from .config import Config, Mixer
from .encoder_config import IS_ENCODER
from .families import ENCODER_FAMILIES, FAMILIES
from .family import Family, Settings, layer_count
from .ropes import FULL, NO_ROPE, SLIDING, choose, read_rope
from .wrappers import WRAPPERS, is_wrapper, text_settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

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


def is_encoder_type(settings: Settings) -> bool:
    return settings.get("model_type") in list(ENCODER_FAMILIES)


def unsupported(model_type: Any) -> ValueError:
    return ValueError(
        f"unsupported architecture: model_type {model_type!r:.60}. Language models: {', '.join(FAMILIES)}; and the "
        f"text half of {', '.join(WRAPPERS)}. Encoders: {', '.join(ENCODER_FAMILIES)}. docs/models.md lists "
        f"checkpoints that work, such as {DEFAULT_MODEL} and {DEFAULT_ENCODER}"
    )


def read_config(config: Settings, generation_config: Settings | None = None, context: int | None = None) -> Config:
    """`context` is what the model is to be loaded with. It matters only to LongRoPE."""
    if not isinstance(config, dict):
        raise TypeError(f"config must be a dict, not {type(config).__name__}")
    _refuse_token_rules(config if generation_config is None else generation_config)
    config = text_settings(config) if is_wrapper(config) else config
    family = _family(config)
    try:
        if config.get("is_causal") is False:
            raise ValueError("unsupported setting is_causal = False")
        return _read_config(family, _completed(family, config), generation_config or {}, context)
    except TypeError as error:  # in a file, a wrong type is a wrong value
        raise ValueError(str(error)) from None


def read_body(family: Family, config: Settings) -> Config:
    """A decoder as an encoder's body. It has no head of its own, and may be two-sided."""
    # Gemma 3's window then spans both sides. In any other family, each side has a whole one.
    halves = family.model_type == "gemma3_text" and bool(config.get("use_bidirectional_attention"))
    settings = _completed(family, config | ({"use_bidirectional_attention": None} if halves else {}))
    body = _read_config(family, settings | {"eos_token_id": None}, {}, None)
    body = replace(body, tied_head=True, logit_divisor=1.0, logit_softcap=0.0)
    if not halves and settings.get("is_causal") is not False:
        return body
    windows = tuple(window if window < 0 else (window + 1) >> halves for window in body.layer_windows)
    return replace(body, two_sided=True, layer_windows=windows)


def _family(config: Settings) -> Family:
    name = config.get("model_type")
    if is_encoder_type(config):
        raise ValueError(f"model_type {name!r} is {IS_ENCODER}")
    if name not in list(FAMILIES):
        raise unsupported(name)
    family, named = FAMILIES[str(name)], config.get("architectures")
    # A model saved without its head names the bare class. Early checkpoints spell theirs LLaMA.
    classes = (*family.architectures, family.model_type + "Model")
    if named and not any(_letters(name) in _letters(str(named)) for name in classes):
        raise ValueError(f"unsupported architecture {named!r:.80}; expected {classes[0]}")
    return family


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def _completed(family: Family, config: Settings) -> Settings:
    """With every key that is read."""
    settings = family.defaults | config
    settings |= family.derive(settings)
    for key in (*_REFUSED, "rope_interleaved", *family.refused):
        if settings.get(key):
            raise ValueError(f"unsupported setting {key} = {settings[key]!r:.60}")
    heads = integer(settings["num_attention_heads"], "num_attention_heads", 1, MAX_CONTEXT)
    if settings["num_key_value_heads"] is None:
        settings["num_key_value_heads"] = heads
    if settings["head_dim"] is None:
        settings["head_dim"] = integer(settings["hidden_size"], "hidden_size", 1, MAX_CONTEXT) // heads
    return settings


def _read_config(family: Family, settings: Settings, generation: Settings, context: int | None) -> Config:
    values = {name: settings[key] for name, key in (_COMMON_KEYS | family.keys).items()} | family.fixed
    values["activation"] = choose("activation", values["activation"], _ACTIVATIONS)
    for cap in ("score_softcap", "logit_softcap"):
        if values.get(cap) is None:
            values[cap] = 0.0

    kinds = _layer_kinds(family, settings)
    window = integer(settings["sliding_window"], "sliding_window", 1, MAX_CONTEXT) if SLIDING in kinds else 0
    mixers = tuple(int(family.mixers.get(kind, Mixer.ATTENTION)) for kind in kinds)
    if not any(mixers):
        values.pop("conv_taps", None)
    if Mixer.DELTA_NET not in mixers:
        values = {name: value for name, value in values.items() if not name.startswith("delta_")}
    kinds = [FULL if kind in family.mixers else kind for kind in kinds]
    rope_kinds = [kind if family.turns(settings, layer) else "" for layer, kind in enumerate(kinds)]
    dims = {FULL: values.get("full_head_dim") or values["head_dim"]}
    rope_of = {}  # with the size of the heads that each turns
    for kind in sorted(set(rope_kinds)):
        dim = integer(dims.get(kind, values["head_dim"]), "head_dim", 1, MAX_MODEL_HEAD_DIM)
        rope_of[kind] = read_rope(family, settings | {"head_dim": dim}, kind, context) if kind else NO_ROPE, dim
    distinct = list(dict.fromkeys(rope_of.values()))
    ropes = tuple(rope for rope, _ in distinct)
    values["context"] = next((rope.original_context for rope in ropes if rope.long_context), values["context"])
    return Config(
        family=family.model_type,
        ropes=ropes,
        layer_ropes=tuple(distinct.index(rope_of[kind]) for kind in rope_kinds),
        layer_mixers=mixers if any(mixers) else (),
        # transformers' window counts the query's own key.
        layer_windows=tuple(window - 1 if kind == SLIDING else -1 for kind in kinds),
        stop_tokens=_stop_tokens(integer(values["vocab"], "vocab_size", 1, MAX_CONTEXT), settings, generation),
        **values,
    )


def _refuse_token_rules(generation: Settings) -> None:
    """Unlike a temperature, these are no matter of taste: the model was never meant to run without them."""
    for key in _TOKEN_RULES:
        if generation.get(key) not in (None, [], {}):
            remedy = "remove it from a copy of the checkpoint, and give requests a logit_bias in its place"
            raise ValueError(f"unsupported generation setting {key} = {generation[key]!r:.60}: {remedy}")


def _layer_kinds(family: Family, settings: Settings) -> list[str]:
    layers = layer_count(settings)
    slides = family.slides if family.window_switch is None or settings[family.window_switch] else None
    kinds = settings.get("layer_types")
    if kinds is None:
        return [SLIDING if slides and slides(settings, layer) else FULL for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must list one type for each of the {layers} layers")
    allowed = {kind: kind for kind in (FULL, *([SLIDING] if slides else []), *family.mixers)}
    return [choose("layer_types entry", kind, allowed) for kind in kinds]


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

"""Multimodal checkpoints whose text half is a family of ours, and which give text to that half unchanged."""

from .family import Settings
from .names import Names

# By model_type: whether transformers ties the head where config.json does not say.
WRAPPERS = {
    "gemma3": True,
    "gemma4": True,
    "idefics3": False,
    "internvl": True,
    "lfm2_vl": True,
    "llava": False,
    "llava_next": False,
    "llava_onevision": False,
    "mistral3": True,
    "qwen3_5": False,
    "qwen3_5_moe": False,
    "smolvlm": False,
}
_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "language_model.")


def is_wrapper(settings: Settings) -> bool:
    return settings.get("model_type") in list(WRAPPERS)


def text_settings(settings: Settings) -> Settings:
    """As the text half's own config.json would be."""
    text = settings.get("text_config")
    if not isinstance(text, dict) or "model_type" not in text:
        raise ValueError(f"{settings['model_type']} needs a text_config that names its model_type")
    if settings["model_type"] == "gemma3" and text.get("final_logit_softcapping"):
        raise ValueError("unsupported setting final_logit_softcapping, which transformers does not apply in gemma3")
    outer = {key: settings[key] for key in ("eos_token_id", "quantization_config") if settings.get(key) is not None}
    is_tied = settings.get("tie_word_embeddings", WRAPPERS[settings["model_type"]]) or text.get("tie_word_embeddings")
    return text | outer | {"tie_word_embeddings": bool(is_tied), "architectures": None}


def wrapped(names: Names) -> Names:
    return names._replace(prefixes=_PREFIXES, head_prefixes=("", "language_model."))


def is_text_tensor(name: str) -> bool:
    return any(part in name for part in ("language_model.", "text_model.", "lm_head."))

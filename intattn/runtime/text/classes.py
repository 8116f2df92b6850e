"""The tokenizer classes for which transformers builds a pipeline of its own around tokenizer.json's vocabulary."""

import json
from typing import Any, NamedTuple

from ..encoder_config import ENCODER_FAMILIES

PIPELINE_PARTS = ("normalizer", "pre_tokenizer", "decoder")

_FAMILY_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
}
_BERT_SETTINGS = {
    "lowercase": ("do_lower_case", True),
    "strip_accents": ("strip_accents", None),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PIECE_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class TokenizerClass(NamedTuple):
    pipeline: dict[str, Any]  # the parts that differ from the file's
    special_tokens: dict[str, str]  # for the names that the config leaves out


def tokenizer_class(file: dict[str, Any], settings: dict[str, Any], model_config: dict[str, Any]) -> TokenizerClass:
    """A class is passed over if it cannot fit the vocabulary, as when a byte-level one names LlamaTokenizer."""
    family = str(model_config.get("model_type"))
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or _FAMILY_CLASSES.get(family)
    name = str(declared).removesuffix("Fast")
    byte_level = '"ByteLevel"' in json.dumps([file.get(part) for part in PIPELINE_PARTS])
    if family in ENCODER_FAMILIES:
        return TokenizerClass(_changed(_encoder_pipeline(name, file, settings), file), {})
    if family == "mistral" or file["model"].get("type", "BPE") != "BPE":  # transformers trusts Mistral's files
        return TokenizerClass({}, {})
    if name == "LlamaTokenizer" and not byte_level:
        pipeline, tokens = _llama_pipeline(settings), _LLAMA_TOKENS
    elif name == "GemmaTokenizer" and not byte_level:
        pipeline, tokens = _gemma_pipeline(file), _GEMMA_TOKENS
    elif name == "Qwen2Tokenizer" and byte_level:
        pipeline, tokens = _qwen_pipeline(settings), _QWEN_TOKENS
    else:
        return TokenizerClass({}, {})
    return TokenizerClass(_changed(pipeline, file), tokens)


def _changed(pipeline: dict[str, Any], file: dict[str, Any]) -> dict[str, Any]:
    return {part: value for part, value in pipeline.items() if _effect(value) != _effect(file.get(part))}


def _encoder_pipeline(name: str, file: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The config's settings overrule the file's."""
    normalizer, words = (file.get(part) or {} for part in ("normalizer", "pre_tokenizer"))
    if name == "BertTokenizer" and normalizer.get("type") == "BertNormalizer":
        chosen = {field: settings.get(key, default) for field, (key, default) in _BERT_SETTINGS.items()}
        return {"normalizer": normalizer | chosen}
    if name == "RobertaTokenizer" and words.get("type") == "ByteLevel":
        return {"pre_tokenizer": words | {"add_prefix_space": bool(settings.get("add_prefix_space"))}}
    return {}


def _llama_pipeline(settings: dict[str, Any]) -> dict[str, Any]:
    """The prefix space goes before the text and, if `legacy`, after each added token as well."""
    scheme = "always" if settings.get("legacy") else "first"
    decoders = [*_PIECE_DECODERS, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    if settings.get("add_prefix_space") is False:
        scheme, decoders = "never", _PIECE_DECODERS
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _gemma_pipeline(file: dict[str, Any]) -> dict[str, Any]:
    # Splitting at spaces does nothing once the normalizer has replaced them, so a file may have it or not.
    idle = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": idle if file.get("pre_tokenizer") else None,
        "decoder": {"type": "Sequence", "decoders": _PIECE_DECODERS},
    }


def _qwen_pipeline(settings: dict[str, Any]) -> dict[str, Any]:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    prefix_space = bool(settings.get("add_prefix_space"))
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False, "use_regex": False}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, to_bytes]}}


def _effect(part: Any) -> Any:
    """A part of the pipeline, less what changes no id."""
    if isinstance(part, dict):
        return {key: _effect(value) for key, value in part.items() if key != "trim_offsets"}
    return [_effect(item) for item in part] if isinstance(part, list) else part

"""The tokenizer classes for which transformers builds a pipeline of its own around tokenizer.json's vocabulary."""

import json
from typing import Any, NamedTuple

from ..architectures.families import ENCODER_FAMILIES

PIPELINE_PARTS = ("normalizer", "pre_tokenizer", "decoder")

_FAMILY_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "internvl": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "gpt2": "GPT2Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# transformers takes their usual class, whichever they name.
_OVERRULED = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
# transformers follows their tokenizer.json, whatever class they name.
_TRUSTED = (
    "mistral",
    "ministral",
    "mistral3",
    "granite",
    "granitemoe",
    "olmo2",
    "phi3",
    "llava",
    "llava_next",
    "smolvlm",
)
_LIKE_BERT = tuple(f"{name}Tokenizer" for name in ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert"))
_LIKE_BERT += ("SqueezeBertTokenizer",)
_BERT_SETTINGS = {
    "lowercase": ("do_lower_case", True),
    "strip_accents": ("strip_accents", None),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 counts combining marks as letters.
_QWEN_SPLITS = {
    "Qwen2Tokenizer": _QWEN_WORDS,
    "Qwen3_5Tokenizer": _QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}"),
}
_LOWERCASE = {"type": "Lowercase"}
_JOIN_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}  # idle before a split at spaces
_PIECE_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class TokenizerClass(NamedTuple):
    pipeline: dict[str, Any]  # the parts that differ from the file's
    special_tokens: dict[str, str]  # for the names that the config leaves out


def class_name(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    usual = _FAMILY_CLASSES.get(str(model_config.get("model_type")))
    if model_config.get("model_type") in _OVERRULED:
        return str(usual)
    return str(settings.get("tokenizer_class") or model_config.get("tokenizer_class") or usual).removesuffix("Fast")


def splits_like_bert(name: str) -> bool:
    return name in (*_LIKE_BERT, "MPNetTokenizer")


def pipeline_class(name: str, file: dict[str, Any]) -> str | None:
    """The class whose pipeline an encoder's tokenizer gets, if it is one that fits the vocabulary."""
    normalizer, words = ((file.get(part) or {}).get("type") for part in ("normalizer", "pre_tokenizer"))
    if splits_like_bert(name) and (normalizer == "BertNormalizer" or file["model"].get("type") == "WordPiece"):
        return "BertTokenizer" if name in _LIKE_BERT else name
    is_unigram = isinstance(file["model"].get("vocab"), list)
    fits = {"RobertaTokenizer": words == "ByteLevel", "XLMRobertaTokenizer": is_unigram}
    return name if fits.get(name) else None


def tokenizer_class(file: dict[str, Any], settings: dict[str, Any], model_config: dict[str, Any]) -> TokenizerClass:
    """A class is passed over if it cannot fit the vocabulary, as when a byte-level one names LlamaTokenizer."""
    family = str(model_config.get("model_type"))
    name = class_name(settings, model_config)
    byte_level = '"ByteLevel"' in json.dumps([file.get(part) for part in PIPELINE_PARTS])
    if family in ENCODER_FAMILIES:
        return TokenizerClass(_encoder_amendments(name, file, settings), {})
    if family in _TRUSTED or file["model"].get("type", "BPE") != "BPE":
        return TokenizerClass({}, {})
    if name == "LlamaTokenizer" and not byte_level:
        pipeline, tokens = _llama_pipeline(settings), _LLAMA_TOKENS
    elif name == "GemmaTokenizer" and not byte_level:
        pipeline, tokens = _gemma_pipeline(file), _GEMMA_TOKENS
    elif name in _QWEN_SPLITS and byte_level:
        pipeline, tokens = _qwen_pipeline(settings, _QWEN_SPLITS[name]), _QWEN_TOKENS
    elif (name, family) == ("GPT2Tokenizer", "gpt2") and byte_level:
        pipeline, tokens = _gpt2_pipeline(file, settings), _GPT2_TOKENS
    else:
        return TokenizerClass({}, {})
    return TokenizerClass(_changed(pipeline, file), tokens)


def _changed(pipeline: dict[str, Any], file: dict[str, Any]) -> dict[str, Any]:
    return {part: value for part, value in pipeline.items() if _effect(value) != _effect(file.get(part))}


def _encoder_amendments(name: str, file: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """sentence-transformers saves `do_lower_case` only as a first normalizer. The model was trained so, so it stays."""
    first, *rest = (file.get("normalizer") or {}).get("normalizers") or [None]
    if first == _LOWERCASE:
        file = file | {"normalizer": {"type": "Sequence", "normalizers": rest} if rest[1:] else next(iter(rest), None)}
    changed = _changed(_encoder_pipeline(name, file, settings), file)
    if first == _LOWERCASE and "normalizer" in changed:
        changed["normalizer"] = {"type": "Sequence", "normalizers": [first, *filter(None, [changed["normalizer"]])]}
    return changed


def _encoder_pipeline(name: str, file: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The config's settings overrule the file's."""
    match pipeline_class(name, file):
        case "BertTokenizer" | "MPNetTokenizer":
            chosen = {field: settings.get(key, default) for field, (key, default) in _BERT_SETTINGS.items()}
            normalizer = {"type": "BertNormalizer", "clean_text": True} | chosen
            return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
        case "RobertaTokenizer":
            words = file["pre_tokenizer"] | {"add_prefix_space": bool(settings.get("add_prefix_space"))}
            return {"normalizer": None, "pre_tokenizer": words | ({"use_regex": True} if "use_regex" in words else {})}
        case "XLMRobertaTokenizer":
            return _xlm_roberta_pipeline(file, settings)
    return {}


def _xlm_roberta_pipeline(file: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Of the file's normalizers, only SentencePiece's own table counts. White space then parts the words."""
    steps = _steps(file.get("normalizer"), "normalizers")
    table = [step for step in steps if step.get("type") == "Precompiled"][:1]
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    words = [{"type": "WhitespaceSplit"}, _metaspace(scheme, split=True)]
    pipeline: dict[str, Any] = {}
    if [step for step in steps if step != _JOIN_SPACES and step.get("type") != "Strip"] != table:
        pipeline["normalizer"] = table[0] if table else None
    if list(map(_as_spelled_today, _steps(file.get("pre_tokenizer"), "pretokenizers"))) != words:
        pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": words}
    return pipeline


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])


def _as_spelled_today(step: dict[str, Any]) -> dict[str, Any]:
    if step.get("type") != "Metaspace":
        return step
    scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
    return _metaspace(scheme, step.get("split", True)) | {"replacement": step.get("replacement")}


def _metaspace(scheme: str, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _llama_pipeline(settings: dict[str, Any]) -> dict[str, Any]:
    """The prefix space goes before the text and, if `legacy`, after each added token as well."""
    scheme = "always" if settings.get("legacy") else "first"
    decoders = [*_PIECE_DECODERS, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    if settings.get("add_prefix_space") is False:
        scheme, decoders = "never", _PIECE_DECODERS
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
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


def _qwen_pipeline(settings: dict[str, Any], split: str) -> dict[str, Any]:
    words = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
    prefix_space = bool(settings.get("add_prefix_space"))
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False, "use_regex": False}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, to_bytes]}}


def _gpt2_pipeline(file: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Early files leave out `use_regex`, which is then true."""
    words = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    spelled = {"use_regex": True} if "use_regex" in (file.get("pre_tokenizer") or {}) else {}
    return {"normalizer": None, "pre_tokenizer": words | spelled}


def _effect(part: Any) -> Any:
    """A part of the pipeline, less what changes no id."""
    if isinstance(part, dict):
        return {key: _effect(value) for key, value in part.items() if key != "trim_offsets"}
    return [_effect(item) for item in part] if isinstance(part, list) else part

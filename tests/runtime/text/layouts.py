"""Small tokenizers, in the layouts that checkpoints use. The release imports this too, to write its fixtures."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.checkpoints import BOS, CHAT_TEMPLATE, EOS, VOCAB, byte_tokenizer

# As in `byte_tokenizer`, ids 0 to 255 are the bytes, and <s> and </s> are BOS and EOS.
PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES += ["▁", "<unk>", "<s>", "</s>", "a", "b", "c", "▁a", "▁b", "▁c", "▁▁"]
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}: {{ message.content }}{{ eos_token }}a{% endfor %}"
)


def piece_tokenizer(prefix="normalizer"):
    """SentencePiece style. Its prefix space comes from the "normalizer", from "metaspace", or from nowhere."""
    merges = [("▁", piece) for piece in "abc▁"]
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    if prefix == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if prefix else spaces
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if prefix else steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def listed(backend, *more):
    """An `added_tokens_decoder` with the backend's tokens, and then more."""
    tokens = backend.get_added_tokens_decoder() | dict(enumerate(more, backend.get_vocab_size()))
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    return {str(token): {flag: getattr(added, flag) for flag in flags} for token, added in tokens.items()}


def special(content, **flags):
    return AddedToken(content, special=True, normalized=False, **flags)


def save_text(folder, backend, family="llama", **settings):
    """`settings` are keys of tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": PLAIN_TEMPLATE}
    defaults |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": family, "vocab_size": VOCAB}))
    return folder


_BYTES, _PIECES = byte_tokenizer(), piece_tokenizer()
_MORE = (special("<|end|>", rstrip=True), AddedToken("<note>", normalized=False))
_STRIPPING_EOS = listed(_BYTES)[str(EOS)] | {"lstrip": True, "rstrip": True}
_LLAMA = {"tokenizer_class": "LlamaTokenizer"}
_GEMMA = {"tokenizer_class": "GemmaTokenizer", "family": "gemma2", "unk_token": "<unk>"}
_GEMMA |= {"pad_token": "<unk>", "mask_token": "<unk>"}
_NAMING = {"chat_template": CHAT_TEMPLATE.replace("eos_token", "eot_token")}

# tokenizer.json says all there is to say.
COMPLETE = {
    "byte level": (_BYTES, {"chat_template": CHAT_TEMPLATE, "added_tokens_decoder": listed(_BYTES)}),
    "pieces": (_PIECES, {}),
    "metaspace": (piece_tokenizer("metaspace"), _LLAMA | {"legacy": False}),
    "byte level named llama": (_BYTES, _LLAMA),
    "mistral": (_PIECES, _LLAMA | {"legacy": False, "family": "mistral"}),
    "gemma": (piece_tokenizer(None), _GEMMA),
    "unused name": (_BYTES, {"extra_special_tokens": {"image_token": "<|turn|>"}}),
}
AMENDED = {
    "listed": (_BYTES, {"added_tokens_decoder": listed(_BYTES, *_MORE)}),
    "listed pieces": (_PIECES, {"added_tokens_decoder": listed(_PIECES, *_MORE)}),
    "other flags": (_BYTES, {"added_tokens_decoder": listed(_BYTES) | {str(EOS): _STRIPPING_EOS}}),
    "additional": (_BYTES, {"additional_special_tokens": ["<|end|>", "<note>"]}),
    "new eos": (_BYTES, {"eos_token": "<|end|>"}),
    "not legacy": (_PIECES, _LLAMA | {"legacy": False}),
    "legacy": (_PIECES, _LLAMA | {"legacy": True}),
    "legacy metaspace": (piece_tokenizer("metaspace"), _LLAMA | {"legacy": True}),
    "no prefix space": (_PIECES, {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
    "extra name": (_BYTES, _NAMING | {"extra_special_tokens": {"eot_token": "<|turn|>"}}),
    "extra name and token": (_PIECES, _NAMING | {"extra_special_tokens": {"eot_token": "<|end|>"}}),
    "own name": (_BYTES, _NAMING | {"eot_token": "<|end|>"}),
    "gemma with a prefix": (_PIECES, _GEMMA),
    "qwen": (_BYTES, {"tokenizer_class": "Qwen2Tokenizer", "family": "qwen2", "unk_token": None, "pad_token": None}),
}


def save_layout(folder, name):
    backend, settings = (COMPLETE | AMENDED)[name]
    return save_text(folder, backend, **settings)

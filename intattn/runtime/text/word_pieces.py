"""The tokenizer.json of an early checkpoint, which has only BERT's list of word pieces."""

import json
from pathlib import Path
from typing import Any

from ...files import read_text

WORD_PIECES_FILE = "vocab.txt"

_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
_MPNET_TOKENS = _BERT_TOKENS | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}


def word_piece_tokenizer(path: Path, class_name: str, special_tokens: dict[str, str]) -> str:
    """The class's own normalising and framing are put in later, as for any file."""
    lines = read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    ids = {piece: index for index, piece in enumerate(lines)}
    named = (_MPNET_TOKENS if class_name == "MPNetTokenizer" else _BERT_TOKENS) | special_tokens
    if lacking := [named[name] for name in ("unk_token", "cls_token", "sep_token") if named[name] not in ids]:
        raise ValueError(f"{path} lacks the token {lacking[0]!r:.40}")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    special = sorted((ids[token], token) for token in set(named.values()) & ids.keys())
    model = {"unk_token": named["unk_token"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    file: dict[str, Any] = {
        "added_tokens": [{"id": index, "content": token} | flags for index, token in special],
        "post_processor": {"type": "BertProcessing"}
        | {end: [named[f"{end}_token"], ids[named[f"{end}_token"]]] for end in ("cls", "sep")},
        "model": {"type": "WordPiece", "vocab": ids} | model,
    }
    return json.dumps(file)

"""The special tokens and token types that transformers gives an encoder, where tokenizer.json gives others."""

import json
from dataclasses import replace
from typing import Any

from .assets import TextAssets
from .classes import class_name, pipeline_class
from .encoder_text import Frame, Slot, frame_of
from .tokenizer import Tokenizer

Settings = dict[str, Any]

# By class: the name and the usual spelling of the token before a text, and of the one after it.
_ENDS = {
    "BertTokenizer": (("cls_token", "[CLS]"), ("sep_token", "[SEP]")),
    "RobertaTokenizer": (("cls_token", "<s>"), ("sep_token", "</s>")),
    "MPNetTokenizer": (("cls_token", "<s>"), ("sep_token", "</s>")),
    "XLMRobertaTokenizer": (("bos_token", "<s>"), ("eos_token", "</s>")),
}
_GIVE_TYPES = ("Bert", "BertJapanese", "ConvBert", "Deberta", "DebertaV2", "Electra", "MobileBert", "SqueezeBert")


def check_truncation(assets: TextAssets, settings: Settings) -> None:
    Tokenizer(assets).backend  # noqa: B018  (it names any fault of the file)
    direction = (json.loads(assets.tokenizer_json or "").get("truncation") or {}).get("direction", "Right")
    if direction != "Right" and "truncation_side" not in settings:
        raise ValueError(f"unsupported setting in tokenizer.json: truncation.direction = {direction!r:.40}")


def reframed(assets: TextAssets, settings: Settings, model_config: Settings, parts: int) -> TextAssets:
    """`settings` is the tokenizer's config, and `parts` is 2 for pairs. A file that is right stays as it is."""
    backend = Tokenizer(assets).backend
    file, name = json.loads(assets.tokenizer_json or ""), class_name(settings, model_config)
    frame = own = frame_of(backend, parts)
    if kind := pipeline_class(name, file):
        first, last = (backend.token_to_id(assets.special_tokens.get(*end)) for end in _ENDS[kind])
        frame = own if None in (first, last) else _class_frame(kind, first, last, parts)
    gives_types = name.removesuffix("Tokenizer") in _GIVE_TYPES
    if not ("token_type_ids" in str(names) if (names := settings.get("model_input_names")) else gives_types):
        frame = frame.untyped
    if frame == own:
        return assets
    return replace(assets, tokenizer_json=json.dumps(file | {"post_processor": _processor(frame, backend, parts)}))


def _class_frame(kind: str, first: int, last: int, parts: int) -> Frame:
    slots = [Slot(None, first, 0), Slot(0, 0, 0), Slot(None, last, 0)]
    if parts == 2 and kind == "BertTokenizer":
        slots += [Slot(1, 0, 1), Slot(None, last, 1)]
    elif parts == 2:
        slots += [Slot(None, last, 0), Slot(1, 0, 0), Slot(None, last, 0)]
    return Frame(tuple(slots))


def _processor(frame: Frame, backend: Any, parts: int) -> Settings:
    """The library wants a template for single texts and one for pairs. An encoder reads only one of them."""
    spellings = {slot.token: backend.id_to_token(slot.token) for slot in frame.slots if slot.source is None}

    def pieces(slots: tuple[Slot, ...]) -> list[Settings]:
        return [
            {"SpecialToken": {"id": spellings[token], "type_id": kind}}
            if source is None
            else {"Sequence": {"id": "AB"[source], "type_id": kind}}
            for source, token, kind in slots
        ]

    return {
        "type": "TemplateProcessing",
        "single": pieces(tuple(slot for slot in frame.slots if slot.source != 1)),
        "pair": pieces(frame.slots if parts == 2 else (*frame.slots, Slot(1, 0, 0))),
        "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]} for token, text in spellings.items()},
    }

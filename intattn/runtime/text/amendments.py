"""What transformers reads from a checkpoint beyond tokenizer.json, the chat template and the usual special tokens.

Amendments are JSON data, with a key only where it makes a difference:
    pipeline        parts of tokenizer.json that the tokenizer's class replaces
    added_tokens    tokens that tokenizer.json lacks or flags otherwise, in the order in which to add them
    special_tokens  further names that a template uses, or that end a turn
    tool_template   the chat template for conversations with tools
    chat_template   an adapter's chat template, which takes the place of the checkpoint's
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...quoting import one_line
from ..architectures.wrappers import is_wrapper
from .classes import PIPELINE_PARTS, TokenizerClass, tokenizer_class

SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TURN_END_NAMES = ("eos_token", "eot_token", "eom_token", "end_of_turn_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Json = dict[str, Any]


def find_amendments(
    tokenizer_json: str,
    settings: Json,
    model_config: Json,
    templates: Mapping[str, str],
    known: Mapping[str, str],
    older: Sequence[str],
) -> Json:
    """`settings` is the tokenizer's config, and `known` holds the special tokens that need no amendment.

    `older` are the tokens of added_tokens.json, in the order of their ids.
    """
    try:
        file = json.loads(tokenizer_json)
        vocabulary = {entry if isinstance(entry, str) else entry[0] for entry in file["model"]["vocab"]}
        present = {token["content"]: _added_token(token) for token in file.get("added_tokens", [])}
        kind = tokenizer_class(file, settings, model_config)
    except (AttributeError, ValueError, LookupError, TypeError, RecursionError):
        return {}  # the model still works on ids, and the first use of text names the fault
    named = _named_tokens(settings, kind, vocabulary | present.keys())
    spelled = "".join(templates.values())
    amendments = {
        "pipeline": kind.pipeline,
        "added_tokens": _missing_tokens(settings, named, present, vocabulary, _vocab_size(model_config), older),
        "special_tokens": {
            name: token["content"]
            for name, token in named.items()
            if known.get(name) != token["content"] and (name in spelled or name in TURN_END_NAMES)
        },
        "tool_template": templates.get("tool_use"),
    }
    return {key: value for key, value in amendments.items() if value}


def _added_token(entry: Any, **forced: bool) -> Json | None:
    """A token as a config spells it, with all its flags. None if it is no token."""
    fields = (entry if isinstance(entry, dict) else {"content": entry}) | forced
    if not isinstance(fields.get("content"), str) or not fields["content"]:
        return None
    fields = {"normalized": not fields.get("special")} | fields
    return {"content": fields["content"]} | {flag: bool(fields.get(flag)) for flag in _FLAGS}


def _named_tokens(settings: Json, kind: TokenizerClass, spellings: set[str]) -> dict[str, Json]:
    """In the order in which transformers gives ids to those that have none."""
    defaults = {name: token for name, token in kind.special_tokens.items() if token in spellings}
    entries = dict.fromkeys(SPECIAL_NAMES) | defaults
    entries |= {name: entry for name, entry in settings.items() if name.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):
            entries |= settings[key]
    return {name: token for name, entry in entries.items() if (token := _added_token(entry, special=True))}


def _missing_tokens(
    settings: Json, named: dict[str, Json], present: Json, vocabulary: set[str], model_vocab: Any, older: Sequence[str]
) -> list[Json]:
    listed = settings.get("added_tokens_decoder")
    by_id = {int(key): entry for key, entry in listed.items() if key.isdecimal()} if isinstance(listed, dict) else {}
    wanted = {token["content"]: token for key in sorted(by_id) if (token := _added_token(by_id[key]))}
    unnamed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    extra = [_added_token(entry, special=True) for entry in unnamed] if isinstance(unnamed, list) else []
    special = list(filter(None, [*named.values(), *extra]))
    by_spelling = {token["content"]: token for token in special}
    earlier = [by_spelling.get(spelling) or _added_token(spelling) for spelling in older]
    for token in filter(None, [*earlier, *special]):
        if token["content"] not in present:
            wanted.setdefault(token["content"], token)
    spellings = vocabulary | present.keys()
    new = [spelling for spelling in wanted if spelling not in spellings]
    # A token that the model has no embedding for is more useful as text.
    room = max(model_vocab - len(spellings), 0) if isinstance(model_vocab, int) else len(new)
    for spelling in new[room:]:
        del wanted[spelling]
    return [token for spelling, token in wanted.items() if token != present.get(spelling)]


def check_amendments(amendments: Any) -> None:
    if not isinstance(amendments, dict):
        raise ValueError("amendments must be a JSON object")
    for key, value in amendments.items():
        if not _is_valid(key, value):
            raise ValueError(f"the amendment {key!r:.40} is unknown or malformed")


def _is_valid(key: str, value: Any) -> bool:
    match key, value:
        case "pipeline", dict():
            return all(name in PIPELINE_PARTS and isinstance(part, dict | None) for name, part in value.items())
        case "added_tokens", list():
            return all(token and token == _added_token(token) for token in value)
        case "special_tokens", dict():
            return all(isinstance(token, str) for token in value.values())
    return key in ("tool_template", "chat_template") and isinstance(value, str)


def amended_backend(tokenizer_json: str, amendments: Json) -> Any:
    """The `tokenizers` library's tokenizer."""
    import tokenizers

    try:
        if "pipeline" in amendments:
            tokenizer_json = json.dumps(json.loads(tokenizer_json) | amendments["pipeline"])
        backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        backend.add_tokens([tokenizers.AddedToken(**token) for token in amendments.get("added_tokens", [])])
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"tokenizer.json is not a valid tokenizer: {one_line(error)}") from None
    return backend


def _vocab_size(model_config: Json) -> Any:
    return (model_config["text_config"] if is_wrapper(model_config) else model_config).get("vocab_size")

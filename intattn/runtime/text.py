"""Text to token ids and back."""

import json
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from intattn.runtime.chat_template import render_chat
from intattn.runtime.textfile import one_line, read_json_object, read_text

TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


@dataclass(frozen=True)
class TextAssets:
    """All that text needs, as plain strings that travel inside a converted model."""

    tokenizer_json: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # such as "eos_token": "</s>"

    def __post_init__(self) -> None:
        for name in ("tokenizer_json", "chat_template"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string")
        tokens = self.special_tokens
        if not isinstance(tokens, dict) or not all(isinstance(token, str) for token in tokens.values()):
            raise ValueError("special_tokens must map names to strings")

    @classmethod
    def from_files(cls, files: Mapping[str, Path]) -> "TextAssets":
        """From those of `TEXT_FILES` that a checkpoint has."""
        tokenizer, config, token_map, template = (files.get(name) for name in TEXT_FILES)
        settings = read_json_object(config) if config else {}
        if token_map and "added_tokens_decoder" not in settings:  # only the older layout defers to this file
            settings |= read_json_object(token_map)
        named = {name: settings[name] for name in _SPECIAL_NAMES if settings.get(name)}
        special = {
            name: token.get("content", token) if isinstance(token, dict) else token for name, token in named.items()
        }
        chat = read_text(template) if template else settings.get("chat_template")
        if isinstance(chat, list):
            defaults = (entry for entry in chat if isinstance(entry, dict) and entry.get("name") == "default")
            chat = next(defaults, {}).get("template")
        if template and chat:
            chat = chat.replace("\r\n", "\n")  # a checkout's line ends must not change the model file
        return cls(read_text(tokenizer) if tokenizer else None, chat, special)

    def to_bytes(self) -> bytes:
        """One line of JSON, then tokenizer.json as it is: megabytes that need no escaping or second parse."""
        header = asdict(self) | {"tokenizer_json": self.tokenizer_json is not None}
        return f"{json.dumps(header, sort_keys=True)}\n{self.tokenizer_json or ''}".encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "TextAssets":
        try:
            line, tokenizer = str(data, "utf-8").split("\n", 1)
            header = json.loads(line)
            return cls(**(header | {"tokenizer_json": tokenizer if header["tokenizer_json"] else None}))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"invalid tokenizer data: {one_line(error)}") from None


class Tokenizer:
    """Follows tokenizer.json, which is parsed on first use: a model without one still works on ids."""

    def __init__(self, assets: TextAssets) -> None:
        self.assets = assets

    @cached_property
    def _backend(self) -> Any:
        if self.assets.tokenizer_json is None:
            raise ValueError("this model has no tokenizer.json, so it works on token ids only, not on text")
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.assets.tokenizer_json)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"tokenizer.json is not a valid tokenizer: {one_line(error)}") from None
        # A file may keep its training settings, which would cut, pad or randomise a prompt.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        return backend

    def encode(self, text: str) -> list[int]:
        """With the tokens that the tokenizer adds to any text (often a BOS), and no chat template."""
        return self._encode(text, "text", add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation through the chat template, ending where the assistant's reply starts."""
        if self._backend and self.assets.chat_template is None:  # a missing tokenizer is the first thing to report
            raise ValueError("this model has no chat template; give it raw text instead")
        text = render_chat(self.assets.chat_template or "", messages, self.assets.special_tokens)
        return self._encode(text, "messages", add_special_tokens=False)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """Ids that the tokenizer lacks give no text: many models pad their vocabulary."""
        return self._backend.decode(_token_ids(ids), skip_special_tokens=skip_special)

    def _encode(self, text: str, argument: str, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"{argument} must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{argument} is not valid Unicode: lone surrogate {text[error.start]!r}") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def _may_join_next(self, token: int, skip_special: bool) -> bool:
        """A run of byte-fallback tokens is decoded as a whole, so a later byte can undo an earlier character."""
        name = self._backend.id_to_token(token)
        return bool(name and _BYTE_TOKEN.fullmatch(name)) or not self.decode([token], skip_special=skip_special)


def _token_ids(ids: Iterable[int]) -> list[int]:
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise TypeError("ids must be a flat sequence of integers") from None
    for token in tokens:
        if not 0 <= token < 1 << 32:
            raise ValueError(f"token id {token} is out of range")
    return tokens


class TextStream:
    """Decodes token by token. The pieces from `push`, then `finish`, join to `decode` of all the tokens.

    tokenizers' own DecodeStream cannot flush an unfinished end, and fails on invalid byte sequences.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._context: list[int] = []  # already given out; kept since decoders treat a first token differently
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._pending += _token_ids([token])
        if self._tokenizer._may_join_next(self._pending[-1], self._skip_special):
            return ""
        piece = self._pending_text()
        return "" if piece.endswith("\ufffd") else self._give(piece)

    def finish(self) -> str:
        """Whatever was held back. An unfinished character comes out as U+FFFD."""
        return self._give(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(ids, skip_special=self._skip_special)
            for ids in (self._context, self._context + self._pending)
        )
        return after[len(before) :]

    def _give(self, piece: str) -> str:
        self._context, self._pending = self._pending, []
        return piece

"""What a checkpoint says about text, in the form that a converted model keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...files import one_line, read_json_object, read_text

TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class TextAssets:
    """All that text needs, as plain strings that travel inside a converted model."""

    tokenizer_json: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # such as "eos_token": "</s>"
    # What else it takes to read text rightly, as JSON data. The model's digest covers only the fields above.
    amendments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("tokenizer_json", "chat_template"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string")
        tokens = self.special_tokens
        if not isinstance(tokens, dict) or not all(isinstance(token, str) for token in tokens.values()):
            raise ValueError("special_tokens must map names to strings")
        if not isinstance(self.amendments, dict):
            raise ValueError("amendments must be a JSON object")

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
        header = {
            "tokenizer_json": self.tokenizer_json is not None,
            "chat_template": self.chat_template,
            "special_tokens": self.special_tokens,
        }
        return f"{json.dumps(header, sort_keys=True)}\n{self.tokenizer_json or ''}".encode()

    @classmethod
    def from_bytes(cls, data: bytes, amendments: dict[str, Any] | None = None) -> "TextAssets":
        try:
            line, tokenizer = str(data, "utf-8").split("\n", 1)
            header = json.loads(line)
            header["tokenizer_json"] = tokenizer if header["tokenizer_json"] else None
            return cls(**header, amendments={} if amendments is None else amendments)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"invalid tokenizer data: {one_line(error)}") from None

"""What a checkpoint says about text, in the form that a converted model keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...files import one_line, read_json_object, read_text
from .amendments import SPECIAL_NAMES, check_amendments, find_amendments

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
)


@dataclass(frozen=True)
class TextAssets:
    """All that text needs, as plain strings that travel inside a converted model."""

    tokenizer_json: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # such as "eos_token": "</s>"
    # What else it takes to read text rightly, as JSON data. A language model's digest leaves it out.
    amendments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("tokenizer_json", "chat_template"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string")
        tokens = self.special_tokens
        if not isinstance(tokens, dict) or not all(isinstance(token, str) for token in tokens.values()):
            raise ValueError("special_tokens must map names to strings")
        check_amendments(self.amendments)

    @classmethod
    def from_files(cls, files: Mapping[str, Path]) -> "TextAssets":
        """From those of `TEXT_FILES` that a checkpoint has."""
        tokenizer, config, token_map, template, model_config = (files.get(name) for name in TEXT_FILES)
        settings = read_json_object(config) if config else {}
        if token_map and "added_tokens_decoder" not in settings:  # only the older layout defers to this file
            settings |= read_json_object(token_map)
        named = {name: settings[name] for name in SPECIAL_NAMES if settings.get(name)}
        special = {
            name: token.get("content", token) if isinstance(token, dict) else token for name, token in named.items()
        }
        # A checkout's line ends must not change the model file.
        templates = _by_name(read_text(template).replace("\r\n", "\n") if template else settings.get("chat_template"))
        assets = cls(read_text(tokenizer) if tokenizer else None, templates.get("default"), special)
        if assets.tokenizer_json is None:
            return assets
        model = read_json_object(model_config) if model_config else {}
        usable = {name: source for name, source in templates.items() if isinstance(source, str)}
        return replace(assets, amendments=find_amendments(assets.tokenizer_json, settings, model, usable, special))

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


def _by_name(templates: Any) -> dict[str, Any]:
    """A config holds one chat template, or a list of named ones in which the first of a name counts."""
    if not isinstance(templates, list):
        return {"default": templates}
    entries = (entry for entry in reversed(templates) if isinstance(entry, dict))
    return {str(entry.get("name")): entry.get("template") for entry in entries}

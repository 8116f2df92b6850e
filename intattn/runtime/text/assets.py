"""What a checkpoint says about text, in the form that a converted model keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...files import read_json_object, read_text
from ...quoting import one_line
from .amendments import SPECIAL_NAMES, check_amendments, find_amendments

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
)
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
RARE_TEXT_FILES = ("added_tokens.json", TOOL_TEMPLATE_FILE)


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
    def from_files(cls, files: Mapping[str, Path], made_tokenizer: str | None = None) -> "TextAssets":
        """From those of `TEXT_FILES` and `RARE_TEXT_FILES` that a checkpoint has."""
        tokenizer, config, token_map, template, model_config = (files.get(name) for name in TEXT_FILES)
        added, tool_template = (files.get(name) for name in RARE_TEXT_FILES)
        settings = read_json_object(config) if config else {}
        is_older = "added_tokens_decoder" not in settings  # only that layout defers to the further files
        if token_map and is_older:
            settings |= read_json_object(token_map)
        if settings.get("split_special_tokens"):
            raise ValueError(f"{config}: unsupported setting split_special_tokens = True")
        named = {name: settings[name] for name in SPECIAL_NAMES if settings.get(name)}
        special = {
            name: token.get("content", token) if isinstance(token, dict) else token for name, token in named.items()
        }
        templates = _by_name(_template_in(template) if template else settings.get("chat_template"))
        if tool_template:
            templates["tool_use"] = _template_in(tool_template)
        assets = cls(read_text(tokenizer) if tokenizer else made_tokenizer, templates.get("default"), special)
        if assets.tokenizer_json is None:
            return assets
        model = read_json_object(model_config) if model_config else {}
        usable = {name: source for name, source in templates.items() if isinstance(source, str)}
        ids = read_json_object(added) if added and is_older else {}
        older = sorted((spelling for spelling in ids if isinstance(ids[spelling], int)), key=ids.__getitem__)
        amendments = find_amendments(assets.tokenizer_json, settings, model, usable, special, older)
        return replace(assets, amendments=amendments)

    @property
    def template(self) -> str | None:
        """The chat template in force."""
        return self.amendments.get("chat_template", self.chat_template)

    def with_templates_of(self, tuned: "TextAssets") -> "TextAssets":
        """Those that an adapter was trained with, and the special tokens that they name. The digest stays."""
        named = tuned.special_tokens | tuned.amendments.get("special_tokens", {})
        differing = {name: token for name, token in named.items() if token != self.special_tokens.get(name)}
        amendments = self.amendments | {
            "chat_template": tuned.chat_template,
            "tool_template": tuned.amendments.get("tool_template"),
            "special_tokens": self.amendments.get("special_tokens", {}) | differing,
        }
        return replace(self, amendments={key: value for key, value in amendments.items() if value})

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


def _template_in(path: Path) -> str:
    """A checkout's line ends must not change the model file."""
    return read_text(path).replace("\r\n", "\n")


def _by_name(templates: Any) -> dict[str, Any]:
    """A config holds one chat template, or a list of named ones in which the first of a name counts."""
    if not isinstance(templates, list):
        return {"default": templates}
    entries = (entry for entry in reversed(templates) if isinstance(entry, dict))
    return {str(entry.get("name")): entry.get("template") for entry in entries}

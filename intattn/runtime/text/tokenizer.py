"""Text to token ids and back."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...files import one_line
from .assets import TextAssets
from .chat_template import render_chat

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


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

    @cached_property
    def unamended(self) -> "Tokenizer":
        """The tokenizer that version 1 of the receipt format speaks of."""
        return Tokenizer(replace(self.assets, amendments={})) if self.assets.amendments else self

    @cached_property
    def opening_tokens(self) -> tuple[int, ...]:
        """What `encode` puts before any text, often a BOS."""
        encoding = self._backend.encode("a")
        return tuple(encoding.ids[: encoding.sequence_ids.index(0)]) if 0 in encoding.sequence_ids else ()

    @cached_property
    def turn_end_tokens(self) -> tuple[int, ...]:
        """The tokens that end a chat turn, according to the tokenizer's config."""
        name = self.assets.special_tokens.get("eos_token")
        token = self._backend.token_to_id(name) if name and self.assets.tokenizer_json else None
        return () if token is None else (token,)

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """With the tokens that the tokenizer adds to any text (often a BOS), and no chat template."""
        return self._encode(text, "text", limit, add_special_tokens=True)

    def encode_start(self, text: str, tokens: int) -> list[int]:
        """The first ids of `encode(text)`."""
        return self.encode(text)[:tokens]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_last: bool = False,
        control_tokens: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """The conversation through the chat template, ending where the assistant's reply starts."""
        if self._backend and self.assets.chat_template is None:  # a missing tokenizer is the first thing to report
            raise ValueError("this model has no chat template; give it raw text instead")
        text = render_chat(self.assets.chat_template or "", messages, self.assets.special_tokens)
        return self._encode(text, "messages", limit, add_special_tokens=False)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """Ids that the tokenizer lacks give no text: many models pad their vocabulary."""
        return self._backend.decode(_token_ids(ids), skip_special_tokens=skip_special)

    def _encode(self, text: str, argument: str, limit: int | None, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"{argument} must be a str, not {type(text).__name__}")
        if limit is not None and len(text) > 64 * limit:
            raise ValueError(f"{argument} has {len(text)} characters, too long for the context of {limit} tokens")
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

"""Text to token ids and back."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...files import checked_text
from ..tables.forms import TAGGED, THINKING_FORMS, CallForm, Thinking
from .amendments import SPECIAL_NAMES, TURN_END_NAMES, amended_backend
from .assets import TextAssets
from .chat_template import RESERVED_NAMES, ChatTemplate
from .control_tokens import ControlTokens
from .conversation import Conversation
from .long_text import TooLongError, first_tokens, surely_exceeds
from .stream import REPLACEMENT, text_of
from .tool_turns import as_plain_turns, for_template
from .tools import Toolset


class Tokenizer:
    """Follows tokenizer.json, which is parsed on first use: a model without one still works on ids."""

    def __init__(self, assets: TextAssets) -> None:
        self.assets = assets
        self._special_tokens = assets.special_tokens | assets.amendments.get("special_tokens", {})
        self._controls: dict[str, ControlTokens] = {}  # by template
        self._templates: dict[str, ChatTemplate] = {}  # by source

    @cached_property
    def backend(self) -> Any:
        """The `tokenizers` library's tokenizer, amended. Threads share it, so it must not be changed."""
        if self.assets.tokenizer_json is None:
            raise ValueError("this model has no tokenizer.json, so it works on token ids only, not on text")
        backend = amended_backend(self.assets.tokenizer_json, self.assets.amendments)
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
        encoding = self.backend.encode("a")
        sources = encoding.sequence_ids  # None for a token that is not from the text
        return tuple(encoding.ids[: sources.index(0) if 0 in sources else len(sources)])

    @cached_property
    def turn_end_tokens(self) -> tuple[int, ...]:
        """The tokens that the tokenizer's config names as a turn's end, or with which its template closes a reply."""
        if self.assets.tokenizer_json is None:
            return ()
        spellings = (self._special_tokens[name] for name in TURN_END_NAMES if name in self._special_tokens)
        tokens = set(map(self.backend.token_to_id, spellings)) - {None}
        if self.assets.template is not None:
            tokens.update(self._controls_of(self._template()).turn_end())
        return tuple(sorted(tokens))

    @cached_property
    def control_tokens(self) -> set[int]:
        if self.assets.template is None:
            return set(self.turn_end_tokens)
        return self._controls_of(self._template()).tokens | set(self.turn_end_tokens)

    @cached_property
    def thinking(self) -> Thinking | None:
        """The tags of its model's thoughts, if it knows any."""
        written = [form for form in THINKING_FORMS if form.end in (self.assets.template or "")]
        known = [form for form in THINKING_FORMS if self.backend.token_to_id(form.end) is not None]
        return next(iter(written + known), None)

    @property
    def call_form(self) -> CallForm:
        """The template's own, or that of the built-in prompt."""
        return self._template(with_tools=True).call_form or TAGGED

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """With the tokens that the tokenizer adds to any text (often a BOS), and no chat template.

        A text with far more tokens than `limit` is refused without tokenizing all of it.
        """
        self.check_text(text, "text", limit)
        return self.backend.encode(text).ids

    def encode_start(self, text: str, tokens: int) -> list[int]:
        """The first ids of `encode(text)`, at a cost that follows their number."""
        self.check_text(text, "text", None)
        start = first_tokens(self.backend, text, tokens)
        return (self.encode(text) if start is None else [*self.opening_tokens, *start])[:tokens]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_last: bool = False,
        control_tokens: bool = False,
        tools: Toolset | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The conversation through the chat template, ending where the reply starts. docs/text.md has the rules."""
        backend = self.backend  # a missing tokenizer is the first thing to report
        for name, flag in (("continue_last", continue_last), ("control_tokens", control_tokens)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {type(flag).__name__}")
        reserved = {*RESERVED_NAMES, *SPECIAL_NAMES, *self._special_tokens}
        conversation = Conversation.checked(messages, template_args, continue_last, reserved)
        if tools is None:
            template = self._template(with_tools=conversation.arguments.get("tools") is not None)
            conversation, text = template.fit(conversation)
        else:
            template, conversation, text = self._with_tools(conversation, tools)
        self.check_text(text, "messages", limit)
        if control_tokens:
            return backend.encode(text, add_special_tokens=False).ids
        return self._controls_of(template).encode(conversation, text)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], *, continue_last: bool) -> str:
        """The prompt as text, in which a message could spell a control token."""
        return self._template().fit(Conversation.checked(messages, None, continue_last, ()))[1]

    def decode(self, ids: Iterable[int]) -> str:
        """Ids that the tokenizer lacks give no text: many models pad their vocabulary."""
        backend = self.backend
        tokens = _token_ids(ids)
        text = backend.decode(tokens, skip_special_tokens=False)
        return text_of(backend, tokens) if REPLACEMENT in text else text  # the library may have given up valid bytes

    def _with_tools(self, conversation: Conversation, tools: Toolset) -> tuple[ChatTemplate, Conversation, str]:
        """Where a template cannot show the tools or the calls, the built-in prompt does."""
        if conversation.arguments.get("tools") is not None:
            raise ValueError("tools cannot be given in template_args as well")
        template = self._template(with_tools=True)
        if form := template.call_form:
            for attempt in for_template(tools, conversation, form, template.writes_calls):
                with suppress(ValueError):
                    return template, *template.fit(attempt)
        template = self._template()
        return template, *template.fit(as_plain_turns(tools, conversation, self.call_form, template.takes_system))

    def _template(self, *, with_tools: bool = False) -> ChatTemplate:
        source = self.assets.template
        if with_tools:
            source = self.assets.amendments.get("tool_template", source)
        if source is None:
            raise ValueError("this model has no chat template; give it raw text instead")
        return self._templates.setdefault(source, ChatTemplate(source, self._special_tokens))

    def _controls_of(self, template: ChatTemplate) -> ControlTokens:
        if template.source not in self._controls:
            self._controls[template.source] = ControlTokens(self.backend, template, {*self._special_tokens.values()})
        return self._controls[template.source]

    def check_text(self, text: str, argument: str, limit: int | None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"{argument} must be a str, not {type(text).__name__}")
        checked_text(text, argument)
        if limit is not None and surely_exceeds(self.backend, text, limit):
            raise TooLongError(f"prompt has {len(text)} characters, too long for the context of {limit} tokens")


def _token_ids(ids: Iterable[int]) -> list[int]:
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise TypeError("ids must be a flat sequence of integers") from None
    for token in tokens:
        if not 0 <= token < 1 << 32:
            raise ValueError(f"token id {token} is out of range")
    return tokens

"""Rendering a checkpoint's chat template, in a sandbox and with no clock or randomness."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from ...quoting import one_line
from ..tables.forms import CallForm
from .budget import Budget
from .calls.writing import form_of
from .conversation import ROLES, Conversation

# Templates that print today's date get this one, which Llama 3's templates also use when there is no clock.
TEMPLATE_DATE = datetime(2024, 7, 26)
MAX_TEMPLATE_CHARACTERS = 1 << 18
_MAX_DATE_PATTERN = 256

_PROBE = "first line\nsecond line"  # printing a list that holds it, or its JSON, escapes the line end
_END_MARK = "WhereTheLastMessageEnds"
_QUESTION = {"role": "user", "content": "text"}


def _strftime_now(pattern: str) -> str:
    """Names are filled in here, since strftime would take them from the locale."""
    if len(pattern) > _MAX_DATE_PATTERN:
        raise ValueError(f"its date pattern has more than {_MAX_DATE_PATTERN} characters")
    names = {"%b": "Jul", "%B": "July", "%a": "Fri", "%A": "Friday", "%p": "AM"}
    for code, name in names.items():
        pattern = pattern.replace(code, name)
    return TEMPLATE_DATE.strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


_FUNCTIONS: dict[str, Any] = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
# What a caller's template_args must not hide, besides the special tokens.
RESERVED_NAMES = (
    *("messages", "add_generation_prompt", "continue_final_message", "chat_template"),
    *("range", "dict", "namespace", "cycler", "joiner", *_FUNCTIONS),
)


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from .sandbox import compile_template

    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"it has more than {MAX_TEMPLATE_CHARACTERS} characters")
    return compile_template(source, _FUNCTIONS)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def fit(self, conversation: Conversation) -> tuple[Conversation, str]:
        """The conversation in a form that this template takes, and its prompt."""
        try:
            fitted = self._with_parts_it_reads(conversation)
            return fitted, self.render(fitted)
        except ValueError:
            if all("content" in message for message in conversation.messages):
                raise
        return self.fit(conversation.with_contents(lambda message: message.get("content", "")))

    def render(self, conversation: Conversation) -> str:
        """The prompt for the assistant's next turn, or for more of the last message."""
        if not conversation.continue_last:
            return self._run(conversation, add_generation_prompt=True)
        text = self._run(conversation.extended(f"{_END_MARK} "), add_generation_prompt=False)
        before, mark, after = text.rpartition(_END_MARK)
        if not mark:
            raise ValueError("continue_last cannot be used: the chat template leaves out the last message's end")
        return before if after.startswith(" ") else before.rstrip()  # a template that trims the mark trims the text

    @cached_property
    def frame(self) -> str:
        """All that the template writes up to the last message of a plain exchange."""
        return (
            self._exchange("system", "user", "assistant", "user")[0] or self._exchange("user", "assistant", "user")[0]
        )

    @cached_property
    def after_reply(self) -> str:
        return self._exchange("user", "assistant")[1]

    @cached_property
    def takes_system(self) -> bool:
        return _PROBE in self._try(Conversation([{"role": "system", "content": _PROBE}, _QUESTION], {}))

    @cached_property
    def call_form(self) -> CallForm | None:
        """How its model writes tool calls. None unless that is known, and it shows the model the tools."""
        if (form := form_of(self.source)) is None or form.tools_in_system:
            return form
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _END_MARK, "description": "text", "parameters": parameters}}
        return form if _END_MARK in self._try(Conversation([_QUESTION], {"tools": [tool]})) else None

    @property
    def writes_calls(self) -> bool:
        return "tool_calls" in self.source

    def _exchange(self, *roles: str) -> tuple[str, str]:
        """The text before and after the last message. Both are empty if the template refuses these roles."""
        messages = [{"role": role, "content": "text"} for role in roles[:-1]] + [{"role": roles[-1], "content": _PROBE}]
        before, found, after = self._try(Conversation(messages, {})).partition(_PROBE)
        return (before, after) if found else ("", "")

    def _with_parts_it_reads(self, conversation: Conversation) -> Conversation:
        """Joins lists of parts, for each role in which the template would print the list, drop it or fail."""

        def role_of(message: dict[str, Any]) -> str:
            return message["role"] if message["role"] in ROLES else ""

        def reads_parts(role: str) -> bool:
            parts = [{"type": "text", "text": _PROBE}]
            probe = conversation.with_contents(lambda message: parts if role_of(message) == role else "text")
            return _PROBE in self._try(replace(probe, continue_last=False))

        with_parts = {role_of(message) for message in conversation.messages if isinstance(message.get("content"), list)}
        joined = {role for role in with_parts if not reads_parts(role)}

        def content(message: dict[str, Any]) -> Any:
            given = message.get("content")
            is_joined = isinstance(given, list) and role_of(message) in joined
            return "".join(part["text"] for part in message["content"]) if is_joined else given

        return conversation.with_contents(content) if joined else conversation

    def _try(self, conversation: Conversation) -> str:
        try:
            return self._run(conversation, add_generation_prompt=False)
        except ValueError:
            return ""

    def _run(self, conversation: Conversation, *, add_generation_prompt: bool) -> str:
        from .sandbox import render

        variables = {"tools": None, "documents": None, **self._special_tokens, **conversation.arguments}
        variables |= {"messages": conversation.for_rendering(), "add_generation_prompt": add_generation_prompt}
        try:
            return render(_compile(self.source), variables, Budget(variables, len(conversation.messages)))
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template failed on these messages: {one_line(error)}") from None

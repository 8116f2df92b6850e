"""What a caller gives a chat template, checked and as plain data."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..tables.forms import CallForm
from .calls.writing import Call, write_calls

ROLES = ("system", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates disagree on the name

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # content is a string, a list of text parts, or absent
    arguments: dict[str, Any]  # the template's further variables
    continue_last: bool = False
    unwritten_form: CallForm | None = None  # of the calls, if the template does not write them itself

    @classmethod
    def checked(cls, messages: Any, arguments: Any, continue_last: bool, reserved: Collection[str]) -> "Conversation":
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
            kind = type(messages).__name__
            raise TypeError(f"messages must be a list of dicts with 'role' and 'content', not {kind}")
        if not messages:
            raise ValueError("messages must not be empty")
        try:
            messages, arguments = _plain([list(messages), {} if arguments is None else arguments], str)
        except RecursionError:
            raise ValueError("messages or template_args are nested too deeply") from None
        messages = [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        _check_arguments(arguments, reserved)
        if continue_last and messages[-1].get("content", []) == []:
            raise ValueError("continue_last needs a last message with content to continue")
        return cls(messages, arguments, continue_last)

    def for_rendering(self) -> list[Message]:
        """Calls join the content only now, so that their markers count as the template's own and not the caller's."""

        def written(message: Message) -> Message:
            if not (self.unwritten_form and "tool_calls" in message):
                return message
            text = write_calls(self.unwritten_form, [Call(**call["function"]) for call in message["tool_calls"]])
            return message | {"content": f"{text_of(message)}\n{text}".lstrip()}

        return list(map(written, self.messages))

    def with_contents(self, content_of: Callable[[Message], Any]) -> "Conversation":
        """With each message's content replaced, unless that gives None."""
        pairs = ((message, content_of(message)) for message in self.messages)
        return replace(self, messages=[old if new is None else old | {"content": new} for old, new in pairs])

    def with_strings(self, change: Callable[[str], str]) -> "Conversation":
        """With every string changed, at any depth and keys included."""
        return replace(self, messages=_plain(self.messages, change), arguments=_plain(self.arguments, change))

    def extended(self, text: str) -> "Conversation":
        """With more text at the end of the last message."""
        *earlier, last = self.messages
        content = last["content"]
        if isinstance(content, str):
            content += text
        else:
            content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + text}]
        return replace(self, messages=[*earlier, last | {"content": content}])


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _plain(value: Any, change: Callable[[str], str]) -> Any:
    """A copy made of dicts, lists and changed strings. API clients hand out dataclasses and pydantic models."""
    if isinstance(value, str):
        return change(str.__str__(value))  # the value of an enum, not its name
    if isinstance(value, Mapping):
        return {_plain(key, change): _plain(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), change)
    return _plain(value.model_dump(), change) if hasattr(value, "model_dump") else value


def _checked_message(given: Any, where: str) -> Message:
    """As in transformers, a key whose value is None counts as absent."""
    if not isinstance(given, dict):
        raise TypeError(f"{where} must be a dict with 'role' and 'content', not {type(given).__name__}")
    if "role" not in given:
        raise ValueError(f"{where} has no 'role'")
    if not isinstance(given["role"], str):
        raise TypeError(f"{where}['role'] must be a str, not {type(given['role']).__name__}")
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("tool_calls") in ([], ()):  # templates take the key alone for a call
        del message["tool_calls"]
    content = message.get("content", "")
    if isinstance(content, list | tuple):
        message["content"] = [_checked_part(part, f"{where}['content'][{n}]") for n, part in enumerate(content)]
    elif not isinstance(content, str):
        raise TypeError(f"{where}['content'] must be a str, a list of text parts or None, not {type(content).__name__}")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _checked_part(part: Any, where: str) -> dict[str, Any]:
    if not isinstance(part, dict):
        raise TypeError(f"{where} must be a dict with 'type' and 'text', not {type(part).__name__}")
    if part.get("type", "text") != "text":
        raise ValueError(
            f"{where} has the type {part['type']!r:.40}, but only 'text' parts are supported: "
            "images and audio are not read"
        )
    if not isinstance(part.get("text"), str):
        raise TypeError(f"{where}['text'] must be a str, not {type(part.get('text')).__name__}")
    return {"type": "text"} | part if "type" not in part else part


def _check_arguments(arguments: Any, reserved: Collection[str]) -> None:
    if not isinstance(arguments, dict):
        raise TypeError(f"template_args must be a dict, not {type(arguments).__name__}")
    for name in arguments:
        if not isinstance(name, str):
            raise TypeError(f"template_args must have strings as keys, not {type(name).__name__}")
        if name in reserved:
            raise ValueError(f"template_args cannot set {name!r}: the name is reserved")
    for name in ("tools", "documents"):
        items = arguments.get(name)
        if items is not None and not (isinstance(items, list | tuple) and all(isinstance(i, dict) for i in items)):
            raise TypeError(f"{name} must be a list of dicts")

"""The body of /v1/responses, and its items as a conversation."""

from typing import Any, Literal

from pydantic import Field

from ..runtime.text.tools import WHERE_POSSIBLE
from .fields import Body, ChatFields, Effort, Fields, Format, Items, Json, TopCount, with_known_role, with_one_system

LOGPROBS = "message.output_text.logprobs"


class Text(Fields):
    format: Format = Format()
    verbosity: Any = None  # which no open model is trained to follow


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Any = None  # the whole thought is given in any case
    generate_summary: Any = None


class ResponseBody(Body, ChatFields):
    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Any = None
    text: Text = Text()
    top_logprobs: TopCount = 0
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default=[])
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _append(messages, item, f"input[{index}]")
        return with_one_system(messages)

    def chat_options(self, messages: list[Json]) -> Json:
        """In this API, a tool that does not say otherwise is held to its schema where it can be."""
        options = super().chat_options(messages)
        if self.tools:
            options["tools"] = [t | {"strict": WHERE_POSSIBLE} if t.get("strict") is None else t for t in self.tools]
        match self.tool_choice:
            case {"type": "allowed_tools", "tools": tools}:
                allowed = {"mode": self.tool_choice.get("mode", "auto"), "tools": tools}
                options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        return options


def _append(messages: list[Json], item: Json, where: str) -> None:
    """One turn of the assistant's comes as several items: its thinking, its text, and each call."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match {"type": "message" if "role" in item else "item_reference"} | {
        name: value for name, value in item.items() if value is not None
    }:
        case {"type": "message", "content": content}:
            message = with_known_role({"role": item.get("role"), "content": _content(content, where)}, where)
            if last and message["role"] == "assistant" and last.keys() == {"role", "reasoning_content"}:
                last |= message
            elif last and message["role"] == "assistant" and "tool_calls" in last:  # text that followed a call
                last["content"] = _parts(last.get("content", [])) + _parts(message["content"])
            else:
                messages.append(message)
        case {"type": "reasoning", "content": list(parts)}:
            text = "".join(part["text"] for part in _content(parts, where))
            messages.append({"role": "assistant", "reasoning_content": text})
        case {"type": "reasoning"}:
            pass  # a summary is not what the model wrote
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            if last is None:
                messages.append({"role": "assistant"})
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output, where)})
        case {"type": "item_reference"}:
            raise ValueError(f"{where} refers to a stored item, but none is: send store: false, and whole items")
        case {"type": kind}:
            raise ValueError(f"{where} has the type {kind!r:.40}, which is not supported, or lacks one of its fields")


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _content(content: Any, where: str) -> Any:
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case _:
                kind = part.get("type") if isinstance(part, dict) else part
                raise ValueError(f"{where} has a part of the type {kind!r:.40}, but only text is supported")
    return parts

"""The body of Anthropic's /v1/messages, and its blocks as a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from .fields import Effort, Fields, Items, Json, Sampling, TemplateFields, budget_of, offered, with_one_system


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "disabled"
    budget_tokens: Any = None
    display: Any = None  # the whole thought is given in any case


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessageBody(Sampling, TemplateFields):
    messages: Items[Json]
    system: str | Items[Json] = ""
    max_tokens: Any = None
    stop: Any = Field(default=None, alias="stop_sequences")
    tools: Items[Json] | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    # These change no result.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    def conversation(self) -> list[Json]:
        messages = [{"role": "system", "content": _text(self.system, "system", "\n\n")}] if self.system else []
        for index, message in enumerate(self.messages):
            for turn in _turns(message, f"messages[{index}]"):
                _append(messages, turn)
        return with_one_system(messages)

    def chat_options(self, messages: list[Json]) -> Json:
        """A last message of the assistant's is the start of the reply."""
        choice, form = self.tool_choice, self.output_config.format
        named = {"type": "function", "function": {"name": choice.name}}
        options = offered([_function(tool) for tool in self.tools or ()], messages) | self._budget()
        options["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        last = messages[-1] if messages else {}
        options["continue_last"] = last.get("role") == "assistant" and "tool_calls" not in last
        thinks = {"enable_thinking": True} if self.thinking and self.thinking.type == "adaptive" else {}
        return options | {"template_args": thinks | (self.template_args or {}), "schema": form and form.json_schema}

    def _budget(self) -> Json:
        """As in Anthropic's API, there is no thought unless one is asked for."""
        effort, thinking = self.output_config.effort, self.thinking
        if self.thinking_budget is not None:
            return {"thinking_budget": self.thinking_budget}
        if thinking is None or thinking.type in ("disabled", "between_tools"):
            return budget_of("none" if thinking else effort or "none")
        return budget_of(effort) if thinking.budget_tokens is None else {"thinking_budget": thinking.budget_tokens}


def _function(tool: Json) -> Json:
    if (kind := tool.get("type") or "custom") != "custom":
        raise ValueError(f"tools has the type {kind!r:.40}, but only tools with an input_schema are supported")
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function | {"strict": tool.get("strict")}}


def _turns(message: Json, where: str) -> Iterator[Json]:
    """One for each block."""
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise ValueError(f"{where} must have the role user or assistant, not {role!r:.40}")
    for block in content if isinstance(content, list) else [{"type": "text", "text": _text(content, where)}]:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                yield {"role": role, "reasoning_content": thought}
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                yield {"role": role, "tool_calls": [call]}
            case {"type": "tool_result", "tool_use_id": call_id}:
                result = "Error: " * bool(block.get("is_error")) + _text(block.get("content") or "", where)
                yield {"role": "tool", "tool_call_id": call_id, "content": result}
            case _:
                yield {"role": role, "content": _text([block], where)}


def _append(messages: list[Json], turn: Json) -> None:
    """Turns of one role are one message. The assistant's text may have been split by its calls."""
    if not messages or turn["role"] == "tool" or messages[-1]["role"] != turn["role"]:
        messages.append(turn)
        return
    last, joint = messages[-1], "" if turn["role"] == "assistant" else "\n\n"
    if "tool_calls" in turn:
        last.setdefault("tool_calls", []).extend(turn["tool_calls"])
    for name in turn.keys() & {"content", "reasoning_content"}:
        last[name] = last[name] + joint + turn[name] if name in last else turn[name]


def _text(content: Any, where: str, joint: str = "\n") -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                kind = block.get("type") if isinstance(block, dict) else block
                raise ValueError(
                    f"{where} has a block of the type {kind!r:.40}, which is not supported or lacks a field"
                )
    return joint.join(texts)

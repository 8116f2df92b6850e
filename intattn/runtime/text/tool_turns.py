"""Putting tools, earlier calls and their results into a conversation, in a way that its template takes."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..tables.forms import CallForm
from .calls.arguments import read_object
from .calls.writing import Call, call_id, write_calls
from .conversation import Conversation, Message, text_of
from .tools import WHERE_POSSIBLE, Toolset

_BUILT_IN_PROMPT = """\
You can call these tools:
{tools}

To call one, write its name and its arguments like this, and then wait for its response:
{example}
If no tool is needed, {answer}"""
# After a result in tags, or with no such line, small models call the same tool again.
_RESULT, _AFTER_RESULTS = "The tool's response:\n", "\n\nIf that is enough, {answer}"
_UNSTATED = {"description": "", "parameters": {"type": "object", "properties": {}, "required": []}}


def for_template(tools: Toolset, given: Conversation, form: CallForm, writes_calls: bool) -> Iterator[Conversation]:
    """For a template that takes tools: as they were given, and then with what some templates cannot do without."""
    messages = [_with_calls(message, index, form) for index, message in enumerate(given.messages)]
    if tools.schema:
        request = f"\n\nWhen you need no more tools, {_how_to_answer(tools)}"
        messages[0]["content"] = text_of(messages[0]) + request
    given = replace(given, unwritten_form=None if writes_calls else form)
    yield _offering(given, messages, _described(tools), form)
    filled = [function | {k: v for k, v in _UNSTATED.items() if k not in function} for function in _described(tools)]
    yield _offering(given, messages if form.joiner else _one_call_a_turn(messages), filled, form)


def as_plain_turns(tools: Toolset, conversation: Conversation, form: CallForm, takes_system: bool) -> Conversation:
    """For any other template: the tools, the calls and their results become text of the usual roles."""
    turns: list[Message] = []
    follows_result, answer = False, _how_to_answer(tools)
    ends_by_calling = tools.is_required and len(tools.allowed) > 1  # as where an agent's answer is a tool too
    after_results = _AFTER_RESULTS.format(
        answer="call the tool that takes the final answer." if ends_by_calling else answer
    )
    for index, message in enumerate(conversation.messages):
        role, text = message["role"], text_of(message)
        if calls := [Call(**call["function"]) for call in _earlier_calls(message, index)]:
            text = f"{text}\n{write_calls(form, calls)}".lstrip()
        if role == "tool":
            more_follows = any(m["role"] in ("tool", "user") for m in conversation.messages[index + 1 : index + 2])
            role, text = "user", _RESULT + text + ("" if more_follows else after_results)
        if follows_result and role == "user":  # many templates insist that roles alternate
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append({k: v for k, v in message.items() if k != "tool_calls"} | {"role": role, "content": text})
        follows_result = message["role"] == "tool"
    if tools.functions:
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in _described(tools))
        example = write_calls(form, [Call("tool_name", {"argument": "value"})])
        prompt, first = _BUILT_IN_PROMPT.format(tools=listed, example=example, answer=answer), turns[0]
        if first["role"] == "system":
            first["content"] += f"\n\n{prompt}"
        elif takes_system:
            turns.insert(0, {"role": "system", "content": prompt})
        else:
            first["content"] = f"{prompt}\n\n{first['content']}"
    return replace(conversation, messages=turns)


def _how_to_answer(tools: Toolset) -> str:
    if tools.schema is None:
        return "answer in plain text."
    return f"answer with JSON alone, which follows this schema: {tools.schema}"


def _described(tools: Toolset) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in function.items() if (key, value) != ("strict", WHERE_POSSIBLE)}
        for function in tools.functions.values()
    ]


def _offering(given: Conversation, messages: list[Message], functions: list[Any], form: CallForm) -> Conversation:
    if form.tools_in_system and functions:
        system, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
        return replace(given, messages=[system | {"tools": json.dumps(functions, ensure_ascii=False)}, *rest])
    offered = [{"type": "function", "function": function} for function in functions]
    return replace(given, messages=messages, arguments=given.arguments | {"tools": offered or None})


def _with_calls(given: Message, index: int, form: CallForm) -> Message:
    """Templates expect arguments as objects, where API clients send their JSON."""
    message = {key: value for key, value in given.items() if key != "tool_calls"}
    if calls := _earlier_calls(given, index):
        message["tool_calls"] = calls
    if message["role"] == "tool":
        message["role"] = form.result_role
    for holder, key in ((message, "tool_call_id"), *((call, "id") for call in calls)) if form.short_ids else ():
        if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", str(holder[key])):
            holder[key] = call_id(str(holder[key]))
    return message


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each is followed by its result, if that is there."""
    turns: list[Message] = []
    waiting: list[Message] = []  # a turn for each call that has had no result yet
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            own = message.get("tool_call_id")
            turns += waiting.pop(ids.index(own) if own in ids else 0), message
        else:
            turns += waiting
            waiting = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
            turns += [] if waiting else [message]
    return turns + waiting


def _earlier_calls(message: Message, index: int) -> list[dict[str, Any]]:
    given, where = message.get("tool_calls", []), f"messages[{index}]['tool_calls']"
    calls = []
    for call in given if isinstance(given, list | tuple) else [given]:
        match call:
            case {"function": {"name": str(name)} as function}:
                calls.append({**call, "function": {"name": name, "arguments": _as_object(function.get("arguments"))}})
            case _:
                raise ValueError(f"{where} must be a list of dicts, each with a 'function' that has a 'name'")
    return calls


def _as_object(arguments: Any) -> dict[str, Any]:
    """Broken ones are shown as they are, so that the conversation can go on."""
    if arguments is None or isinstance(arguments, dict):
        return arguments or {}
    found = read_object(arguments) if isinstance(arguments, str) else None
    return {"arguments": arguments} if found is None else found

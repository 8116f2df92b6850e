"""The tools that a chat offers: checked, and put into the conversation in a way that its template takes."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from blake3 import blake3

from ...files import json_object
from .call_forms import MISTRAL, TAGGED, Call, CallForm, call_grammar
from .conversation import Conversation, Message
from .schemas import checked_constraint, exact_schema, schema_rule, schema_text

MAX_TOOLS = 256

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_PLAIN_KEYS = {"type", "title", "description", "properties", "required"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_BUILT_IN_PROMPT = """\
You can call these tools:
{tools}

To call one, write its name and its arguments like this, and then wait for its response:
{example}
If no tool is needed, answer in plain text."""
# After a result in tags, or with no such line, small models call the same tool again.
_RESULT, _AFTER_RESULTS = "The tool's response:\n", "\n\nIf that is enough, answer in plain text."


def call_id(source: str) -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return blake3(source.encode(errors="replace")).hexdigest()[:9]


@dataclass(frozen=True)
class Toolset:
    functions: dict[str, dict[str, Any]]  # those offered, by name
    required: tuple[str, ...]  # the reply must call one of these, if there are any
    several: bool  # it may make more than one call

    @classmethod
    def checked(cls, tools: Any, choice: Any, parallel: Any) -> "Toolset | None":
        if not isinstance(tools, list | tuple | None):
            raise TypeError(f"tools must be a list of dicts, not {type(tools).__name__}")
        if not isinstance(parallel, bool):
            raise TypeError(f"parallel_tool_calls must be True or False, not {type(parallel).__name__}")
        if tools and len(tools) > MAX_TOOLS:
            raise ValueError(f"tools holds {len(tools)} tools, past the limit of {MAX_TOOLS}")
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(tools or ()):
            function = _checked_function(tool, f"tools[{index}]")
            if functions.setdefault(function["name"], function) is not function:
                raise ValueError(f"tools has the name {function['name']!r} twice")
        if choice in ("auto", "none"):
            return None if tools is None else cls(functions if choice == "auto" else {}, (), parallel)
        if not functions:
            raise ValueError(f"tool_choice {choice!r:.60} needs tools")
        if choice == "required":
            return cls(functions, tuple(functions), parallel)
        match choice:
            case str(name) | {"type": "function", "function": {"name": str(name)}} if name in functions:
                return cls(functions, (name,), False)
        raise ValueError(f"tool_choice must be 'auto', 'none', 'required' or one of the tools, not {choice!r:.80}")

    @property
    def is_free(self) -> bool:
        """Whether a reply needs no grammar on their account."""
        return self.several and not self.required and not any(f.get("strict") for f in self.functions.values())

    def grammar(
        self, form: CallForm, special_token: Callable[[str], int | None], schema: str | None, bare_calls: bool
    ) -> str:
        """For a reply that is calls or, unless one is required, an answer under that schema."""
        text = call_grammar(
            form,
            {name: self._argument_rule(name) for name in self.required or self.functions},
            special_token,
            several=self.several,
            optional=not self.required,
            answer_rule=schema_rule(schema) if schema else None,
            bare_calls=bare_calls,
        )
        return checked_constraint(text, "the grammar of the tools")

    def for_template(self, conversation: Conversation, form: CallForm) -> Conversation:
        """For a template that takes tools. It expects arguments as objects, where API clients send their JSON."""
        messages = []
        for index, given in enumerate(conversation.messages):
            message = {key: value for key, value in given.items() if key != "tool_calls"}
            if calls := _earlier_calls(given, index):
                message["tool_calls"] = calls
            if form.opening == MISTRAL.opening:
                for holder, key in ((message, "tool_call_id"), *((call, "id") for call in calls)):
                    if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", str(holder[key])):
                        holder[key] = call_id(str(holder[key]))
            messages.append(message)
        offered = [{"type": "function", "function": function} for function in self.functions.values()]
        return replace(conversation, messages=messages, arguments=conversation.arguments | {"tools": offered or None})

    def as_plain_turns(self, conversation: Conversation, takes_system: bool) -> Conversation:
        """For any other template: the tools, the calls and their results become text of the usual roles."""
        turns: list[Message] = []
        follows_result = False
        for index, message in enumerate(conversation.messages):
            role, text = message["role"], _text_of(message)
            if calls := [Call(**call["function"]) for call in _earlier_calls(message, index)]:
                text = f"{text}\n{TAGGED.write(calls)}".lstrip()
            if role == "tool":
                more_follows = any(m["role"] in ("tool", "user") for m in conversation.messages[index + 1 : index + 2])
                role, text = "user", _RESULT + text + ("" if more_follows else _AFTER_RESULTS)
            if follows_result and role == "user":  # many templates insist that roles alternate
                turns[-1]["content"] += f"\n{text}"
            else:
                turns.append({k: v for k, v in message.items() if k != "tool_calls"} | {"role": role, "content": text})
            follows_result = message["role"] == "tool"
        if self.functions:
            listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in self.functions.values())
            example = TAGGED.write([Call("tool_name", {"argument": "value"})])
            prompt, first = _BUILT_IN_PROMPT.format(tools=listed, example=example), turns[0]
            if first["role"] == "system":
                first["content"] += f"\n\n{prompt}"
            elif takes_system:
                turns.insert(0, {"role": "system", "content": prompt})
            else:
                first["content"] = f"{prompt}\n\n{first['content']}"
        return replace(conversation, messages=turns)

    def _argument_rule(self, name: str) -> str:
        function, label = self.functions[name], f"the parameters of tool {name!r}"
        if not (self.required or function.get("strict")):
            return schema_rule('{"type": "object"}')
        schema = function.get("parameters", {})
        if schema.get("type", "object") != "object":
            raise ValueError(f"{label} must have the type 'object'")
        if schema.keys() <= _PLAIN_KEYS and not (schema.get("properties") or schema.get("required")):
            schema = _NO_ARGUMENTS
        text = schema_text(schema if "$ref" in schema else {"type": "object"} | schema, label)
        return schema_rule(exact_schema(text, label), label)


def _checked_function(tool: Any, where: str) -> dict[str, Any]:
    """From OpenAI's form, or from the function alone."""
    if not isinstance(tool, Mapping):
        raise TypeError(f"{where} must be a dict, not {type(tool).__name__}")
    if tool.get("type", "function") != "function":
        raise ValueError(f"{where} has the type {tool['type']!r:.40}, but only 'function' tools are supported")
    given = tool.get("function", tool)
    if not isinstance(given, Mapping) or not (isinstance(given.get("name"), str) and _NAME.fullmatch(given["name"])):
        raise ValueError(f"{where} needs a name of up to 128 letters, digits, '_', '.' or '-'")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    if "parameters" in function:
        function["parameters"] = json.loads(schema_text(function["parameters"], f"the parameters of {where}"))
    return json.loads(schema_text(function, where))


def _earlier_calls(message: Message, index: int) -> list[dict[str, Any]]:
    given, where = message.get("tool_calls", []), f"messages[{index}]['tool_calls']"
    calls = []
    for call in given if isinstance(given, list | tuple) else [given]:
        match call:
            case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
                if isinstance(arguments, str):
                    arguments = json_object(arguments or "{}", f"the arguments in {where}")
                calls.append({**call, "function": {"name": name, "arguments": arguments}})
            case _:
                raise ValueError(
                    f"{where} must be a list of dicts, each with a 'function' that has 'name' and 'arguments'"
                )
    return calls


def _text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)

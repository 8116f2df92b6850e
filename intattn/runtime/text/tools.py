"""The tools that a chat offers, checked, and the grammar that holds their calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..tables.forms import JSON, CallForm
from .calls.argument_rules import argument_types
from .calls.grammar import CallGrammar, Rules, lark
from .calls.reading import Calling
from .schemas.loosening import first_enforceable
from .schemas.rules import checked_constraint, schema_text

MAX_TOOLS = 256
WHERE_POSSIBLE = "auto"  # as a tool's "strict"

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_PLAIN_KEYS = {"type", "title", "description", "properties", "required"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Toolset:
    functions: dict[str, dict[str, Any]]  # those offered, by name
    allowed: tuple[str, ...]  # those that the reply may call
    is_required: bool  # it must call one
    several: bool  # it may make more than one call
    schema: str | None  # of the answer

    @classmethod
    def checked(cls, tools: Any, choice: Any, parallel: Any, schema: Any = None) -> "Toolset | None":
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
        if choice in ("auto", "none") and (choice == "none" or not functions):
            return None if tools is None else cls({}, (), False, parallel, None)
        if not functions:
            raise ValueError(f"tool_choice {choice!r:.60} needs tools")
        match choice:
            case "auto" | "required":
                mode, names = choice, list(functions)
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                names = list(map(_chosen_name, listed))
            case _:
                mode, names, parallel = "required", [_chosen_name(choice)], False
        if not names or not functions.keys() >= set(names):
            raise ValueError(f"tool_choice must be 'auto', 'none', 'required' or among the tools, not {choice!r:.80}")
        answer = None if schema is None or mode == "required" else schema_text(schema)
        return cls(functions, tuple(dict.fromkeys(names)), mode == "required", parallel, answer)

    @property
    def is_free(self) -> bool:
        """Whether a reply needs no grammar on their account."""
        is_narrowed = self.is_required or self.schema is not None or len(self.allowed) < len(self.functions)
        return self.several and not is_narrowed and not any(f.get("strict") for f in self.functions.values())

    def calling(self, form: CallForm, may_think: bool) -> Calling:
        """Small models often leave out the opening. No grammar could tell such a call from an answer under a schema."""
        types = {name: argument_types(self.functions[name].get("parameters", {})) for name in self.allowed}
        can_hold_bare = self.schema is None and not may_think and form.syntax is JSON and form.head.startswith("{")
        return Calling(form, types, self.is_free or can_hold_bare, not self.is_free, self.schema is not None)

    def grammar(self, writer: CallGrammar, answer: str | None, check: Callable[[str, str], object]) -> str:
        """For a reply that is calls or, unless one is required, an answer under that schema, which is exact.

        `check` takes a grammar and what to call it, and raises ValueError if it cannot be enforced.
        """

        def rules_of(number: int, label: str, schema: str) -> Rules:
            rules = writer.arguments(number, schema, label)
            check(checked_constraint(lark({"start": next(iter(rules))} | rules), label), label)
            return rules

        arguments = []
        for number, name in enumerate(self.allowed):
            label, strict = f"the parameters of tool {name!r}", self.functions[name].get("strict")
            schema = self._parameters(name, label) if self.is_required or strict else '{"type":"object"}'
            is_strict = bool(strict) and strict != WHERE_POSSIBLE
            arguments.append(first_enforceable(schema, label, is_strict, partial(rules_of, number, label), "object"))
        text = writer.reply(arguments, several=self.several, optional=not self.is_required, answer=answer)
        return checked_constraint(text, "the grammar of the tools")

    def _parameters(self, name: str, label: str) -> str:
        schema = self.functions[name].get("parameters", {})
        if schema.get("type", "object") != "object":
            raise ValueError(f"{label} must have the type 'object'")
        if schema.keys() <= _PLAIN_KEYS and not (schema.get("properties") or schema.get("required")):
            schema = _NO_ARGUMENTS
        return schema_text(schema if "$ref" in schema else {"type": "object"} | schema, label)


def _chosen_name(choice: Any) -> str:
    match choice:
        case (
            str(name) | {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}
        ):
            return name
    return ""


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

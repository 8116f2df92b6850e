"""For a schema that is not strict: ever looser ones, of which the first that can be enforced is."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from ....files import json_object
from .formats import LACKING, PATTERNS
from .mending import exact_schema
from .numbers import BOUNDS, number_fault
from .rules import numbers_of, schema_text
from .walking import Schema, listed, mapping, subschemas, target_of, values_in

T = TypeVar("T")

SHAPE_KEYS = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "anyOf", "$ref"}
SHAPE_KEYS |= {"$defs", "definitions", "const", "enum"}
VALUE_KEYS = {"minItems", "maxItems", "minLength", "maxLength", "pattern", "format", "multipleOf", *BOUNDS}
_RARE_KEYS = {"allOf", "patternProperties"}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bBZ]")
_EXACT_INTEGERS = 2**53


def first_enforceable(text: str, name: str, is_strict: bool, use: Callable[[str], T], kind: str = "") -> T:
    """`use` raises ValueError for a schema that it cannot enforce. `kind` is a type that it must keep to the last."""
    for looser in () if is_strict else candidates(text, kind):
        with suppress(ValueError):
            return use(looser)
    return use(exact_schema(text, name))


def candidates(text: str, kind: str = "") -> Iterator[str]:
    """Each is exact. The last allows any value, or any object."""
    for kept in (None, SHAPE_KEYS | VALUE_KEYS | _RARE_KEYS, SHAPE_KEYS | VALUE_KEYS, SHAPE_KEYS):
        with suppress(ValueError):
            yield exact_schema(text if kept is None else _keeping(text, kept))
    yield schema_text({"type": "object"} if "object" in (kind, json_object(text, "schema").get("type")) else {})


def _keeping(text: str, kept: set[str]) -> str:
    schema = json_object(text, "schema")
    for node in subschemas(schema):
        _drop_numbers(node)
    schema = json_object(exact_schema(schema_text(schema)), "schema")  # which needs keys that are then dropped
    for node in subschemas(schema):
        if "oneOf" in node:
            node.setdefault("anyOf", node["oneOf"])
        if "allOf" not in kept and len(listed(node, "allOf")) == 1:
            node.setdefault("anyOf", node["allOf"])
        if "patternProperties" not in kept and node.get("patternProperties"):
            node["additionalProperties"] = {"anyOf": list(mapping(node, "patternProperties").values())}
        unfit = {
            "format": str(node.get("format")) not in {*PATTERNS, *LACKING},
            "pattern": bool(_LOOKS_AROUND.search(str(node.get("pattern")))),
            "$ref": target_of(node.get("$ref"), schema) is None,
        }
        for key in [key for key in node if key not in kept or unfit.get(key)]:
            del node[key]
    return schema_text(schema)


def _drop_numbers(node: Schema) -> None:
    """A bound that is too wide moves in, and any other number that llguidance would get wrong goes."""
    for key in BOUNDS.keys() & node.keys():
        if isinstance(node[key], int | float) and abs(node[key]) >= _EXACT_INTEGERS:
            is_wide = node.pop(key) * BOUNDS[key] < 0
            node.update({key: (1 - _EXACT_INTEGERS) * BOUNDS[key]} if is_wide else {})
    for key in ("const", "enum", "multipleOf"):
        part = {key: node.get(key)}
        is_large = any(isinstance(value, int) and abs(value) > _EXACT_INTEGERS for value in values_in(part))
        if is_large or number_fault(part, numbers_of(part), True):
            del node[key]

"""A schema as one line of text, checked for what llguidance would apply only in part, and as a grammar rule."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ....files import json_object
from ....quoting import one_line
from ...tables.limits import MAX_CONSTRAINT_CHARACTERS
from .numbers import is_fatal
from .walking import nodes_of, subschemas, values_in

# With flexible white space, small models pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NUMBER_KEYS = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OPEN_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_JSON_RULE = re.compile(r"%json\s*(?=\{)")
_COMBINING_KEYS = {"$ref", "anyOf", "allOf"}


class TooLargeError(ValueError):
    """A constraint is past its limit of size."""


def checked_constraint(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise TooLargeError(f"{name} has {len(text)} characters, past the limit of {MAX_CONSTRAINT_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    return text


def schema_text(schema: Any, name: str = "schema") -> str:
    """From a dict, its JSON, or a class with `model_json_schema`. Keys keep their order, which is the reply's."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        schema = json_object(checked_constraint(schema, name), name)
    if not isinstance(schema, dict):
        raise TypeError(f"{name} must be a dict or a class with model_json_schema, not {type(schema).__name__}")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON data: {one_line(error)}") from None
    return checked_constraint(text, name)


def has_fatal_number(grammar: str) -> bool:
    """Whether a schema in a Lark grammar would crash llguidance, or never compile."""
    for *_, schema in json_rules(grammar):
        nodes = nodes_of(schema)
        has_any = has_integers(nodes)
        if any(is_fatal(value, has_any) for node in nodes for value in numbers_of(node)):
            return True
    return False


def json_rules(grammar: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each schema with its start and end. The first that is not JSON is llguidance's to refuse."""
    decoder, end = json.JSONDecoder(), 0
    while found := _JSON_RULE.search(grammar, end):
        try:
            schema, end = decoder.raw_decode(grammar, found.end())
        except (RecursionError, ValueError):
            return
        yield found.end(), end, schema


def schema_rule(text: str, name: str = "schema") -> str:
    """The right side of a Lark rule for the texts that a schema allows."""
    schema = json_object(text, name)
    nodes = nodes_of(schema)
    for node in nodes:
        if cause := _half_applied(node):
            raise ValueError(f"{name} cannot be enforced: {cause}")
    if not any(map(_intersects, nodes)):
        _close(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT}, ensure_ascii=False)


def numbers_of(node: dict[str, Any]) -> Iterator[Any]:
    """All that its const and enum hold."""
    return values_in([node.get("const"), node.get("enum")])


def has_integers(nodes: list[dict[str, Any]]) -> bool:
    """Anywhere, since allOf and $ref bring distant parts together."""
    return any("integer" in values_in(node["type"]) for node in nodes if isinstance(node.get("type"), str | list))


def _half_applied(node: dict[str, Any]) -> str | None:
    """What llguidance takes without a word, and does not hold a reply to."""
    if "x-guidance" in node:
        return "x-guidance is not supported"
    least = node.get("minProperties")
    if isinstance(least, int | float) and least > 1:
        return "minProperties above 1 is not supported, since a key could repeat"
    for key in _NUMBER_KEYS:
        if any(isinstance(value, int) and abs(value) > 2**53 for value in values_in(node.get(key))):
            return f"{key} holds an integer past 2^53, which would be rounded"
    return None


def _intersects(node: dict[str, Any]) -> bool:
    """Whether two schemas may describe one object, so that closing one would shut out the other's properties."""
    combining = node.keys() & _COMBINING_KEYS
    beside = len(combining) > 1 or (combining and node.keys() & {"properties", "required", "items", *_OPEN_KEYS})
    return bool(beside) or "oneOf" in node or (isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1)


def _close(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, unless it asks for them. Else small models invent keys."""
    for node in subschemas(schema):
        listed, required = node.get("properties"), node.get("required", [])
        lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(n) in listed for n in required)
        if listed and lists_all and not node.keys() & _OPEN_KEYS:
            node["additionalProperties"] = False

"""JSON schemas: as one line of text, checked for what llguidance would apply only in part, and as a grammar rule."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...files import json_object
from ...quoting import one_line
from ..tables.limits import MAX_CONSTRAINT_CHARACTERS
from .schema_numbers import is_fatal, number_fault, tighter_bounds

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


def exact_schema(text: str, name: str = "schema") -> str:
    """The schema for a new request: its numbers are checked, and bounds that would leak are moved inwards.

    A receipt names the result, and is checked without this, so that the masks of any schema stay what they were.
    """
    schema = json_object(text, name)
    nodes, is_changed = _nodes(schema), False
    has_integers = _has_integers(nodes)
    for node in nodes:
        if cause := number_fault(node, _constants(node), has_integers):
            raise ValueError(f"{name} cannot be enforced: {cause}")
    for node in _subschemas(schema):
        bounds = tighter_bounds(node)
        node.update(bounds)
        is_changed |= bool(bounds)
    return schema_text(schema, name) if is_changed else text


def exact_grammar(text: str) -> str:
    """As `exact_schema`, for each schema in a Lark grammar."""
    pieces: list[str] = []
    done = 0
    for start, end, schema in _json_rules(text):
        own = schema_text(schema, "grammar")
        if (exact := exact_schema(own, "grammar")) != own:
            pieces += text[done:start], exact
            done = end
    return checked_constraint("".join(pieces) + text[done:], "grammar")


def has_fatal_number(grammar: str) -> bool:
    """Whether a schema in a Lark grammar would crash llguidance, or never compile."""
    for *_, schema in _json_rules(grammar):
        nodes = _nodes(schema)
        has_integers = _has_integers(nodes)
        if any(is_fatal(value, has_integers) for node in nodes for value in _constants(node)):
            return True
    return False


def _json_rules(grammar: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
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
    nodes = _nodes(schema)
    for node in nodes:
        if cause := _half_applied(node):
            raise ValueError(f"{name} cannot be enforced: {cause}")
    if not any(map(_intersects, nodes)):
        _close(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT}, ensure_ascii=False)


def _values(value: Any) -> Iterator[Any]:
    """It and all within it, since a $ref may lead anywhere."""
    unseen = [value]
    while unseen:
        yield (value := unseen.pop())
        unseen += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _nodes(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [value for value in _values(schema) if isinstance(value, dict)]


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """It and those under its keywords. These may be changed, unlike an object in a const."""
    unseen: list[Any] = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        if not isinstance(node, dict):
            continue
        yield node
        unseen += (node.get(key) for key in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            unseen += node[key].values() if isinstance(node.get(key), dict) else ()


def _constants(node: dict[str, Any]) -> Iterator[Any]:
    return _values([node.get("const"), node.get("enum")])


def _has_integers(nodes: list[dict[str, Any]]) -> bool:
    """Anywhere, since allOf and $ref bring distant parts together."""
    return any("integer" in _values(node["type"]) for node in nodes if isinstance(node.get("type"), str | list))


def _half_applied(node: dict[str, Any]) -> str | None:
    """What llguidance takes without a word, and does not hold a reply to."""
    if "x-guidance" in node:
        return "x-guidance is not supported"
    least = node.get("minProperties")
    if isinstance(least, int | float) and least > 1:
        return "minProperties above 1 is not supported, since a key could repeat"
    for key in _NUMBER_KEYS:
        if any(isinstance(value, int) and abs(value) > 2**53 for value in _values(node.get(key))):
            return f"{key} holds an integer past 2^53, which would be rounded"
    return None


def _intersects(node: dict[str, Any]) -> bool:
    """Whether two schemas may describe one object, so that closing one would shut out the other's properties."""
    combining = node.keys() & _COMBINING_KEYS
    beside = len(combining) > 1 or (combining and node.keys() & {"properties", "required", "items", *_OPEN_KEYS})
    return bool(beside) or "oneOf" in node or (isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1)


def _close(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, unless it asks for them. Else small models invent keys."""
    for node in _subschemas(schema):
        listed, required = node.get("properties"), node.get("required", [])
        lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(n) in listed for n in required)
        if listed and lists_all and not node.keys() & _OPEN_KEYS:
            node["additionalProperties"] = False

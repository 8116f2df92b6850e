"""Finding the parts of a schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ONE_OR_LIST = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def values_in(value: Any) -> Iterator[Any]:
    """It and all within it, since a $ref may lead anywhere."""
    unseen = [value]
    while unseen:
        yield (value := unseen.pop())
        unseen += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def nodes_of(schema: Schema) -> list[Schema]:
    return [value for value in values_in(schema) if isinstance(value, dict)]


def subschemas(schema: Schema) -> Iterator[Schema]:
    """It and those under its keywords. These may be changed on the way, unlike an object in a const."""
    unseen: list[Any] = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        if not isinstance(node, dict):
            continue
        yield node
        unseen += map(node.get, _ONE_OR_LIST)
        for key in _BY_NAME:
            unseen += mapping(node, key).values()


def mapping(node: Schema, key: str) -> Schema:
    """Empty if the keyword is absent or malformed."""
    return node[key] if isinstance(node.get(key), dict) else {}


def listed(node: Schema, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def target_of(reference: Any, root: Schema) -> Any:
    """None unless it points into the schema itself."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        steps = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    return node


def alternatives(node: Any, root: Schema) -> Iterator[Schema]:
    """It, and all that its references, unions and intersections lead to."""
    unseen, seen = [node], set()
    while unseen:
        if isinstance(node := unseen.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            unseen.append(target_of(node.get("$ref"), root))
            unseen += (branch for key in ("anyOf", "oneOf", "allOf") for branch in listed(node, key))


def constants_of(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else listed(node, "enum")


def types_of(node: Schema) -> list[Any]:
    return [node["type"]] if isinstance(node.get("type"), str) else listed(node, "type")

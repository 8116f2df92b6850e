"""The schema for a new request. A receipt names the result, and is checked without this, so that no mask changes."""

from itertools import groupby

from ....files import json_object
from .formats import LACKING, PATTERNS, TOO_LAX
from .numbers import number_fault, tighter_bounds
from .rules import TooLargeError, checked_constraint, has_integers, json_rules, numbers_of, schema_text
from .walking import Schema, constants_of, listed, mapping, nodes_of, subschemas, target_of

# llguidance takes seconds to compile more of either, and cannot follow more optional properties.
MAX_OPTIONAL_IN_A_ROW = 500
MAX_PATTERN_PROPERTIES = 64
_SAYING_NOTHING: Schema = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "deprecated": [True, False],
}


def exact_schema(text: str, name: str = "schema") -> str:
    """Allows no text that the given one forbids. Raises ValueError where that cannot be had."""
    schema = json_object(text, name)
    nodes = nodes_of(schema)
    has_any = has_integers(nodes)
    for node in nodes:
        if cause := number_fault(node, numbers_of(node), has_any):
            raise ValueError(f"{name} cannot be enforced: {cause}")
    for node in subschemas(schema):
        _check_counts(node, name)
        for key in _SAYING_NOTHING.keys() & node.keys():
            if node[key] in _SAYING_NOTHING[key]:
                del node[key]
        _mend_names(node, schema)
        _mend_union(node, schema)
        _mend_format(node)
        node.update(tighter_bounds(node))
    return schema_text(schema, name)


def exact_grammar(text: str) -> str:
    """As `exact_schema`, for each schema in a Lark grammar."""
    pieces: list[str] = []
    done = 0
    for start, end, schema in json_rules(text):
        own = schema_text(schema, "grammar")
        if (exact := exact_schema(own, "grammar")) != own:
            pieces += text[done:start], exact
            done = end
    return checked_constraint("".join(pieces) + text[done:], "grammar")


def _check_counts(node: Schema, name: str) -> None:
    required = set(map(str, listed(node, "required")))
    runs = groupby(mapping(node, "properties"), required.__contains__)
    optional = max((len(list(run)) for is_required, run in runs if not is_required), default=0)
    for count, limit, what in (
        (optional, MAX_OPTIONAL_IN_A_ROW, "optional properties in a row"),
        (len(mapping(node, "patternProperties")), MAX_PATTERN_PROPERTIES, "patternProperties in one object"),
    ):
        if count > limit:
            raise TooLargeError(f"{name} has {count} {what}, past the limit of {limit}")


def _resolved(node: object, root: Schema) -> Schema:
    found = target_of(node["$ref"], root) if isinstance(node, dict) and "$ref" in node else node
    return found if isinstance(found, dict) else {}


def _mend_names(node: Schema, root: Schema) -> None:
    """Keys that come from an enum, as in pydantic's dict[Enum, ...], become optional properties."""
    rule = _resolved(node.get("propertyNames"), root)
    is_plain = rule.keys() <= {"enum", "const", "type", "title", "description"}
    names = constants_of(rule) if is_plain and not node.keys() & {"properties", "patternProperties"} else []
    if names and all(isinstance(name, str) for name in names):
        del node["propertyNames"]
        node["properties"] = dict.fromkeys(names, node.get("additionalProperties", True))
        node["additionalProperties"] = False


def _mend_union(node: Schema, root: Schema) -> None:
    """Once each branch of a tagged union must have its tag, no text fits two."""
    tag, given = mapping(node, "discriminator").get("propertyName"), listed(node, "oneOf")
    if not (isinstance(tag, str) and given) or "anyOf" in node:
        return
    branches = [_resolved(branch, root) for branch in given]
    tags = [constants_of(_resolved(mapping(branch, "properties").get(tag), root)) for branch in branches]
    spelled = [repr(value) for values in tags for value in values]
    is_refused = any("$ref" in one or tag not in listed(one, "required") for one in given if isinstance(one, dict))
    if is_refused and all(tags) and len(set(spelled)) == len(spelled):
        for branch in branches:
            branch["required"] = [*(name for name in listed(branch, "required") if name != tag), tag]
        node["anyOf"] = node.pop("oneOf")


def _mend_format(node: Schema) -> None:
    if not isinstance(name := node.get("format"), str):
        return
    if name in LACKING or (name not in PATTERNS and "pattern" in node):
        del node["format"]
    if pattern := TOO_LAX.get(name) or LACKING.get(name):
        wanted = {"pattern": f"^({pattern})$"}
        if node.setdefault("pattern", wanted["pattern"]) != wanted["pattern"] and wanted not in listed(node, "allOf"):
            node["allOf"] = [*listed(node, "allOf"), wanted]

"""Lark rules for the arguments that a schema allows, in a syntax other than JSON.

Only what differs from JSON is written out here, and llguidance compiles the rest from the schema's parts.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ...tables.forms import Syntax
from ..schemas.formats import PATTERNS
from ..schemas.loosening import SHAPE_KEYS, VALUE_KEYS
from ..schemas.rules import schema_rule, schema_text
from ..schemas.walking import Schema, alternatives, constants_of, listed, mapping, target_of, types_of
from .arguments import kind_of
from .writing import MARKER, write_value

ANY_TEXT = "/(?s:.*)/"
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_CHECKS = {"not", "if", "oneOf", "allOf", "uniqueItems", "contains", "propertyNames", "patternProperties"}
_CHECKS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies", "$dynamicRef"}
_CHECKS |= {"unevaluatedItems", "unevaluatedProperties", "additionalItems"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_KEY = r"[\w.$@-]+( [\w.$@-]+)*"
_MOST_REPEATS = 1000


def argument_types(parameters: Schema) -> dict[str, frozenset[str]]:
    """The JSON types that each may have, where the schema says."""
    named = (mapping(node, "properties") for node in alternatives(parameters, parameters))
    return {key: _kinds(rule, parameters) for properties in named for key, rule in properties.items()}


def _kinds(node: Any, root: Schema) -> frozenset[str]:
    parts = list(alternatives(node, root))
    stated = {"number" if kind == "integer" else str(kind) for part in parts for kind in types_of(part)}
    return frozenset(stated | {kind_of(json.dumps(value)) for part in parts for value in constants_of(part)})


class ArgumentRules:
    def __init__(self, syntax: Syntax, root: Schema, literal: Callable[[str], str], prefix: str, label: str) -> None:
        """Each rule's name starts with `prefix`, which is also that of the first."""
        self._syntax, self._root, self._literal, self._prefix, self._label = syntax, root, literal, prefix, label
        self._names: dict[str, str] = {}  # of the rules that may refer to themselves
        self.rules = {prefix: ""}
        self.rules[prefix] = self._union(root, self._object, "arguments")

    def _rule(self, body: str, is_terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        self.rules[name := name.upper() if is_terminal else name] = body
        return name

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._label} cannot be enforced in this model's form of calls: {cause}")

    def _union(self, node: Any, each: Callable[[Schema], str], use: str) -> str:
        """Follows references and anyOf, down to the schemas for `each`."""
        if node is True or node == {}:
            return self._shared(f"{use} any", lambda: each({}))
        if not isinstance(node, dict):
            raise self._refusal(f"a part of it is {node!r:.40}")
        if len(listed(node, "allOf")) == 1 and node.get("type") != "string" and "anyOf" not in node:
            node = {"anyOf" if key == "allOf" else key: value for key, value in node.items()}
        if unknown := node.keys() & _CHECKS - ({"allOf"} if node.get("type") == "string" else set()):
            raise self._refusal(f'"{min(unknown)}" is not supported')
        if not (combining := node.keys() & {"$ref", "anyOf"}):
            return each(node)
        if len(node.keys() & (SHAPE_KEYS | VALUE_KEYS) - {"$defs", "definitions"}) > 1:
            raise self._refusal(f'"{min(combining)}" stands beside other keywords')
        if "anyOf" in node:
            return self._rule(" | ".join(self._union(branch, each, use) for branch in listed(node, "anyOf")))
        return self._shared(
            f"{use} {node['$ref']}", lambda: self._union(target_of(node["$ref"], self._root), each, use)
        )

    def _shared(self, key: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            self._names[key] = name = self._rule("")
            self.rules[name] = body()
        return self._names[key]

    def _object(self, node: Schema) -> str:
        """It has the listed properties in their order, or if it lists none, any."""
        syntax, literal = self._syntax, self._literal
        others, required = node.get("additionalProperties", True), listed(node, "required")
        properties = mapping(node, "properties")
        properties = properties | {name: others for name in map(str, required) if name not in properties}
        separator, members, later = literal(syntax.separator), "", ""
        if not properties and others is not False:
            before, after = map(literal, syntax.key.split("%s"))
            member = self._rule(f"{before} /{_KEY}/ {after} {self._argument(others)}")
            members = f"({member} ({separator} {member})*)?"
        for name in reversed(sorted(properties) if syntax.sorts else properties):
            if not re.fullmatch(_KEY, name):
                raise self._refusal(f"it cannot write the key {name!r:.40}")
            member = self._rule(f"{literal(syntax.key % name)} {self._argument(properties[name])}")
            if name in required:
                members, later = self._rule(f"{member} {later}"), self._rule(f"{separator} {member} {later}")
            else:
                members = self._rule(f"{member} {later} | {members}" if members else f"{member}?")
                later = self._rule(f"({separator} {member})? {later}")
        return self._rule(f"{literal(syntax.start)} {members} {literal(syntax.end)}")

    def _argument(self, node: Any) -> str:
        """A value, with what the syntax puts after it."""
        if self._syntax.quote:
            return self._union(node, self._quoted_value, "value")
        kinds = _kinds(node, self._root)
        if self._syntax.quote == "" and "string" in (kinds or _ALL_TYPES):
            is_mixed = bool(kinds - {"string", "null", "boolean"})
            return self._union(node, lambda part: self._bare_value(part, is_mixed), f"bare {is_mixed}")
        is_plain = all(not constants_of(part) and not part.keys() & _CHECKS for part in alternatives(node, self._root))
        words = [json.dumps(word) for kind in sorted(kinds) if is_plain for word in _PYTHON_WORDS.get(kind, ())]
        return f"({' | '.join([self._json(node), *words])}) {self._literal(self._syntax.after)}"

    def _json(self, node: Any) -> str:
        text = schema_text({"allOf": [node]} if isinstance(node, bool) else node, self._label)
        if references := re.findall(r'"\$ref":"(#/\$defs/|#/definitions/|)', text):
            if not all(references):
                raise self._refusal('a "$ref" leads elsewhere than into $defs')
            text = schema_text(node | {key: self._root[key] for key in ("$defs", "definitions") if key in self._root})
        return self._shared(text, lambda: schema_rule(text, self._label))

    def _bare_value(self, node: Schema, is_mixed: bool) -> str:
        """Where an argument may also be a number, a list or an object, a string must not read as one."""
        after = self._syntax.after
        if constants := constants_of(node):
            return self._rule(" | ".join(self._literal(write_value(one, self._syntax) + after) for one in constants))
        kinds = types_of(node) or ["string"]
        choices = [self._string(node, after, ["~/\\s*[-0-9\\[{](?s:.*)/"] * is_mixed)] if "string" in kinds else []
        if "null" in kinds:
            choices.append(self._literal(f"null{after}"))
        if others := [kind for kind in kinds if kind not in ("string", "null")]:
            choices.append(f"{self._json(node | {'type': others})} {self._literal(after)}")
        return self._rule(" | ".join(choices))

    def _quoted_value(self, node: Schema) -> str:
        quote = self._syntax.quote or ""
        if constants := constants_of(node):
            return self._rule(" | ".join(self._literal(write_value(one, self._syntax)) for one in constants))
        rules = {
            "string": lambda: f"{self._literal(quote)} {self._string(node, quote, [])}",
            "array": lambda: self._array(node),
            "object": lambda: self._object(node),
        }
        kinds = types_of(node) or _ALL_TYPES
        return self._rule(" | ".join(rules[k]() if k in rules else self._json(node | {"type": k}) for k in kinds))

    def _array(self, node: Schema) -> str:
        least, most = self._counts(node, "minItems", "maxItems", _MOST_REPEATS)
        first, separator = listed(node, "prefixItems")[:most], self._literal(self._syntax.separator)
        rest = node.get("items", True)
        if rest is False and least > len(first):
            raise self._refusal("no list satisfies it")
        if rest is False or most == len(first):
            return f'"[" {f" {separator} ".join(map(self._argument, first))} "]"'
        *first, item = map(self._argument, [*first, rest])
        head = first or [item]
        repeats = f"{{{max(least - len(head), 0)},{'' if most is None else most - len(head)}}}"
        items = f" {separator} ".join(head) + ("" if most == len(head) else f" ({separator} {item}){repeats}")
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _string(self, node: Schema, closing: str, also: list[str]) -> str:
        """A string and its closing, as one terminal where it can be, since the lexer takes all that it can."""
        from llguidance import regex_to_lark

        least, most = self._counts(node, "minLength", "maxLength", 2**31)
        patterns = [str(part["pattern"]) for part in alternatives(node, self._root) if "pattern" in part]
        if "format" in node:
            if str(node["format"]) not in PATTERNS:
                raise self._refusal(f"the format {node['format']!r:.40} is unknown")
            patterns.append(f"^({PATTERNS[node['format']]})$")
        mark = closing.strip()
        terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/", f"~({ANY_TEXT} {json.dumps(mark)} {ANY_TEXT})"]
        terms += [f"/{regex_to_lark(_searching(pattern), 'dw')}/" for pattern in dict.fromkeys(patterns)]
        text = self._rule(" & ".join([*terms, *also]), is_terminal=True)
        before, _, after = closing.partition(mark)
        if MARKER.fullmatch(mark) and self._literal(mark).startswith("<"):  # a special token
            return f"{self._rule(f'{text} {self._literal(before)}', True)} {self._literal(mark + after)}"
        return self._rule(f"{text} {json.dumps(closing)}", is_terminal=True)

    def _counts(self, node: Schema, low: str, high: str, limit: int) -> tuple[int, int | None]:
        least, most = node.get(low, 0), node.get(high, limit)
        if not (type(least) is type(most) is int and 0 <= least <= min(most, limit)):
            raise self._refusal(f"{low} and {high} must be in order, and {low} at most {limit}")
        return least, min(most, limit) if high in node else None


def _searching(pattern: str) -> str:
    """For whole texts in which the pattern is found. Beside `|`, an anchor may bind any branch, so it binds all."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    if "|" in pattern and ("^" in pattern or "$" in pattern):
        starts = ends = True
    return f"{'' if starts else '(?s:.*)'}(?:{pattern}){'' if ends else '(?s:.*)'}"

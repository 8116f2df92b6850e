"""A Lark grammar for a reply that calls tools in some form."""

import json
import re
from collections.abc import Callable, Iterable

from ....files import json_object
from ...tables.forms import JSON
from ..schemas.rules import schema_rule
from .argument_rules import ANY_TEXT, ArgumentRules
from .reading import Calling
from .writing import MARKER, bare_head

Rules = dict[str, str]

_SPACE = r"[\s\x1c-\x1f]*"  # as Python has it


def lark(rules: Rules) -> str:
    return "".join(f"{name}: {rule}\n" for name, rule in rules.items())


class CallGrammar:
    def __init__(self, calling: Calling, special_token: Callable[[str], int | None]) -> None:
        self._calling, self._form, self._special_token = calling, calling.form, special_token

    def arguments(self, number: int, schema: str, label: str) -> Rules:
        """Of the tool with that number. The first rule is for all of them."""
        if self._form.syntax is JSON:
            return {f"arguments{number}": schema_rule(schema, label)}
        root = json_object(schema, label)
        return ArgumentRules(self._form.syntax, root, self._literal, f"arguments{number}", label).rules

    def reply(self, arguments: Iterable[Rules], *, several: bool, optional: bool, answer: str | None) -> str:
        """With `optional`, it may be an answer instead: under that schema, or else any text."""
        form, literal, names = self._form, self._literal, list(self._calling.tools)
        calls = (f"{literal(form.head % name)} arguments{n} {literal(form.foot)}" for n, name in enumerate(names))
        more = f"({literal(form.joiner)} call)*" if several and form.joiner else ""
        rules = {"start": f"{literal(form.opening)} calls"}
        rules |= {"calls": f"{literal(form.lead)} call {more} {literal(form.end)}", "call": " | ".join(calls)}
        for own in arguments:
            rules |= own
        if optional and answer:
            other = f" | {literal(form.other_opening)} calls" if form.other_opening else ""
            rules |= {"start": f"{rules['start']}{other} | answer", "answer": schema_rule(answer)}
        elif optional:
            rules |= self._after_text(names)
        return lark(rules)

    def _after_text(self, names: list[str]) -> Rules:
        form, literal = self._form, self._literal
        starts, rules = ["TEXT"], {"TEXT": ANY_TEXT if form.opening else f"/{_SPACE}[^\\s\\x1c-\\x1f<](?s:.*)/"}
        if form.opening:
            # The lazy rule ends the text at the first opening, however the model spells it.
            starts.append("opened calls")
            either = f"({json.dumps(form.opening)} | {json.dumps(form.other_opening)})"
            rules = {"opened[lazy]": f"TEXT {either if form.other_opening else json.dumps(form.opening)}"} | rules
            starts += [] if self._special_token(form.opening) is None else [f"TEXT {literal(form.opening)} calls"]
        if self._calling.bare or not form.opening:
            rest = literal(form.head.partition('%s"')[2])
            heads = [f"/{_SPACE}{bare_head(re.escape(name))}/" for name in names]
            starts += (f"{head} {rest} arguments{n} {literal(form.foot)}" for n, head in enumerate(heads))
            any_head = bare_head(f"({'|'.join(map(re.escape, names))})")
            rules["TEXT"] += f" & ~/{_SPACE}{any_head}(?s:.*)/"
        return {"start": " | ".join(starts)} | rules

    def _literal(self, text: str) -> str:
        """With a special token wherever the model has one for a marker."""
        pieces = [
            (piece, self._special_token(piece) if MARKER.fullmatch(piece) else None) for piece in MARKER.split(text)
        ]
        spelled = (json.dumps(piece, ensure_ascii=False) if t is None else f"<[{t}]>" for piece, t in pieces if piece)
        return " ".join(spelled)

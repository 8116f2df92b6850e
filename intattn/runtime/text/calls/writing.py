"""Which form a chat template has, and calls as text in a form, for a template that does not write them itself."""

import json
import re
from typing import Any, NamedTuple

from blake3 import blake3

from ...tables.forms import CALL_FORMS, JSON, CallForm, Syntax

MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")  # a tokenizer may have a special token for it


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def call_id(source: str) -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return blake3(source.encode(errors="replace")).hexdigest()[:9]


def form_of(template: str) -> CallForm | None:
    """From a chat template's source."""
    for form in CALL_FORMS.values():
        if all(sign in template for sign in form.signs) and not (form.unless and form.unless in template):
            return form
    return None


def bare_head(name: str) -> str:
    """A pattern for how a call without its opening starts. Any other JSON is an answer."""
    return rf'\{{[ \n]{{0,9}}("type": ?"function",[ \n]{{0,9}})?"name": ?"{name}"'


def write_calls(form: CallForm, calls: list[Call]) -> str:
    written = (form.head % name + _members(arguments, form.syntax) + form.foot for name, arguments in calls)
    return form.opening + form.lead + (form.joiner or "\n").join(written) + form.end


def _members(members: dict[str, Any], syntax: Syntax) -> str:
    if syntax is JSON:
        return json.dumps(members, ensure_ascii=False)
    keys = sorted(members) if syntax.sorts else members
    written = (syntax.key % key + write_value(members[key], syntax) + syntax.after for key in keys)
    return syntax.start + syntax.separator.join(written) + syntax.end


def write_value(value: Any, syntax: Syntax) -> str:
    if isinstance(value, str) and syntax.quote is not None:
        return syntax.quote + value + syntax.quote
    if isinstance(value, dict) and syntax.quote:
        return _members(value, syntax)
    if isinstance(value, list | tuple) and syntax.quote:
        return f"[{syntax.separator.join(write_value(item, syntax) for item in value)}]"
    return json.dumps(value, ensure_ascii=False)

"""How families of models write tool calls: reading such text, and a grammar that allows only such text."""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
_MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", PYTHON_TAG)
_MARKER = re.compile(f"({'|'.join(map(re.escape, _MARKERS))})")
_BETWEEN_CALLS = re.compile(rf"(?:[\s;]|{_MARKER.pattern})*")
_NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallForm(NamedTuple):
    """Calls are `opening`, `lead`, then each as `head`, its arguments and `foot` with `joiner` between, then `end`."""

    opening: str  # empty if a call is known only by being the whole reply
    lead: str
    head: str  # %s is the name
    foot: str
    joiner: str | None  # None if a reply has one call at most
    end: str

    def write(self, calls: list[Call]) -> str:
        written = (self.head % name + json.dumps(args, ensure_ascii=False) + self.foot for name, args in calls)
        return self.opening + self.lead + (self.joiner or "\n").join(written) + self.end


_JSON_HEAD = '{"name": "%s", "arguments": '
TAGGED = CallForm("<tool_call>", "\n", _JSON_HEAD, "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = CallForm("", "", '{"name": "%s", "parameters": ', "}", None, "")
MISTRAL = CallForm("[TOOL_CALLS]", "[", _JSON_HEAD, "}", ", ", "]")
MISTRAL_NAMED = CallForm("[TOOL_CALLS]", "", "%s[ARGS]", "", "[TOOL_CALLS]", "")


def form_of(template: str) -> CallForm | None:
    """From a chat template's source. None if it writes calls in no form that is known here."""
    if MISTRAL.opening in template:
        if "[ARGS]" in template:
            return MISTRAL_NAMED
        return MISTRAL._replace(lead=" [") if f"{MISTRAL.opening} " in template else MISTRAL
    if "<function=" in template:
        return None
    if TAGGED.opening in template:
        return TAGGED
    return LLAMA if "<|start_header_id|>" in template and '"parameters": ' in template else None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def read_calls(text: str, names: Collection[str]) -> tuple[list[Call], str]:
    """The calls of these tools with which the text starts, in any of the forms, and the text after them."""
    calls: list[Call] = []
    end = 0
    while True:
        gap = _BETWEEN_CALLS.match(text, end)
        assert gap is not None
        named = _NAME_BEFORE_ARGUMENTS.match(text, gap.end())
        try:
            value, after = _DECODER.raw_decode(text, (named or gap).end())
        except (RecursionError, ValueError):
            break
        items = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
        found = [call for item in items if (call := _as_call(item, names))]
        if not found or len(found) < len(items):
            break
        calls += found
        end = after
    return calls, text[gap.end() :] if calls else text


def _as_call(item: Any, names: Collection[str]) -> Call | None:
    if not isinstance(item, dict) or not isinstance(item.get("name"), str) or item["name"] not in names:
        return None
    arguments = item.get("arguments", item.get("parameters", {}))
    return Call(item["name"], arguments) if isinstance(arguments, dict) else None


def call_grammar(
    form: CallForm,
    argument_rules: dict[str, str],
    special_token: Callable[[str], int | None],
    *,
    several: bool,
    optional: bool,
    answer_rule: str | None,
    bare_calls: bool,
) -> str:
    """In Lark. With `optional`, a reply may be an answer instead: by that rule, or else any text."""

    def literal(text: str) -> str:
        pieces = ((piece, special_token(piece) if piece in _MARKERS else None) for piece in _MARKER.split(text))
        return " ".join(json.dumps(piece) if token is None else f"<[{token}]>" for piece, token in pieces if piece)

    calls = (f"{literal(form.head % name)} arguments{n} {literal(form.foot)}" for n, name in enumerate(argument_rules))
    more = f"({literal(form.joiner)} call)*" if several and form.joiner else ""
    rules = {"start": f"{literal(form.opening)} calls"}
    rules |= {"calls": f"{literal(form.lead)} call {more} {literal(form.end)}", "call": " | ".join(calls)}
    rules |= {f"arguments{n}": rule for n, rule in enumerate(argument_rules.values())}
    if optional and answer_rule:
        rules |= {"start": f"{rules['start']} | answer", "answer": answer_rule}
    elif optional and not form.opening:
        rules["start"] += r" | /\s*[^\s{<](?s:.*)/"
    elif optional:
        # The lazy rule ends the text at the first opening, however the model spells it.
        rules |= {"start": "TEXT | opened calls", "opened[lazy]": f"TEXT {json.dumps(form.opening)}"}
        rules["start"] += "" if special_token(form.opening) is None else f" | TEXT {literal(form.opening)} calls"
        rules["start"] += " | call" if bare_calls and form.head.startswith("{") else ""
        rules["TEXT"] = r"/\s*([^\s{](?s:.*))?/" if bare_calls else "/(?s:.*)/"
    return "".join(f"{name}: {rule}\n" for name, rule in rules.items())

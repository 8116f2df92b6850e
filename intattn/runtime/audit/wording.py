"""A verdict for people. Text is in quotes, and control tokens stand outside them."""

import re
from collections.abc import Iterator
from typing import Any

from ..results.line import Json
from ..text.quoting import quoted, visible
from .spelling import Spelled

_KEPT = 300  # characters at each end of a long text
_MOST_NAMES = 40


def in_words(verdict: Json) -> list[str]:
    """Its clauses, none of which holds a line break."""
    return [visible(clause) for clause in (_confirmed if verdict["valid"] else _refused)(verdict)]


def _refused(verdict: Json) -> Iterator[str]:
    yield f"{verdict['verdict']}: {verdict['error']}"
    if "model_digest" in verdict:
        yield f"it claims model digest {_name(verdict['model_digest'])} and prompt {_text(verdict, 'prompt')}"
        yield from _imitations(verdict)


def _confirmed(verdict: Json) -> Iterator[str]:
    source = _name(verdict["model"]) + (f"@{verdict['revision']}" if "revision" in verdict else "")
    source += f" at {verdict['weights']}" if "weights" in verdict else ""
    source += f" in {verdict['precision']} precision" if "precision" in verdict else ""
    source += f" with adapter {_name(verdict['adapter'])}" if "adapter" in verdict else ""
    yield f"valid: {verdict['tokens']} tokens from {source}"
    amended = ", which covers amendments to its tokenizer that the receipt's leaves out" * ("amended" in verdict)
    yield f"model digest {verdict['model_digest']}{amended}"
    if settings := verdict["settings"]:
        yield "steered by " + ", ".join(f"{name} {_value(value)}" for name, value in settings.items())
    yield f"prompt {_text(verdict, 'prompt')}"
    yield f"reply {_text(verdict, 'reply')}" + ", cut short by its limit" * (verdict["finish_reason"] == "length")
    if "reply_today" in verdict:
        yield f"by today's rules of text its tokens read {_value(verdict['reply_today'])}"
    yield from _imitations(verdict)
    if paths := verdict["not_checked"]:
        more = f" and {len(paths) - _MOST_NAMES} more (--json shows all)" * (len(paths) > _MOST_NAMES)
        yield f"not checked: {', '.join(map(_name, paths[:_MOST_NAMES]))}{more}"
    yield f"digest {verdict['digest']}"


def _imitations(verdict: Json) -> Iterator[str]:
    if imitated := verdict.get("imitated_controls"):
        yield f"inside quotes, {' and '.join(imitated[:_MOST_NAMES])} is only text that looks like a control token"


def _name(name: str) -> str:
    return name if re.fullmatch(r"[\w./\\@:~+-]+", name, re.ASCII) and len(name) <= _KEPT else _value(name)


def _text(verdict: Json, name: str) -> str:
    if not isinstance(verdict[name], str):
        return _value(verdict[name])
    return _shortened(Spelled(verdict[name], verdict.get(f"{name}_controls", [])))


def _value(value: Any) -> str:
    if isinstance(value, str):
        return _shortened(Spelled(value, []))
    text = repr(value)
    return text if len(text) <= 2 * _KEPT else f"{text[:_KEPT]} {_gap(len(text))} {text[-_KEPT:]}"


def _shortened(whole: Spelled) -> str:
    """Both ends, since a system message stands at the start and the question at the end."""
    length = len(whole.text)
    if length <= 2 * _KEPT:
        return runs_in_words(whole)
    start, end = whole.between(0, _KEPT), whole.between(length - _KEPT, length)
    return f"{runs_in_words(start)} {_gap(length)} {runs_in_words(end)}"


def _gap(length: int) -> str:
    return f"[CUT: {length - 2 * _KEPT} characters are left out here; --json shows all]"


def runs_in_words(text: Spelled) -> str:
    runs = (quoted(run) if token is None else run or f"[token {token}]" for run, token in text.runs())
    return " ".join(runs) or quoted("")

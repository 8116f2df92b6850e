"""Two values, each cut down to where they differ and what stands around that. The cost is linear in their length."""

from collections.abc import Callable, Sequence
from typing import Any

from ..text.quoting import shared_start, visible
from .spelling import Spelled
from .wording import runs_in_words

_CHARACTERS, _ITEMS = 40, 6  # of context on either side
_KEPT = 3  # times as many at each end of a long difference


def contrasted_values(old: Any, new: Any) -> list[str]:
    """Of JSON data."""
    if isinstance(old, list) and isinstance(new, list):
        return _excerpts((old, new), _ITEMS, "items", lambda side, start, end: _shown((old, new)[side][start:end]))
    if isinstance(old, str) and isinstance(new, str):
        return contrasted_texts(Spelled(old, []), Spelled(new, []))
    return [contrasted_values(side, "")[0] if isinstance(side, str) else _shown(side) for side in (old, new)]


def contrasted_texts(*sides: Spelled) -> list[str]:
    def show(side: int, start: int, end: int) -> str:
        return visible(runs_in_words(_stretch(sides[side], start, end)))

    return _excerpts([_marked(side) for side in sides], _CHARACTERS, "characters", show)


def _marked(text: Spelled) -> Sequence[Any]:
    """Its characters, in such a way that a control token differs from text that spells it."""
    marks: list[Any] = list(text.text)
    for start, _, token in text.controls:
        if start < len(marks):
            marks[start] = marks[start], token
    return marks


def _stretch(text: Spelled, start: int, end: int) -> Spelled:
    """Widened, so that it cuts no control token."""
    for first, last, _ in text.controls:
        start, end = first if first < start < last else start, last if first < end < last else end
    return text.between(start, end)


def _shown(value: Any) -> str:
    return "none" if value is None else visible(repr(value))


def _excerpts(
    sides: Sequence[Sequence[Any]], context: int, unit: str, show: Callable[[int, int, int], str]
) -> list[str]:
    """From before the first difference to after the last. `show` takes a side's index, a start and an end."""
    old, new = sides
    head = shared_start(old, new)
    tail = shared_start(old[head:][::-1], new[head:][::-1])
    kept, excerpts = context * _KEPT, []
    for side, whole in enumerate(sides):
        start, end = max(head - context, 0), len(whole) - max(tail - context, 0)
        if (cut := end - start - 2 * kept) > context:
            middle = f"{show(side, start, start + kept)} [{cut} {unit} left out] {show(side, end - kept, end)}"
        else:
            middle = show(side, start, end)
        excerpts.append("... " * (start > 0) + middle + " ..." * (end < len(whole)))
    return excerpts

"""Someone else's text in a message, so that all of it can be seen and none of it can pass for the message."""

import re
from collections.abc import Sequence
from typing import Any

_CONTEXT = 40  # characters on either side of a difference

# Unicode's default-ignorable characters that Python counts as printable, and the blank of Braille.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    """With an escape, as Python writes it, for each character that shows as nothing or as a space and is none."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return _BLANK.sub(lambda found: ascii(found[0])[1:-1], escaped)


def quoted(text: str) -> str:
    return visible(repr(text))


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def contrast(first: str, second: str) -> tuple[str, str]:
    """Each of them quoted around their first difference, with dots outside the quotes where it is cut."""
    same = shared_start(first, second)
    start, end = max(same - _CONTEXT, 0), same + _CONTEXT

    def around(text: str) -> str:
        return "..." * (start > 0) + quoted(text[start:end]) + "..." * (end < len(text))

    return around(first), around(second)

"""Other people's text, made fit for a message or a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def one_line(error: BaseException) -> str:
    """A library's error message, cut to fit inside one of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__


def printable(text: str, *, keep: str = "") -> str:
    """Spells out control characters as Python does, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)

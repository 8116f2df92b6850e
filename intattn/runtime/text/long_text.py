"""Learning about a long text's tokens from parts of it, since tokenizing takes some 250 bytes for each character."""

from typing import Any

_PART = 1 << 15  # characters
_MARGIN = 1 << 10  # a cut is taken to change no token that lies further from it


class TooLongError(ValueError):
    """A text has more tokens than the context has room for."""


def surely_exceeds(backend: Any, text: str, limit: int) -> bool:
    """Whether the text has more tokens than `limit`, even without those near the cuts between its parts."""
    if len(text) <= _PART:
        return False
    swallows_space = _swallows_space(backend, text)
    count = 0
    for start in range(0, len(text), _PART):
        part = text[start : start + _PART]
        if swallows_space:
            part = part.strip()
        offsets = backend.encode(part, add_special_tokens=False).offsets
        count += sum(first >= _MARGIN and end <= len(part) - _MARGIN for first, end in offsets)
        if count > limit:
            return True
    return False


def first_tokens(backend: Any, text: str, count: int) -> list[int] | None:
    """The text's first ids, with none added to it. None if finding them takes all of the text."""
    swallows_space = _swallows_space(backend, text)
    size = 4 * count + 2 * _MARGIN
    while size < len(text):
        part = text[:size].rstrip() if swallows_space else text[:size]
        encoding = backend.encode(part, add_special_tokens=False)
        if len(encoding) > count and encoding.offsets[count][1] <= len(part) - _MARGIN:
            return encoding.ids[:count]
        size *= 2
    return None


def _swallows_space(backend: Any, text: str) -> bool:
    """Whether a token beyond a cut may take the white space at this side of it, however much there is."""
    added = backend.get_added_tokens_decoder().values()
    return any((token.lstrip or token.rstrip) and token.content in text for token in added)

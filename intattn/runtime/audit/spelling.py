"""Tokens as text that keeps control tokens apart from the same characters written as ordinary text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer


class Spelled(NamedTuple):
    text: str
    controls: Sequence[Sequence[int]]  # the start, the end and the id of each control token, or token without text

    def runs(self) -> Iterator[tuple[str, int | None]]:
        """Each control token with its id, and the text between them with None."""
        position = 0
        for start, end, token in self.controls:
            yield from [(self.text[position:start], None)] if position < start else []
            yield self.text[start:end], token
            position = end
        yield from [(self.text[position:], None)] if position < len(self.text) else []

    def between(self, start: int, end: int) -> "Spelled":
        """A control token that is cut becomes text."""
        kept = [(a - start, b - start, token) for a, b, token in self.controls if start <= a and b <= end]
        return Spelled(self.text[start:end], kept)

    def narrowed_to(self, text: str) -> "Spelled":
        """A reply's text may lack an opening space, or end at a stop string."""
        start = self.text.find(text)
        return self.between(start, start + len(text)) if start >= 0 else Spelled(text, [])


def control_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.backend.get_added_tokens_decoder()
    framing: set[int] = set()
    with suppress(ValueError):  # a model whose chat template is broken still continues text
        framing = tokenizer.control_tokens
    return {token: entry.content for token, entry in added.items() if entry.special or token in framing}


def spelled(tokenizer: Tokenizer, ids: Sequence[int], after: Sequence[int] = ()) -> Spelled:
    stream, known = TextStream(tokenizer.backend, after), control_tokens(tokenizer)
    pieces, controls, length = [], [], 0
    for token in ids:
        pieces.append(piece := stream.push(token))
        length += len(piece)
        if token in known and piece.endswith(known[token]):  # a broken character may come before it
            controls.append((length - len(known[token]), length, token))
        elif token in known or tokenizer.backend.id_to_token(token) is None:
            controls.append((length - len(piece), length, token))
    return Spelled("".join(pieces) + stream.finish(), controls)

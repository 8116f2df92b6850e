"""The text of a reply as its tokens arrive, cut at the first stop string."""

from collections.abc import Sequence

from .tokenizer import TextStream, Tokenizer


class Reply:
    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...], prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self.pieces: list[str] = []  # what no later token can change
        self._stream, self._stops = TextStream(tokenizer), stops
        self._count = 0  # tokens seen
        self._held = ""  # the end of the text, which may yet become a stop string
        self.text = ""  # what no later token can change
        self.stopped = False

    def follow(self, tokens: list[int]) -> None:
        """Catches up with a list that only grows."""
        while self._count < len(tokens) and not self.stopped:
            self._add(self._stream.push(tokens[self._count]))
            self._count += 1

    def final(self, spoken: list[int]) -> tuple[str, bool]:
        """The whole text of the finished tokens, cut at the earliest stop string, and whether there was one."""
        return cut_at_stop(self._tokenizer.decode(spoken), self._stops)

    def _add(self, piece: str) -> None:
        tail = self._held + piece
        settled, self.stopped = cut_at_stop(tail, self._stops)
        if self._stops and not self.stopped:
            open_ends = (i for i in range(len(tail)) if any(stop.startswith(tail[i:]) for stop in self._stops))
            settled = tail[: next(open_ends, len(tail))]
        if settled:
            self.pieces.append(settled)
        self.text, self._held = self.text + settled, tail[len(settled) :]


def cut_at_stop(text: str, stops: tuple[str, ...]) -> tuple[str, bool]:
    """The text before the earliest stop string, and whether there is one."""
    starts = [start for start in map(text.find, stops) if start >= 0]
    return text[: min(starts, default=len(text))], bool(starts)

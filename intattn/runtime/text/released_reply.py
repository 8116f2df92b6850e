"""When a reply stops, and what its text is, by the rules of version 1 of the receipt format. These never change.

The text is the library's decoding of the reply alone. Stop strings are looked for only after a token that has text,
is no byte token and leaves no U+FFFD at the end.
"""

from collections import deque

from .stops import StopFinder, cut_at_stop
from .stream import BYTE_TOKEN, REPLACEMENT
from .tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


class ReleasedReply:
    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._finder = StopFinder(stops)
        self._count = 0  # tokens seen
        self._searched: list[int] = []  # those of the last piece, kept since decoders treat a first token differently
        self._pending: list[int] = []
        self._last: deque[int] = deque(maxlen=_MAX_CHARACTER_BYTES)

    @property
    def stopped(self) -> bool:
        return self._finder.found

    def follow(self, tokens: list[int]) -> None:
        """Catches up with a list that only grows."""
        while self._count < len(tokens) and not self.stopped:
            self._push(tokens[self._count])
            self._count += 1

    def final(self, spoken: list[int]) -> tuple[str, bool]:
        """The whole text of the finished tokens, cut at the earliest stop string, and whether there was one."""
        return cut_at_stop(self._decode(spoken), self._stops)

    def _push(self, token: int) -> None:
        spelling = self._tokenizer.backend.id_to_token(token)
        if spelling is None:
            return
        self._pending.append(token)
        self._last.append(token)
        if BYTE_TOKEN.fullmatch(spelling) or not self._decode([token]):
            return
        # The last few tokens decide the last character, so a long pending run is decoded only once it ends.
        if self._decode(list(self._last)).endswith(REPLACEMENT):
            return
        known = len(self._decode(self._searched))
        self._finder.push(self._decode(self._searched + self._pending)[known:])
        self._searched = self._pending
        self._pending = []

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, skip_special_tokens=False)

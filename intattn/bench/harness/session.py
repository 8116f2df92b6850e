"""What the model benchmark asks of any engine: go to a depth, then take tokens."""

from abc import ABC, abstractmethod

import numpy as np

from ...backend import Array

CHUNK = 512  # the most tokens that an engine is handed at once


class Session(ABC):
    """One sequence. A deep context is filled once, and rewound for each sample."""

    def __init__(self, vocab: int) -> None:
        self.vocab, self.length = vocab, 0
        self._rng = np.random.default_rng(0)

    @abstractmethod
    def _feed(self, ids: list[int]) -> Array:
        """The last token's logits, in any unit."""

    @abstractmethod
    def _rewind(self, length: int) -> None: ...

    def feed(self, ids: list[int]) -> Array:
        logits = self._feed(ids)
        self.length += len(ids)
        return logits

    def random_ids(self, count: int) -> list[int]:
        """New each time, so that no cache of prefixes can help."""
        return self._rng.integers(0, self.vocab, count).tolist()

    def advance(self, tokens: int, chunk: int = CHUNK) -> None:
        ids = self.random_ids(tokens)
        for start in range(0, tokens, chunk):
            self.feed(ids[start : start + chunk])

    def seek(self, depth: int) -> None:
        if depth < self.length:
            self._rewind(depth)
            self.length = depth
        self.advance(depth - self.length)

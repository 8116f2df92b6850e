"""What the model benchmark asks of a peer, in the process that the peer has to itself."""

import time
from abc import ABC, abstractmethod

import numpy as np

from ...backend import Array
from ..harness.timing import wait_until_idle


class PeerModel(ABC):
    @abstractmethod
    def settings(self) -> list[str]:
        """Those worth racing on this machine. The first is the library's usual one."""

    @abstractmethod
    def open(self, setting: str, ids: list[int]) -> Array:
        """Makes that setting ready, and returns the last logits of `ids`."""

    @abstractmethod
    def logits(self, setting: str, ids: list[int]) -> Array:
        """[tokens, vocab], from an empty context."""

    @abstractmethod
    def seek(self, setting: str, depth: int) -> None: ...

    @abstractmethod
    def advance(self, setting: str, tokens: int, chunk: int) -> float:
        """Takes new tokens, `chunk` at a time, and returns the seconds that they took."""

    def rest(self) -> None:
        wait_until_idle()


class GeneratingModel(PeerModel):
    """A library that takes whole requests, and cannot be fed or rewound. Its cache of prompts holds the context."""

    def __init__(self, vocab: int) -> None:
        self._vocab, self._rng = vocab, np.random.default_rng(0)
        self._contexts: dict[str, list[int]] = {}
        self._text: list[int] = []  # every context is a start of this

    @abstractmethod
    def _generate(self, setting: str, context: list[int], prompt: list[int], count: int) -> float:
        """Generates `count` tokens, and returns the seconds from the first to the last. It caches `context`."""

    def _random_ids(self, count: int) -> list[int]:
        return self._rng.integers(0, self._vocab, count).tolist()

    def seek(self, setting: str, depth: int) -> None:
        self._text += self._random_ids(max(depth - len(self._text), 0))
        if depth and depth != len(self._contexts.get(setting, ())):
            self._generate(setting, self._text[:depth], self._random_ids(1), 1)
        self._contexts[setting] = self._text[:depth]

    def advance(self, setting: str, tokens: int, chunk: int) -> float:
        """A prefill lasts until the first token. A decode starts there, so that setting out is not charged to it."""
        context = self._contexts[setting]
        if chunk == 1:
            return self._generate(setting, context, self._random_ids(1), tokens + 1)
        prompt, start = self._random_ids(tokens), time.perf_counter()
        self._generate(setting, context, prompt, 1)
        return time.perf_counter() - start

"""The log-probabilities of tokens, and of the likeliest others, as they are recorded row by row."""

from collections.abc import Callable

from ...backend import Array, Backend
from ...checks import integer
from ..tables.limits import MAX_TOP_LOGPROBS
from .generation import Candidate
from .sampling import likeliest, log_probabilities


class Scores:
    def __init__(self, backend: Backend, token_bytes: Callable[[int], bytes], top: int) -> None:
        self._backend, self._token_bytes = backend, token_bytes
        self._top = integer(top, "top_logprobs", 0, MAX_TOP_LOGPROBS)
        self.logprobs: list[float] = []
        self.candidates: list[list[Candidate]] | None = [] if top else None

    def add(self, logits: Array, token: int) -> None:
        others = likeliest(logits, self._top) if self._top else []
        own, *theirs = log_probabilities(self._backend, logits, [token, *others])
        self.logprobs.append(own)
        if self.candidates is not None:
            pairs = zip(others, theirs, strict=True)
            self.candidates.append([Candidate(other, self._token_bytes(other), nats) for other, nats in pairs])

"""The results of requests."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Candidate(NamedTuple):
    """A token that could have come at some position."""

    token: int
    bytes: bytes  # may be part of a character; empty if the model has no tokenizer
    logprob: float


@dataclass(frozen=True)
class Generation:
    """A finished request. Fields that follow from the others are not compared, since a receipt does not hold them."""

    text: str  # without the stop token or stop string
    tokens: list[int]  # every token that was chosen, a stop token included
    finish_reason: str  # "stop", "length", "cancelled" or "error"
    digest: str  # covers the model, the settings, the prompt, and every token with its logits
    logprobs: list[float] | None  # if asked for: as `Model.score` gives them
    receipt: dict[str, Any] = field(repr=False, compare=False)  # ready for JSON, and for `Model.verify`
    top_logprobs: list[list[Candidate]] | None = field(default=None, repr=False)  # if asked for: the likeliest first
    answer_only: str | None = field(default=None, repr=False, compare=False)  # None if it is the whole text
    reasoning: str | None = field(default=None, repr=False, compare=False)  # a chat's thinking, without its tags
    tool_calls: list[dict[str, Any]] | None = field(default=None, repr=False, compare=False)  # as a message holds them

    @property
    def answer(self) -> str:
        """The text, less a chat's thinking and tool calls."""
        return self.text if self.answer_only is None else self.answer_only

    @property
    def prompt_tokens(self) -> int:
        return len(self.receipt["prompt"])

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)


class Scored(NamedTuple):
    """Given tokens, each after those before it."""

    tokens: list[int]
    logprobs: list[float]  # as `Model.score` gives them
    is_greedy: bool  # each is the likeliest, or as likely
    top_logprobs: list[list[Candidate]] | None = None

    @property
    def total(self) -> float:
        """Exact in any order, since each is a multiple of 2^-16."""
        return sum(self.logprobs)

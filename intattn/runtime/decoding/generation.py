"""The result of a request."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Generation:
    """A finished request."""

    text: str  # without the stop token or stop string
    tokens: list[int]  # every token that was chosen, a stop token included
    finish_reason: str  # "stop", "length", "cancelled" or "error"
    digest: str  # covers the model, the settings, the prompt, and every token with its logits
    logprobs: list[float] | None  # if asked for: as `Model.score` gives them
    receipt: dict[str, Any] = field(repr=False, compare=False)  # ready for JSON, and for `Model.verify`

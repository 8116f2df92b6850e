"""Who gets how much of a batch."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TypeVar

from ..engine.prefixes import CacheOwner

K = TypeVar("K")


@dataclass(eq=False)
class Party:
    """Jobs that together get one share of a batch, such as the choices of one request."""

    cache: CacheOwner = field(default_factory=CacheOwner)
    helper: Executor | None = None  # makes their masks, which else the thread that steps does


def divided(needs: Mapping[K, int], room: int) -> dict[K, int]:
    """Equally, but what one does not need goes to the others."""
    shares = {}
    for place, key in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[key] = min(needs[key], -(-room // (len(needs) - place)))
        room -= shares[key]
    return shares

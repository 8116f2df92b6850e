"""Which keys a query sees."""

from typing import NamedTuple

import numpy as np

from .. import floats
from ..backend import Array, Options, Span

HIDING_GAP = 1 << 48  # 2^24 nats in Q24


class Sight(NamedTuple):
    keys: Array  # positions
    biases: Array  # Q24 nats, less the largest
    largest: int
    entries: Array | None = None  # of a float mask, as they came


def sight_of(span: Span, query: int, head: int, options: Options) -> Sight:
    position = span.offset + query
    first = max(position - options.left, 0) if options.left >= 0 else 0
    end = min(position + options.right + 1, span.keys) if options.right >= 0 else span.keys
    seen = np.arange(first, max(first, end))
    if options.mask is not None:
        mask = options.mask[span.batch, head, span.first_query + query]
        seen = seen[seen < len(mask)]
        seen = seen[mask[seen] if mask.dtype == bool else mask[seen] != -np.inf]
        if mask.dtype != bool and len(seen):
            nats = floats.to_q24(mask[seen])
            largest = int(nats.max())
            near = mask[seen] == mask[seen].max() if abs(largest) >= 1 << 60 else largest - nats < HIDING_GAP
            return Sight(seen[near], nats[near] - largest, largest, mask[seen[near]])
    return Sight(seen, np.zeros(len(seen), np.int64), 0)

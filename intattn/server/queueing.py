"""What every request that waits for a model shares: its place in the queue, and the watch on its client."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive

from .errors import ApiError


class Queue:
    """Counts what runs or waits. For the event loop's thread."""

    def __init__(self, limit: int) -> None:
        self.limit, self.length = limit, 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if count > self.limit:
            raise ApiError(413, f"the request has {count} choices, past the queue's limit of {self.limit}")
        if self.length + count > self.limit:
            raise ApiError(429, f"the queue is full, at {self.limit} choices; try again", code="queue_full")
        self.length += count
        try:
            yield
        finally:
            self.length -= count


async def departure(receive: Receive) -> ApiError:
    """Waits for the client to leave, and gives what ends its request."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return ApiError(499, "the client has gone")

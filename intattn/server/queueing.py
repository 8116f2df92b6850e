"""What every request that waits for a model shares: its place in the queue, and the watch on what ends it early."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive

from .errors import ApiError


class Queue:
    """Counts what runs or waits. For the event loop's thread."""

    def __init__(self, limit: int) -> None:
        self.limit, self.length = limit, 0
        self._endings: set[asyncio.Future[ApiError]] = set()  # one for each request
        self._has_ended = False

    @contextmanager
    def places(self, count: int, receive: Receive) -> Iterator[asyncio.Future[ApiError]]:
        """Gives what ends the request, should its client leave or the server stop.

        Others' many choices do not keep out a request for one.
        """
        if count > self.limit:
            raise ApiError(413, f"the request has {count} choices, past the queue's limit of {self.limit}")
        if (len(self._endings) if count == 1 else self.length) + count > self.limit:
            raise ApiError(429, f"the queue is full, at {self.limit} choices; try again", code="queue_full")
        if self._has_ended:
            raise _stopping()
        ending: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        watcher = asyncio.create_task(_watch_client(receive, ending))
        self._endings.add(ending)
        self.length += count
        try:
            yield ending
        finally:
            self.length -= count
            self._endings.remove(ending)
            watcher.cancel()

    def end_all(self) -> None:
        self._has_ended = True
        for ending in self._endings:
            _end(ending, _stopping())


async def _watch_client(receive: Receive, ending: asyncio.Future[ApiError]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    _end(ending, ApiError(499, "the client has gone"))


def _end(ending: asyncio.Future[ApiError], error: ApiError) -> None:
    if not ending.done():
        ending.set_result(error)


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping; try again")

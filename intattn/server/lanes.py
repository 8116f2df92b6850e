"""The threads that read requests and write answers, so that the event loop never does much of either."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_LIGHT_THREADS = 24


class Lanes:
    """Heavy work takes turns on one thread. That bounds its memory, and leaves the others to light work."""

    def __init__(self) -> None:
        self._light, self._heavy = (
            ThreadPoolExecutor(_LIGHT_THREADS, "intattn light"),
            ThreadPoolExecutor(1, "intattn heavy"),
        )

    def close(self) -> None:
        for lane in (self._light, self._heavy):
            lane.shutdown(wait=False, cancel_futures=True)

    async def run(self, work: Callable[[], T], *, is_heavy: bool) -> T:
        return await asyncio.wrap_future((self._heavy if is_heavy else self._light).submit(work))

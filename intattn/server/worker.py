"""The one thread that steps the batch, and hands each request its news."""

import asyncio
import logging
import queue
import threading
import time
from typing import Any, NamedTuple

from ..runtime.decoding.generation import Candidate, Generation
from ..runtime.decoding.scheduler import Batch
from ..runtime.decoding.stream import Pending, Stream
from .errors import ApiError

# Seconds between chunks, at least. Each wakes the server and a client, which then take a core from the engine.
CHUNK_INTERVAL = 0.05


class Update(NamedTuple):
    """What is new in one choice."""

    choice: int
    reasoning: str
    answer: str
    logprobs: list[tuple[int, float, list[Candidate]]]
    result: Generation | None  # in its last update


class News(NamedTuple):
    updates: list[Update]
    is_last: bool
    error: Exception | None = None


class Order:
    """An HTTP request's part of the batch. Once the worker has it, only the worker reads its streams."""

    def __init__(self, is_streamed: bool) -> None:
        self.streams: list[Stream] = []
        self.pending: list[Pending[Any]] = []  # these end before any update is given
        self.inbox: asyncio.Queue[News] = asyncio.Queue()
        self._is_streamed = is_streamed
        self._ended: set[int] = set()
        self._has_spoken = False

    def news(self, chunk_is_due: bool) -> News | None:
        for part in self._parts():
            if part.error:
                return News([], True, part.error)
        if any(part.result is None for part in self.pending):
            return None
        is_last = all(stream.result for stream in self.streams)
        if not (is_last or (self._is_streamed and (chunk_is_due or not self._has_spoken))):
            return None
        updates = []
        for choice, stream in enumerate(self.streams):
            if choice not in self._ended:
                update = Update(choice, *stream.read_parts(), stream.read_logprobs(), stream.result)
                updates += [update] if any(update[1:]) else []
                self._ended.update([choice] if update.result else [])
        self._has_spoken |= bool(updates)
        return News(updates, is_last) if updates or is_last else None

    def cancel(self) -> None:
        for part in self._parts():
            part.cancel()

    def _parts(self) -> list[Stream | Pending[Any]]:
        return [*self.streams, *self.pending]


class Worker:
    def __init__(self, batch: Batch, loop: asyncio.AbstractEventLoop) -> None:
        self.batch, self._loop = batch, loop
        self._commands: queue.SimpleQueue[tuple[Order, bool] | None] = queue.SimpleQueue()
        self._orders: dict[Order, None] = {}
        self._last_chunk = 0.0
        self._thread = threading.Thread(target=self._run, name="intattn batch", daemon=True)
        self._thread.start()

    def watch(self, order: Order) -> None:
        self._commands.put((order, True))

    def drop(self, order: Order) -> None:
        """Cancels what is left of it, which frees its pages."""
        self._commands.put((order, False))

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if not self._obey():
                    return
                self.batch.step()
                self._publish()
            except Exception:  # a fault of ours: nobody may be left waiting
                logging.getLogger(__name__).exception("a step failed")
                failed, self._orders = self._orders, {}
                news = News([], True, ApiError(500, "the server failed on a step; its log has the cause"))
                self._loop.call_soon_threadsafe(_deliver, [(order, news) for order in failed])

    def _obey(self) -> bool:
        """Waits for a command if there is nothing else to do. False once it is closed."""
        while not (self._orders and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            order, is_wanted = command
            if is_wanted:
                self._orders[order] = None
            else:
                self._orders.pop(order, None)
                order.cancel()
        return True

    def _publish(self) -> None:
        now = time.monotonic()
        if is_due := now - self._last_chunk >= CHUNK_INTERVAL:
            self._last_chunk = now
        post = [(order, news) for order in self._orders if (news := order.news(is_due))]
        for order, news in post:
            if news.is_last:
                del self._orders[order]
        if post:
            self._loop.call_soon_threadsafe(_deliver, post)


def _deliver(post: list[tuple[Order, News]]) -> None:
    for order, news in post:
        order.inbox.put_nowait(news)

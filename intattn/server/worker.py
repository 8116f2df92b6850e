"""The one thread that steps the batch, and hands each request its news."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime.decoding.batch import Batch
from ..runtime.decoding.generation import Candidate, Generation
from ..runtime.decoding.stream import Pending, Stream
from ..runtime.text.calls.reading import Piece
from .errors import ApiError

# Seconds between chunks, at least. Each wakes the server and a client, which then take a core from the engine.
CHUNK_INTERVAL = 0.05
# An answer's size, in entries: each token is one, and so is each of the likeliest that is listed beside it.
MAX_ENTRIES = 1 << 18
MAX_ENTRIES_IN_FLIGHT = 2 * MAX_ENTRIES
_MASK_BYTES_AN_ENTRY = 512


class Update(NamedTuple):
    """What is new in one choice."""

    choice: int
    pieces: list[Piece]
    logprobs: list[tuple[int, float, list[Candidate]]]
    result: Generation | None  # in its last update


class News(NamedTuple):
    updates: list[Update]
    is_last: bool
    error: Exception | None = None
    entries: int = 0  # of the answer so far


class Order:
    """An HTTP request's part of the batch. Once the worker has it, only the worker reads its streams."""

    def __init__(self, is_streamed: bool) -> None:
        self.streams: list[Stream] = []
        self.pending: list[Pending[Any]] = []  # these end before any update is given
        self.inbox: asyncio.Queue[News] = asyncio.Queue()
        self._is_streamed = is_streamed
        self._ended: set[int] = set()
        self._has_spoken = False
        self.entries_a_token = 1
        self.entries = self._fixed_entries = self.tokens = 0
        self.first_token: float | None = None  # when it was chosen

    def add_entries(self, count: int) -> None:
        """For what is known of the answer beforehand."""
        self.entries = self._fixed_entries = self._fixed_entries + count
        if self.entries > MAX_ENTRIES:
            raise _too_large()

    def news(self, chunk_is_due: bool) -> News | None:
        self._measure()
        parts: list[Stream | Pending[Any]] = [*self.streams, *self.pending]
        for part in parts:
            if part.error:
                return News([], True, part.error)
        if self.entries > MAX_ENTRIES:
            return News([], True, _too_large())
        if any(part.result is None for part in self.pending):
            return None
        is_last = all(stream.result for stream in self.streams)
        if not (is_last or (self._is_streamed and (chunk_is_due or not self._has_spoken))):
            return None
        updates = []
        for choice, stream in enumerate(self.streams):
            if choice not in self._ended:
                update = Update(choice, stream.read_pieces(), stream.read_logprobs(), stream.result)
                updates += [update] if any(update[1:]) else []
                self._ended.update([choice] if update.result else [])
        self._has_spoken |= bool(updates)
        return News(updates, is_last, None, self.entries) if updates or is_last else None

    def cancel(self) -> None:
        for stream in self.streams:
            stream.abandon()
        for part in self.pending:
            part.cancel()

    def _measure(self) -> None:
        self.tokens, mask_bytes = map(sum, zip((0, 0), *(stream.held for stream in self.streams), strict=True))
        self.entries = self._fixed_entries + self.tokens * self.entries_a_token + mask_bytes // _MASK_BYTES_AN_ENTRY
        self.first_token = self.first_token or (time.monotonic() if self.tokens else None)


class Worker:
    def __init__(self, batch: Batch, loop: asyncio.AbstractEventLoop, count_passes: Callable[[int], None]) -> None:
        self.batch, self._loop, self._count_passes = batch, loop, count_passes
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
                before = self.batch.passes
                self.batch.step()
                self._count_passes(self.batch.passes - before)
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
        if sum(order.entries for order in self._orders) > MAX_ENTRIES_IN_FLIGHT:
            del self._orders[largest := max(self._orders, key=lambda order: order.entries)]
            busy = ApiError(429, "large answers fill the room for those in flight; try again", code="queue_full")
            post.append((largest, News([], True, busy)))
        if post:
            self._loop.call_soon_threadsafe(_deliver, post)


def _too_large() -> ApiError:
    remedy = "ask for fewer choices, tokens or log-probabilities"
    return ApiError(413, f"the answer would be larger than the limit of {MAX_ENTRIES} entries: {remedy}")


def _deliver(post: list[tuple[Order, News]]) -> None:
    for order, news in post:
        order.inbox.put_nowait(news)

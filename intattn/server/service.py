"""A request's way through the queue and the batch, to its answer or its client's leaving."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from itertools import islice

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..runtime.audit.checker import Audit, conclude
from ..runtime.audit.reading import NotJsonError, results_in
from ..runtime.audit.saved import Saved
from ..runtime.audit.verdicts import overall
from ..runtime.decoding.scheduler import Batch
from ..runtime.model import Model
from .errors import ApiError, refusal
from .exchange import Exchange, Json
from .guards import json_response
from .queueing import Queue, departure
from .worker import News, Order, Worker

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Service:
    """For the event loop's thread."""

    def __init__(self, model: Model, batch_size: int, queue: Queue) -> None:
        self._model, self._queue = model, queue
        self._worker = Worker(model.batch(size=batch_size), asyncio.get_running_loop())

    def close(self) -> None:
        self._worker.close()

    async def answer(self, exchange: Exchange, receive: Receive) -> Response:
        async with self._running(exchange.order, exchange.choices, exchange.add_to, receive):
            news = await exchange.order.inbox.get()
        if news.error:
            raise refusal(news.error)
        return await asyncio.to_thread(lambda: json_response(exchange.whole(news.updates)))

    async def stream(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        async def write(events: Iterable[str], more: bool = True) -> None:
            await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": more})

        async with self._running(exchange.order, exchange.choices, exchange.add_to, receive):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(exchange.opening())
            while True:
                news = await exchange.order.inbox.get()
                events = [event for update in news.updates for event in exchange.chunks(update)]
                if news.is_last:
                    break
                await write(events)
        events += [exchange.failure(refusal(news.error).body())] if news.error else exchange.closing()
        await write(events, more=False)

    async def verify(self, body: bytes, receive: Receive) -> Response:
        """Its replies run one after another, so that they hold one place in the queue."""
        verdicts: list[Json] = []
        for saved in await asyncio.to_thread(self._results_in, body):
            audits = list(map(Audit, saved.replies))
            for audit in audits:
                await self._run(audit, receive)
            verdicts += await asyncio.to_thread(conclude, saved, audits)
        return json_response(overall(verdicts))

    def _results_in(self, body: bytes) -> list[Saved]:
        results = list(islice(results_in(body, "the body"), self._queue.limit + 1))
        first, *others = (found.receipt for saved in results for found in saved.replies)
        if isinstance(first, NotJsonError) and not others:
            raise ApiError(400, str(first))
        if len(others) >= self._queue.limit:
            raise ApiError(413, f"the body has more replies than the queue's limit of {self._queue.limit}")
        return results

    async def _run(self, audit: Audit, receive: Receive) -> None:
        order = Order(is_streamed=False)

        def add_to(batch: Batch) -> None:
            order.pending += audit.start(lambda _: self._model, batch)

        async with self._running(order, 1, add_to, receive):
            error = (await order.inbox.get()).error
        if isinstance(error, ApiError):  # any other is the audit's own
            raise error

    @asynccontextmanager
    async def _running(
        self, order: Order, weight: int, add_to: Callable[[Batch], None], receive: Receive
    ) -> AsyncIterator[None]:
        with self._queue.places(weight):
            watcher = asyncio.create_task(_watch_client(order, receive))
            try:
                await asyncio.to_thread(add_to, self._worker.batch)  # tokenizing and compiling would hold up the others
                self._worker.watch(order)
                yield
            finally:
                watcher.cancel()
                self._worker.drop(order)


async def _watch_client(order: Order, receive: Receive) -> None:
    order.inbox.put_nowait(News([], True, await departure(receive)))


class Streamed(Response):
    """It joins the batch as it is sent, so that nothing can come between that and the cleaning up."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        super().__init__()
        self._service, self._exchange = service, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.stream(self._exchange, receive, send)

"""A request's way through the queue and the batch, to its answer or its client's leaving."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain, islice

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ..runtime.audit.checker import Audit, conclude
from ..runtime.audit.reading import NotJsonError, results_in
from ..runtime.audit.saved import Saved
from ..runtime.audit.verdicts import overall
from ..runtime.decoding.batch import Batch
from ..runtime.decoding.shares import Party
from ..runtime.model import Model
from .errors import ApiError, refusal
from .exchange import Exchange
from .fields import Json
from .guards import json_response
from .lanes import Lanes
from .observing import Metrics
from .queueing import Queue
from .worker import News, Order, Worker

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_HEAVY_ENTRIES = 1 << 13


class Service:
    """For the event loop's thread."""

    def __init__(self, model: Model, batch_size: int, queue: Queue, lanes: Lanes, metrics: Metrics) -> None:
        self._model, self._queue, self._lanes = model, queue, lanes
        self._worker = Worker(model.batch(size=batch_size), asyncio.get_running_loop(), metrics.passes.inc)

    def close(self) -> None:
        self._worker.close()

    async def answer(self, exchange: Exchange, request: Request) -> Response:
        async with self._exchanging(exchange, request):
            news = await exchange.order.inbox.get()
        if news.error:
            raise refusal(news.error)
        is_heavy = exchange.order.entries > _HEAVY_ENTRIES
        return await self._lanes.run(lambda: json_response(exchange.whole(news.updates)), is_heavy=is_heavy)

    async def stream(self, exchange: Exchange, request: Request, send: Send) -> None:
        async def write(events: Iterable[str], more: bool = True, is_heavy: bool = False) -> None:
            text = await self._lanes.run(partial("".join, events), is_heavy=True) if is_heavy else "".join(events)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        order, told = exchange.order, 0
        async with self._exchanging(exchange, request):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(exchange.opening())
            while True:
                news = await order.inbox.get()
                events = (event for update in news.updates for event in exchange.chunks(update))
                is_heavy, told = news.entries - told > _HEAVY_ENTRIES, news.entries
                if news.is_last:
                    break
                await write(events, is_heavy=is_heavy)
        if news.error:
            request.state.record.status = (error := refusal(news.error)).status
        await write(chain(events, [exchange.failure(error)] if news.error else exchange.closing()), False, is_heavy)

    async def verify(self, body: bytes, request: Request) -> Response:
        """Its replies run one after another, so that they hold one place in the queue."""
        verdicts: list[Json] = []
        run = partial(self._lanes.run, is_heavy=request.state.upload.is_heavy)
        for saved in await run(partial(self._results_in, body)):
            audits = list(map(Audit, saved.replies))
            for audit in audits:
                await self._run(audit, request)
            verdicts += await run(partial(conclude, saved, audits))
        return await run(lambda: json_response(overall(verdicts)))

    def _results_in(self, body: bytes) -> list[Saved]:
        results = list(islice(results_in(body, "the body"), self._queue.limit + 1))
        first, *others = (found.receipt for saved in results for found in saved.replies)
        if isinstance(first, NotJsonError) and not others:
            raise ApiError(400, str(first))
        if len(others) >= self._queue.limit:
            raise ApiError(413, f"the body has more replies than the queue's limit of {self._queue.limit}")
        return results

    async def _run(self, audit: Audit, request: Request) -> None:
        order = Order(is_streamed=False)

        def add_to(batch: Batch) -> None:
            order.pending += audit.start(lambda _: self._model, batch)

        async with self._running(order, 1, add_to, request):
            error = (await order.inbox.get()).error
        if isinstance(error, ApiError):  # any other is the audit's own
            raise error

    @asynccontextmanager
    async def _exchanging(self, exchange: Exchange, request: Request) -> AsyncIterator[None]:
        async with self._running(exchange.order, exchange.choices, exchange.add_to, request):
            try:
                yield
            finally:
                record = request.state.record
                record.id, record.tokens, record.first_token = (
                    exchange.id,
                    exchange.tokens(),
                    exchange.order.first_token,
                )

    @asynccontextmanager
    async def _running(
        self, order: Order, weight: int, add_to: Callable[[Batch], None], request: Request
    ) -> AsyncIterator[None]:
        # The helper's thread starts with the first mask, and ends when nothing refers to it.
        batch = self._worker.batch.for_party(Party(request.state.owner, ThreadPoolExecutor(1, "intattn masks")))
        with self._queue.places(weight, request.receive) as ending:

            def add() -> None:
                if ending.done():  # while it waited for a thread
                    raise ending.result()
                add_to(batch)

            ending.add_done_callback(lambda ended: order.inbox.put_nowait(News([], True, ended.result())))
            try:
                await self._lanes.run(add, is_heavy=request.state.upload.is_heavy)
                self._worker.watch(order)
                yield
            finally:
                self._worker.drop(order)


class Streamed(Response):
    """It joins the batch as it is sent, so that nothing can come between that and the cleaning up."""

    def __init__(self, service: Service, exchange: Exchange, request: Request) -> None:
        super().__init__()
        self._stream = partial(service.stream, exchange, request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._stream(send)

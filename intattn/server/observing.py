"""What an operator sees: a line of log for each request, and the metrics. Neither holds any text of a client's."""

import logging
import time
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .queueing import Queue

LOG = logging.getLogger("intattn.requests")
_POLLED = ("/health", "/metrics")  # these are logged only if they fail
_METHODS = ("GET", "POST", "HEAD", "OPTIONS")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


@dataclass
class Record:
    """Of one request. Its route fills it in."""

    route: str = "other"
    status: int = 500
    key: int = 0
    id: str = ""
    tokens: dict[str, int] = field(default_factory=dict)  # by kind: prompt, cached and completion
    start: float = field(default_factory=time.monotonic)
    first_token: float | None = None  # when it was chosen


class Metrics:
    def __init__(self, queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("intattn_queued", "Replies that run or wait", registry=registry).set_function(lambda: queue.length)
        self.passes = Counter("intattn_passes", "Passes over the language model's weights", registry=registry)
        self._requests = Counter("intattn_requests", "Requests that have ended", ("route", "status"), registry=registry)
        self._tokens = Counter(
            "intattn_tokens", "Tokens; cached ones are among the prompts'", ("kind",), registry=registry
        )
        self._seconds = Histogram(
            "intattn_request_seconds", "To a request's end", ("route",), buckets=_SECONDS, registry=registry
        )
        self._waits = Histogram(
            "intattn_first_token_seconds", "To its first token", buckets=_SECONDS, registry=registry
        )

    def count(self, record: Record, seconds: float) -> None:
        self._requests.labels(record.route, record.status).inc()
        self._seconds.labels(record.route).observe(seconds)
        for kind, count in record.tokens.items():
            self._tokens.labels(kind).inc(count)
        if record.first_token:
            self._waits.observe(record.first_token - record.start)


class Observer:
    """A middleware that gives each request its `Record`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope["state"]["record"] = Record()

        async def noting(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            record.route = getattr(
                scope.get("route"), "path", record.route
            )  # its pattern, since a path is a client's text
            seconds = time.monotonic() - record.start
            self._metrics.count(record, seconds)
            if record.route not in _POLLED or record.status != 200:
                LOG.info(_line(scope, record, seconds))


def _line(scope: Scope, record: Record, seconds: float) -> str:
    fields: dict[str, object] = {"method": scope["method"] if scope["method"] in _METHODS else "other"}
    fields |= {"route": record.route, "status": record.status, "client": (scope.get("client") or [None])[0]}
    fields |= {"key": record.key or None, "id": record.id or None}
    fields |= {f"{kind}_tokens": count for kind, count in record.tokens.items()}
    fields |= {"first_token_seconds": record.first_token and f"{record.first_token - record.start:.3f}"}
    return " ".join(
        f"{name}={value}" for name, value in (fields | {"seconds": f"{seconds:.3f}"}).items() if value is not None
    )

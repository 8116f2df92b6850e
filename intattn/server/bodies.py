"""Reading requests' bodies, within limits on each and on all that are in flight."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ..files import decode_text, json_object
from .errors import ApiError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 1 << 20
MAX_BYTES_IN_FLIGHT = 64 << 20
BODY_SECONDS = 60
_SMALL_BYTES = 1 << 16  # parsed sooner than a thread would wake, and never refused for others' sake
_HEAVY_BYTES = 1 << 18
_BYTES_A_VALUE = 24  # that it is charged, since a parsed value is far larger than its text


class InFlight:
    """A middleware that gives each request its `Upload`, and takes back its room once it is answered."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self.bytes = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        upload = scope["state"]["upload"] = Upload(self)
        try:
            await self._app(scope, receive, send)
        finally:
            self.bytes -= upload.size


class Upload:
    def __init__(self, flight: InFlight) -> None:
        self._flight, self.size = flight, 0

    @property
    def is_heavy(self) -> bool:
        return self.size > _HEAVY_BYTES

    async def parsed(self, request: Request, checked: Callable[[dict[str, Any]], T]) -> T:
        data = await self.read(request)

        def parse() -> T:
            return checked(json_object(decode_text(data, "the body"), "the body"))

        return parse() if len(data) <= _SMALL_BYTES else await request.state.lanes.run(parse, is_heavy=self.is_heavy)

    async def read(self, request: Request, *other_types: str) -> bytes:
        # A web page may send plain text and forms to any address without asking first.
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if content_type not in ("application/json", *other_types):
            raise ApiError(415, "the request needs the header Content-Type: application/json")
        blocks = []
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for block in request.stream():
                    blocks.append(block)
                    if self.size + len(block) > MAX_BODY_BYTES:
                        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
                    self._charge(len(block))
        except (ClientDisconnect, TimeoutError):
            raise ApiError(408, f"the body did not arrive whole within {BODY_SECONDS} seconds") from None
        data = b"".join(blocks)
        if len(data) > _SMALL_BYTES:
            values = await request.state.lanes.run(lambda: _count_values(data), is_heavy=self.is_heavy)
            if values > MAX_BODY_VALUES:
                raise ApiError(400, f"the body holds more than the limit of {MAX_BODY_VALUES} values")
            self._charge(values * _BYTES_A_VALUE)
        return data

    def _charge(self, size: int) -> None:
        if self.size + size > _SMALL_BYTES and self._flight.bytes + size > MAX_BYTES_IN_FLIGHT:
            message = f"large bodies fill the {MAX_BYTES_IN_FLIGHT >> 20} MiB that may be in flight; try again"
            raise ApiError(429, message, code="queue_full")
        self.size += size
        self._flight.bytes += size


def _count_values(data: bytes) -> int:
    """Without parsing, which would take seconds and gigabytes for millions. Each line may be a value too."""
    text = decode_text(data, "the body").replace("\\\\", "").replace('\\"', "")
    if (strings := text.count('"') // 2) > 2 * MAX_BODY_VALUES:
        return strings
    outside = "".join(text.split('"')[::2])
    return max(sum(map(outside.count, ",[{")), outside.count("\n") // 2)

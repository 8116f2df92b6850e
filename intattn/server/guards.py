"""Who may ask, and how much: the Host header, the key, and the size of a body."""

import asyncio
import ipaddress
import json
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from ..files import decode_text, json_object
from .errors import ApiError

MAX_BODY_BYTES = 16 << 20
_SMALL_BODY_BYTES = 1 << 16  # parsed sooner than a thread would wake
BODY_SECONDS = 60  # else a client that stalls could keep the server from ever stopping


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    hosts: tuple[str, ...] = ()  # names besides localhost
    aliases: tuple[str, ...] = ()  # further names of the first model
    batch_size: int = 16
    max_queue: int = 256  # choices, running or waiting; a request to an encoder counts as one

    def check_host(self, request: Request) -> None:
        """A web page can reach this machine under its own name, but never under an address or as localhost."""
        given = request.headers.get("host", "")
        try:
            name = urlsplit(f"//{given}").hostname or ""
            if name not in ("localhost", *map(str.lower, self.hosts)):
                ipaddress.ip_address(name)
        except ValueError:
            raise ApiError(400, f"the Host {given!r:.80} is not allowed; --allow-host adds a name") from None

    def check_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


async def read_json(request: Request) -> dict[str, Any]:
    data = await read_body(request)
    return _parsed(data) if len(data) <= _SMALL_BODY_BYTES else await asyncio.to_thread(_parsed, data)


async def read_body(request: Request, *other_types: str) -> bytes:
    # A web page may send plain text and forms to any address without asking first.
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type not in ("application/json", *other_types):
        raise ApiError(415, "the request needs the header Content-Type: application/json")
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for block in request.stream():
                data += block
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    except (ClientDisconnect, TimeoutError):
        raise ApiError(408, f"the body did not arrive whole within {BODY_SECONDS} seconds") from None
    return bytes(data)


def _parsed(data: bytes) -> dict[str, Any]:
    return json_object(decode_text(data, "the body"), "the body")


def json_response(content: Any, status: int = 200) -> Response:
    """As ASCII, since a message may quote a request that is not valid Unicode."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(content), status, headers, "application/json")

"""Who may ask: the Host header, the keys, and what else an operator has set."""

import ipaddress
import json
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response

from ..runtime.engine.prefixes import CacheOwner
from .errors import ApiError


@dataclass(frozen=True)
class Policy:
    api_keys: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # names besides localhost
    origins: tuple[str, ...] = ()  # of the web pages that may ask
    aliases: tuple[str, ...] = ()  # further names of the first model
    batch_size: int = 16
    max_queue: int = 256  # choices, running or waiting; a request to an encoder counts as one
    stop_seconds: float = 30  # that requests still get, once the server is told to stop

    def check_host(self, request: Request) -> None:
        """A web page can reach this machine under its own name, but never under an address or as localhost."""
        given = request.headers.get("host", "")
        try:
            name = urlsplit(f"//{given}").hostname or ""
            if name not in ("localhost", *map(str.lower, self.hosts)):
                ipaddress.ip_address(name)
        except ValueError:
            raise ApiError(400, f"the Host {given!r:.80} is not allowed; --allow-host adds a name") from None

    def owner_of(self, request: Request) -> CacheOwner:
        """Keys count from 1. OpenAI's clients send theirs as a bearer token, and Anthropic's in a header of its own."""
        if not self.api_keys:
            return CacheOwner()
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        for given in (request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            matches = [secrets.compare_digest(given.encode("latin-1"), key.encode()) for key in self.api_keys]
            if any(matches):
                return CacheOwner(matches.index(True) + 1, len(matches))
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def json_response(content: Any, status: int = 200) -> Response:
    """As ASCII, since a message may quote a request that is not valid Unicode."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(content), status, headers, "application/json")

"""The socket, and the HTTP server on it, which no client can hold up."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..runtime.encoder import Encoder
from ..runtime.model import Model
from .app import create_app
from .guards import Policy

WRITE_SECONDS = 20  # in which a client must take `_WRITE_BYTES` of what waits for it
_WRITE_BYTES = 1 << 16
LAST_WORDS_SECONDS = 1  # for the errors that end the last requests
_ROOM_BYTES = 1 << 30  # for bodies, answers and grammars, beside the caches


def listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host!r:.80}, port {port}: {error.strerror}") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a body waits for its head's acknowledgement
    return listening


class _Connection(H11Protocol):
    """Ends itself if its client stops reading. An application could only close it, which waits for the client."""

    _deadline: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._relax()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relax()
        super().connection_lost(exc)

    def _expect_progress(self) -> None:
        self._deadline = self.loop.call_later(WRITE_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _check(self, waiting: int) -> None:
        if self.transport.get_write_buffer_size() > waiting - _WRITE_BYTES:
            self.transport.abort()
        else:
            self._expect_progress()

    def _relax(self) -> None:
        if self._deadline:
            self._deadline.cancel()


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, stop_seconds: float) -> None:
        settings = {"log_level": "warning", "access_log": False, "proxy_headers": False}
        super().__init__(uvicorn.Config(app, http=_Connection, ws="none", lifespan="on", **settings))  # type: ignore[arg-type]
        self._app, self.stop_seconds, self.is_stopping = app, stop_seconds, threading.Event()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.is_stopping.set()
        loop = asyncio.get_running_loop()
        loop.call_later(self.stop_seconds, self._app.state.queue.end_all)
        loop.call_later(self.stop_seconds + LAST_WORDS_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def create_server(models: Sequence[Model | Encoder], policy: Policy) -> Server:
    if isinstance(models[0], Model):
        models[0].leave_room(_ROOM_BYTES)
        with suppress(ValueError):  # a model without a tokenizer serves token ids
            models[0].token_bytes(0)  # reads the tokenizer, which the first requests would all do at once
    return Server(create_app(models, policy), policy.stop_seconds)

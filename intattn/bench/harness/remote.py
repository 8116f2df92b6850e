"""An object in a process of its own: for libraries whose symbols clash, and for work that must be independent."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from ...quoting import one_line

_EXIT_SECONDS = 10


class RemoteError(OSError):
    """The other process raised, or died."""


def _serve(pipe: Any, factory: Callable[..., object], arguments: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent ends it
    with open(os.devnull, "w") as nowhere:  # the peers log freely from C
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    target = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, values = pipe.recv()
            try:
                target = target or factory(*arguments)
                pipe.send((getattr(target, method)(*values), None))
            except Exception as error:
                pipe.send((None, one_line(error) or type(error).__name__))


class Remote:
    """`factory(*arguments)`, made at the first call. `close` ends the process."""

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def start(self, method: str, *values: object) -> None:
        with suppress(ConnectionError):  # `finish` reports it
            self._pipe.send((method, values))

    def finish(self) -> Any:
        try:
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise RemoteError(f"a benchmark process ended with status {self._process.exitcode}") from None
        if failure is not None:
            raise RemoteError(failure)
        return result

    def call(self, method: str, *values: object) -> Any:
        self.start(method, *values)
        return self.finish()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def dismiss(self) -> None:
        """Waits for it to end by itself, so that its libraries clean up."""
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def run_apart(function: Callable[..., object], *arguments: object) -> None:
    with closing(Remote(partial, function, *arguments)) as process:
        process.call("__call__")
        process.dismiss()

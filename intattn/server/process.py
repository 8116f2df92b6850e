"""What is set for the whole process when it is a server: its signal, its log, and how threads share it."""

import ctypes
import gc
import logging
import os
import platform
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener

from .observing import LOG
from .running import Server

EXIT_SECONDS = 5  # beyond those that requests get
_SWITCH_SECONDS = 0.001  # the engine's thread waits that long for Python after each call, while another one computes
_M_ARENA_MAX, _ARENAS = -8, 2


def limit_arenas() -> None:
    """glibc gives each thread 64 MiB of address space, which would soon fill a `ulimit -v`."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


@contextmanager
def as_the_process(server: Server) -> Iterator[None]:
    # uvicorn takes the signal over while it runs, and raises it again once the last request has ended.
    # Windows delivers no SIGTERM: there a service manager asks with Ctrl-Break.
    signal.signal(getattr(signal, "SIGBREAK", signal.SIGTERM), lambda *_: setattr(server, "should_exit", True))
    threading.Thread(target=_exit_in_time, args=(server,), daemon=True).start()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    # By way of a thread, so that a reader of the log who stalls holds up no request.
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("time=%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    LOG.addHandler(QueueHandler(lines))
    LOG.setLevel(logging.INFO)
    LOG.propagate = False
    writer = QueueListener(lines, handler)
    writer.start()
    try:
        yield
    finally:
        writer.stop()


def _exit_in_time(server: Server) -> None:
    """A thread that compiles a grammar cannot be stopped, and Python would wait for it. Nothing is left to save."""
    server.is_stopping.wait()
    time.sleep(server.stop_seconds + EXIT_SECONDS - 1)
    os._exit(0)

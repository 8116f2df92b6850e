"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..quoting import printable

_SECONDS_A_LINE = 30


def _say(line: str) -> None:
    if sys.stderr:
        with suppress(OSError):  # the work matters more than the news of it
            print(line, file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, *, is_long: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the parts done and their total, which is 0 if it is not known.

    Only long work gets more than one line.
    """
    description = printable(description)  # it may hold a name from a receipt
    if not (sys.stderr and sys.stderr.isatty()):
        _say(description)
        last_said = time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal last_said
            if is_long and time.monotonic() - last_said >= _SECONDS_A_LINE:
                last_said = time.monotonic()
                _say(f"{description}: {100 * done // total}%" if total else f"{description}: {done} so far")

        yield advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=None)

        def draw(done: int, total: int) -> None:
            if total:
                bar.update(task, completed=done, total=total)
            else:
                bar.update(task, description=escape(f"{description}: {done} so far"))

        yield draw

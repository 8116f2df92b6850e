"""Progress on stderr: a bar on a terminal, and one plain line anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..files import printable


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the parts done and their total."""
    description = printable(description)  # it may hold a name from a receipt
    if not (sys.stderr and sys.stderr.isatty()):
        if sys.stderr:
            with suppress(OSError):  # the work matters more than the news of it
                print(description, file=sys.stderr, flush=True)
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

"""How the engine scales with threads, and how it copes with more threads than free cores."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from ...tiers.native import default_threads
from ...tiers.selection import MAX_THREADS
from ..harness.remote import Remote
from ..harness.report import Report
from ..harness.timing import Contestant
from .ours import Ours, Source

PREFILL_TOKENS = 128
MAX_PROCESSES = 8  # each of them holds the model


class Hog:
    """Keeps one core busy until its process ends."""

    def begin(self) -> None:
        threading.Thread(target=self._spin, daemon=True).start()

    def _spin(self) -> None:
        while True:
            pass


def _everywhere(processes: list[Remote], method: str, *values: object) -> None:
    for process in processes:
        process.start(method, *values)
    for process in processes:
        process.finish()


def _start(stack: ExitStack, count: int, factory: Callable[..., object], *arguments: object) -> list[Remote]:
    return [stack.enter_context(closing(Remote(factory, *arguments))) for _ in range(count)]


def _on_threads(ours: Ours, threads: int, tokens: int, chunk: int) -> Contestant:
    def prepare() -> None:
        ours.engine.threads = threads
        ours.seek(0)

    name = "1 thread" if threads == 1 else f"{threads} threads"
    return Contestant(name, partial(ours.advance, tokens, chunk), work=tokens, before=prepare)


def run(report: Report, source: Source, ours: Ours, prefill_tokens: int, decode_tokens: int) -> None:
    """Independent processes show how far the machine itself scales."""
    threads, cores, tokens = report.threads, default_threads(), min(prefill_tokens, PREFILL_TOKENS)
    cases = {f"{ours.label} prefill": (tokens, tokens), f"{ours.label} decode": (decode_tokens, 1)}
    counts = sorted({1, threads, min(4 * cores, MAX_THREADS)})
    with ExitStack() as stack:
        stack.callback(setattr, ours.engine, "threads", threads)
        workers = _start(stack, threads, Ours, source, report.tier, 1) if 1 < threads <= MAX_PROCESSES else []
        if not workers:
            report.skipped["independent processes"] = f"they are run for 2 to {MAX_PROCESSES} threads"
        for subject, work in cases.items():
            contestants = [_on_threads(ours, count, *work) for count in counts]
            if workers:
                advance, rewind = (
                    partial(_everywhere, workers, "advance", *work),
                    partial(_everywhere, workers, "seek", 0),
                )
                contestants.append(Contestant(f"{threads} processes", advance, work=threads * work[0], before=rewind))
            report.compare(f"{subject}, {cores} cores free", contestants)
        if not 1 < cores <= MAX_PROCESSES:
            report.skipped["one core free"] = f"it is run on 2 to {MAX_PROCESSES} cores"
            return
        _everywhere(_start(stack, cores - 1, Hog), "begin")
        for subject, work in cases.items():
            report.compare(f"{subject}, 1 core free", [_on_threads(ours, count, *work) for count in (1, cores)])

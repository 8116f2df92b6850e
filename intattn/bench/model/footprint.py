"""The memory that each engine takes for a model and one prompt. Each is measured in a new process."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from ...runtime.engine.memory import resident_bytes
from ..harness.remote import Remote, RemoteError
from ..harness.report import FAST, OURS, Report
from ..harness.session import CHUNK
from ..peers.decoder_kinds import KINDS
from ..peers.libraries import quiet_import
from .entrants import model_files
from .ours import Ours, Source

_TITLE = "Resident memory that the model, a prefill and a decode add to a process that has imported the engine"


def _ours(source: Source, tier: str, threads: int, precision: str | None, tokens: int) -> int:
    before = resident_bytes()
    ours = Ours(source, tier, threads, precision=precision)
    ours.advance(tokens, CHUNK)
    ours.advance(1, 1)
    return resident_bytes() - before


def _peer(name: str, path: str, vocab: int, threads: int, tokens: int) -> int:
    """In its usual setting."""
    quiet_import(KINDS[name].modules[0])
    before = resident_bytes()
    model = KINDS[name].model(path, vocab, tokens + 1, threads)
    setting = model.settings()[0]
    model.open(setting, [0, 1])
    model.seek(setting, 0)
    model.advance(setting, tokens, CHUNK)
    model.advance(setting, 1, 1)
    return resident_bytes() - before


def run(report: Report, source: Source, ours: Ours, fast: bool, peers: Sequence[str], tokens: int) -> None:
    precisions = {OURS: None} | ({FAST: "fast"} if fast else {})
    measures: dict[str, Callable[[int], int]] = {
        name: partial(_ours, source, report.tier, report.threads, precision) for name, precision in precisions.items()
    }
    for name, path in model_files(report, source, peers).items():
        measures[name] = partial(_peer, name, str(path), ours.vocab, report.threads)
    for name, measure in measures.items():
        try:
            with closing(Remote(partial, measure, tokens)) as process:
                row = {"model": ours.label, "engine": name, "tokens": tokens, "MB": process.call("__call__") / 1e6}
            report.table("memory", _TITLE).rows.append(row)
        except RemoteError as reason:
            report.skipped[f"the memory of {name}"] = str(reason)

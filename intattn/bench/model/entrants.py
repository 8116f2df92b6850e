"""The peers of `bench model`: each is converted once, started apart, and races once its logits agree with ours."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from ...backend import Array
from ...runtime.loading.entries import cache_folder
from ..harness.remote import Remote, RemoteError, run_apart
from ..harness.report import Report
from ..harness.timing import Contestant
from ..peers.decoder_kinds import KINDS, Kind
from ..peers.libraries import require
from .ours import Ours, Source

CHECK_TOKENS = 32


class Peer(NamedTuple):
    name: str
    setting: str
    process: Remote

    def contestant(self, depth: int, tokens: int, chunk: int) -> Contestant:
        call = self.process.call
        advance = partial(call, "advance", self.setting, tokens, chunk)
        seek, rest = partial(call, "seek", self.setting, depth), partial(call, "rest")
        return Contestant(self.name, advance, self.setting, tokens, before=seek, after=rest, times_itself=True)

    def logits(self, ids: list[int]) -> Array:
        logits = self.process.call("logits", self.setting, ids)
        self.process.call("rest")
        return logits


def logit_error(ours: Array, theirs: Array) -> float:
    """Relative to the logits' spread. KL would miss a fault wherever one token takes nearly all the probability."""
    return float(np.std(theirs - ours) / np.std(ours))


def _convert(kind: Kind, source: Source, path: Path) -> None:
    kind.convert(source.checkpoint(), path)


def _model_file(report: Report, source: Source, name: str) -> Path:
    """Written into the cache once, by a process that then gives its memory back."""
    kind = KINDS[name]
    require(*kind.modules)
    path = cache_folder() / f"bench-{source.checkpoint().fingerprint}-{kind.file}"
    if not path.exists():
        report.progress(f"Converting for {name}, once")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            run_apart(_convert, kind, source, Path(folder, path.name))
            os.replace(Path(folder, path.name), path)
    return path


def model_files(report: Report, source: Source, names: Sequence[str]) -> dict[str, Path]:
    """Of the peers that are installed and can take this model."""
    files = {}
    for name in names:
        try:
            files[name] = _model_file(report, source, name)
        except (ValueError, RemoteError) as reason:
            report.skipped[name] = str(reason)
    return files


def _agrees(report: Report, peer: Peer, ids: list[int], expected: Array) -> bool:
    try:
        error = logit_error(expected, peer.process.call("open", peer.setting, ids))
        peer.process.call("rest")
        if not error <= KINDS[peer.name].agreement:
            raise ValueError(f"its logits are {error:.0%} from ours")
    except (ValueError, RemoteError) as reason:
        report.skipped[f"{peer.name} ({peer.setting})"] = str(reason)
        return False
    table = report.table("agreement", "The peers compute the same model: their logits' distance from ours")
    table.rows.append({"engine": peer.name, "setting": peer.setting, "error_share": error})
    return True


def start_peers(
    report: Report, stack: ExitStack, ours: Ours, files: dict[str, Path], tokens: int, *, one_setting: bool
) -> list[Peer]:
    """One for each setting that works, with room for `tokens`. `stack` ends their processes."""
    ids, peers = ours.random_ids(min(CHECK_TOKENS, tokens)), []
    expected = ours.model.sequence().feed(ids) * ours.model.logit_scale

    def start(name: str) -> Remote:
        return stack.enter_context(
            closing(Remote(KINDS[name].model, str(files[name]), ours.vocab, tokens, report.threads))
        )

    for name in files:
        report.progress(f"Starting {name}")
        process = start(name)
        try:
            working = (s for s in process.call("settings") if _agrees(report, Peer(name, s, process), ids, expected))
            settings = list(islice(working, 1 if one_setting else None))
            if settings and not process.is_alive():  # a later setting has ended it
                process = start(name)
                for setting in settings:
                    process.call("open", setting, ids)
                process.call("rest")
        except RemoteError as reason:
            report.skipped[name] = str(reason)
            continue
        peers += [Peer(name, setting, process) for setting in settings]
    return peers

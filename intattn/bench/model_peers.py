"""Starts each llama.cpp flavour, and lets it race only once its logits agree with ours."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ..backend import Array
from ..runtime.checkpoint.reader import Checkpoint
from ..runtime.loading import converted_file
from .gguf_file import q8_file
from .llama import MODULES, SETTINGS, Llama
from .ours import Ours, Source
from .remote import Remote, RemoteError
from .report import Report
from .shapes import SHAPES
from .timing import Contestant

AGREEMENT = 0.2  # relative error of the logits past which a peer is computing something else
CHECK_TOKENS = 32


class Peer(NamedTuple):
    name: str
    setting: str
    process: Remote

    def contestant(self, depth: int, tokens: int, chunk: int) -> Contestant:
        call = self.process.call
        advance, seek = (
            partial(call, "advance", self.setting, tokens, chunk),
            partial(call, "seek", self.setting, depth),
        )
        return Contestant(self.name, advance, self.setting, tokens, before=seek, after=partial(call, "rest"))


def logit_error(ours: Array, theirs: Array) -> float:
    """Relative to the logits' spread. KL would miss a fault wherever one token takes nearly all the probability."""
    return float(np.std(theirs - ours) / np.std(ours))


def _model_file(report: Report, source: Source, name: str) -> str:
    for module in (MODULES[name], "gguf"):
        if find_spec(module) is None:
            raise ValueError(f"{module} is not installed")
    if source.name in SHAPES or converted_file(source.name):
        raise ValueError(f"it needs a float checkpoint, which {source.name} is not")
    report.progress(f"Starting {name}")
    return str(q8_file(Checkpoint.open(source.name, source.revision)))


def start_peers(
    report: Report, stack: ExitStack, source: Source, ours: Ours, names: Sequence[str], tokens: int
) -> list[Peer]:
    """One for each setting that works, with room for `tokens`. `stack` ends their processes."""
    ids, peers = ours.random_ids(min(CHECK_TOKENS, tokens)), []
    expected = ours.model.sequence().feed(ids) * ours.model.logit_scale
    for name in names:
        try:
            path = _model_file(report, source, name)
        except ValueError as reason:
            report.skipped[name] = str(reason)
            continue
        process = stack.enter_context(closing(Remote(Llama, name, path, ours.vocab, tokens, report.threads)))
        for setting in SETTINGS:
            try:
                error = logit_error(expected, process.call("open", setting, ids))
                process.call("rest")
            except RemoteError as reason:
                report.skipped[f"{name} ({setting})"] = str(reason)
                continue
            if error <= AGREEMENT:
                peers.append(Peer(name, setting, process))
                table = report.table("agreement", "The peers compute the same model: their logits' distance from ours")
                table.rows.append({"engine": name, "setting": setting, "error_share": error})
            else:
                report.skipped[f"{name} ({setting})"] = f"its logits are {error:.0%} from ours"
    return [peer for peer in peers if peer.process.is_alive()]

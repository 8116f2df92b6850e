"""Lets each arrangement of a float library race, once its result agrees with ours."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from ..backend import Array
from ..files import one_line
from . import onnx_attention, torch_attention
from .arrangement import Arrangement
from .problem import Problem
from .report import Report
from .timing import Contestant, wait_until_idle

AGREEMENT = 0.1  # relative error past which a peer is computing something else
PEERS: dict[str, Callable[[Problem, int], Iterable[Arrangement]]] = {
    "torch": torch_attention.arrangements,
    "onnxruntime": onnx_attention.arrangements,
}


def courteous(name: str, call: Callable[[], object], setting: str = "") -> Contestant:
    """One whose threads have stopped spinning before the next contestant starts. Ours is held to that too."""
    return Contestant(name, call, setting, after=wait_until_idle)


def _checked(arrangement: Arrangement, expected: Array) -> Contestant:
    call = arrangement.build()
    theirs = arrangement.read(call()).reshape(expected.shape)
    error = np.linalg.norm(theirs - expected) / np.linalg.norm(expected)
    if not error <= AGREEMENT:
        raise ValueError(f"its result is {error:.0%} from ours")
    return courteous(arrangement.name, call, arrangement.setting)


def entrants(
    report: Report, case: str, problem: Problem, expected: Array, peers: Sequence[str], without: Collection[str] = ()
) -> list[Contestant]:
    """The arrangements that work, but for those named in `without`. The report is told why any other does not."""
    found = []
    for peer in (peer for peer in peers if peer not in report.skipped):
        try:
            offered = [entry for entry in PEERS[peer](problem, report.threads) if entry.name not in without]
        except Exception as failure:  # each library has its own classes
            report.skipped[peer] = _reason(failure, peer)
            continue
        for arrangement in offered:
            try:
                found.append(_checked(arrangement, expected))
            except Exception as failure:  # such as a release that lacks the operator
                report.skipped[f"{arrangement.name} ({arrangement.setting}) on {case}"] = one_line(failure)
    wait_until_idle()
    return found


def _reason(failure: Exception, peer: str) -> str:
    return f"{failure.name or peer} is not installed" if isinstance(failure, ImportError) else one_line(failure)

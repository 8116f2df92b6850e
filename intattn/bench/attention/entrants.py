"""The contestants of one attention call. An arrangement of a peer races once its result is near the true one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ...attend import attention
from ...backend import Array
from ...cache import KVCache
from ...quoting import one_line
from ..harness.problem import Problem
from ..harness.report import Report
from ..harness.timing import Contestant, wait_until_idle
from ..peers import onnx_attention, openvino_attention, torch_attention
from ..peers.arrangement import Arrangement

AGREEMENT = 0.1  # relative error past which a peer is computing something else
PEERS: dict[str, Callable[[Problem, int], Iterable[Arrangement]]] = {
    "torch": torch_attention.arrangements,
    "onnxruntime": onnx_attention.arrangements,
    "zentorch": torch_attention.zentorch_arrangements,
    "openvino": openvino_attention.arrangements,
}


def ours(report: Report, name: str, problem: Problem, *, cached: bool = False, **options: Any) -> Contestant:
    """`options` are those that `attention` and `KVCache` share."""
    q, k, v = problem[:3]
    options["tier"] = report.tier
    options.setdefault("threads", report.threads)
    call: Callable[[], object] = partial(attention, q, k, v, **problem.options(), **options)
    if cached:
        cache = KVCache(k.shape[1], k.shape[3], **options)
        cache.append(k[0], v[0])
        call = partial(cache.attend, q[0])
    return Contestant(name, call, report.tier, after=wait_until_idle)


def _offered(report: Report, problem: Problem, peers: Sequence[str]) -> list[Arrangement]:
    found: list[Arrangement] = []
    for peer in (peer for peer in peers if peer not in report.skipped):
        try:
            found += PEERS[peer](problem, report.threads)
        except ModuleNotFoundError as failure:
            report.skipped[peer] = f"{(failure.name or peer).partition('.')[0]} is not installed"
        except Exception as failure:  # each library has its own classes
            report.skipped[peer] = one_line(failure)
    return found


def rivals(
    report: Report, case: str, problem: Problem, error_of: Callable[[Array], float], peers: Sequence[str]
) -> dict[Contestant, float]:
    """The arrangements that work, each with its error. The report is told why any other does not."""
    errors = {}
    for name, setting, build, read in _offered(report, problem, peers):
        try:
            call = build()
            error = error_of(read(call()))
            if not error <= AGREEMENT:
                raise ValueError(f"its result is {error:.0%} from the true one")
            errors[Contestant(name, call, setting, after=wait_until_idle, team="peers")] = error
        except Exception as failure:  # such as a release that lacks the operator
            report.skipped[f"{name} ({setting}) on {case}"] = one_line(failure)
    wait_until_idle()
    return errors

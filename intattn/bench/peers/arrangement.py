"""The ways in which a peer may be handed one attention call. Rearranging is not timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array
from ..harness.problem import Problem

IN_BFLOAT16 = " bf16"  # ends the name of a peer whose inputs, work and result are in that type


class Arrangement(NamedTuple):
    name: str
    setting: str
    build: Callable[[], Callable[[], Any]]  # makes the call to time; a library may refuse this one alone
    read: Callable[[Any], Array] = np.asarray  # that call's result, with its elements in the order of ours


def groupings(problem: Problem) -> dict[str, Problem]:
    """By what they add to a setting's name."""
    q, k, v = problem[:3]
    group = q.shape[1] // k.shape[1]
    if group == 1:
        return {"": problem}
    if q.shape[2] == 1 and problem.mask is None:
        rows = q.reshape(*k.shape[:2], group, q.shape[3])
        return {", grouped heads": problem, ", heads as rows": problem._replace(q=rows)}
    repeated = problem._replace(k=k.repeat(group, axis=1), v=v.repeat(group, axis=1))
    return {", grouped heads": problem, ", repeated K, V": repeated}


def is_grouped(problem: Problem) -> bool:
    return problem.q.shape[1] != problem.k.shape[1]

"""Contestants that measure the machine's own limits, in the same race as the work that is set against them."""

from functools import partial
from typing import cast

import numpy as np

from ... import tiers
from ...tiers.native import NativeBackend
from .timing import Contestant, wait_until_idle

_ROUNDS = 500_000


def multiply_probe(tier: str, threads: int) -> Contestant:
    """Its unit of work is a multiply-add in the vector registers: of int8 with a dot instruction, else of int16."""
    multiply = partial(cast(NativeBackend, tiers.backend(tier)).probe_multiply, _ROUNDS, threads)
    return Contestant("multiply", multiply, work=multiply(), after=wait_until_idle)


def read_probe(tier: str, threads: int, size: int) -> Contestant:
    """Its unit is a byte. With as many as the work reads, the CPU's caches help both alike."""
    read = partial(cast(NativeBackend, tiers.backend(tier)).probe_read, np.ones(size, np.uint8), threads)
    return Contestant("read", read, work=size, after=wait_until_idle)

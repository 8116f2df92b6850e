"""Stands in for numba in the test of the musl wheels. The digest needs it only to merge a tiny adapter."""

from collections.abc import Callable
from typing import Any

import numpy as np


def njit(function: Callable[..., Any], **options: object) -> Callable[..., Any]:
    """Interprets the function. numba computes in 64 bits, where numpy's scalars would wrap at their own width."""
    return lambda *values: function(*(int(value) if isinstance(value, np.integer) else value for value in values))

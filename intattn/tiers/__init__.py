"""The tiers: what each declares, which one serves a request, and the way to its kernels."""

from .registry import PRIORITY, TIERS, CallKind, Tier
from .selection import Explanation, available_tiers, backend, backend_of, cpu_features, explain, select, thread_count

__all__ = [
    "PRIORITY",
    "TIERS",
    "CallKind",
    "Explanation",
    "Tier",
    "available_tiers",
    "backend",
    "backend_of",
    "cpu_features",
    "explain",
    "select",
    "thread_count",
]

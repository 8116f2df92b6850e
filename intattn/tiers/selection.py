"""Chooses a tier and a thread count, and says why."""

import os
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

from ..backend import Backend
from ..checks import integer
from .registry import (
    ATTENTION_SITES,
    CHOOSING_PRECISIONS,
    DTYPES,
    KINDS,
    MAX_HEAD_DIM,
    PRECISIONS,
    PRIORITY,
    TIERS,
    CallKind,
    Tier,
)

MAX_THREADS = 256


def _no_library() -> str:
    if (Path(__file__).parents[2] / "native" / "CMakeLists.txt").exists():
        cause = "was imported from a clone: run Python elsewhere to use an install, or pip install -e . with a compiler"
    elif sys.platform == "win32":
        cause = "was installed without MinGW-w64's GCC or Clang; MSVC cannot build it. Put gcc on PATH, set CC=gcc, "
        cause += "and install again with pip's --force-reinstall --no-cache-dir"
    else:
        cause = "was installed without Python's headers or a C compiler that can build it"
    return f"the C library is missing (intattn {cause})"


@cache
def _native() -> ModuleType | None:
    try:
        from . import native
    except ModuleNotFoundError:
        return None
    return native


@cache
def cpu_features() -> frozenset[str]:
    """What the CPU has and the system enables. Empty without the C library, which does the asking."""
    native = _native()
    return native.cpu_features() if native else frozenset()


def _refusals(tier: Tier) -> list[str]:
    native = _native()
    if not tier.compiled:
        return []
    if native is None:
        return [_no_library()]
    reasons = [f"this CPU or its system lacks {feature}" for feature in sorted(tier.features - cpu_features())]
    return reasons if native.is_built(tier.name) else [*reasons, "it is not in this build"]


def available_tiers() -> list[str]:
    """The names that this machine can run, best first."""
    return [name for name in PRIORITY if not _refusals(TIERS[name])]


@cache
def _runnable(name: str, source: str) -> str:
    if name == "auto":
        best = available_tiers()[0]
        if not TIERS[best].compiled:
            cause = "the C library was built with no tier that this CPU runs" if _native() else _no_library()
            warnings.warn(f"running on the slow numba tier: {cause}", RuntimeWarning, stacklevel=2)
        return best
    if name not in TIERS:
        raise ValueError(f"{source} {name!r} is unknown; this machine runs {', '.join(available_tiers())}")
    if reasons := _refusals(TIERS[name]):
        raise ValueError(f"{source} {name!r} cannot run here: {'; '.join(reasons)}")
    return name


def select(tier: str | None) -> Tier:
    """The named tier; else that of INTATTN_TIER; else the first in priority order that can run."""
    if tier is None:
        return TIERS[_runnable(os.environ.get("INTATTN_TIER") or "auto", "INTATTN_TIER: tier")]
    if not isinstance(tier, str):
        raise TypeError(f"tier must be a name, not {type(tier).__name__}")
    return TIERS[_runnable(tier, "tier")]


@cache
def backend_of(tier: Tier) -> Backend:
    """The kernels of a tier that `select` gave."""
    native = _native()
    if native and tier.compiled:
        return native.NativeBackend(tier.name)
    from ..reference.backend import ReferenceBackend

    return ReferenceBackend()


def backend(tier: str | None) -> Backend:
    return backend_of(select(tier))


def thread_count(threads: int | None) -> int:
    """The given count; else INTATTN_THREADS; else the cores that affinity and the cgroup quota allow."""
    if threads is not None:
        return integer(threads, "threads", 1, MAX_THREADS)
    if setting := os.environ.get("INTATTN_THREADS"):
        if not setting.strip().isdecimal():
            raise ValueError(f"INTATTN_THREADS must be a whole number, not {setting!r}")
        return integer(int(setting), "INTATTN_THREADS", 1, MAX_THREADS)
    native = _native()
    return native.default_threads() if native else 1


@dataclass(frozen=True)
class Explanation:
    tier: str | None  # None if the tier that was asked for cannot run
    fast_paths: list[str]
    refused_paths: dict[str, list[str]]  # by site
    refused_tiers: dict[str, list[str]]

    def __str__(self) -> str:
        lines = [f"tier: {self.tier or 'none'}", f"fast paths: {', '.join(self.fast_paths) or 'none'}"]
        lines += [f"{site} takes its general form: {'; '.join(why)}" for site, why in self.refused_paths.items()]
        lines += [f"{name} cannot run: {'; '.join(why)}" for name, why in self.refused_tiers.items()]
        return "\n".join(lines)


def explain(
    *,
    head_dim: int = 64,
    dtype: object = "float32",
    precision: str = "auto",
    page_size: int = 16,
    kinds: Iterable[str] = (),
    tier: str | None = None,
) -> Explanation:
    """The tier that would serve such attention, the sites on their fast path, and every reason for each refusal.

    `kinds` are from causal, window, mask, bias, softcap, sinks and scores. `precision` may also be "q31", for keys
    with ratios; those that choose between int8 and wide are explained by their int8 rows.
    """
    dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name  # type: ignore[call-overload]
    if dtype_name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(sorted(DTYPES))}, not {dtype_name!r}")
    if precision not in (known := (*CHOOSING_PRECISIONS, *PRECISIONS)):
        raise ValueError(f"precision must be one of {', '.join(known)}, not {precision!r}")
    kinds = frozenset([kinds] if isinstance(kinds, str) else kinds)
    if unknown := kinds - KINDS:
        raise ValueError(f"kinds holds {min(map(repr, unknown))}, which is not one of {', '.join(sorted(KINDS))}")
    request = CallKind(
        dtype_name,
        "int8" if precision in CHOOSING_PRECISIONS else precision,
        integer(head_dim, "head_dim", 1, MAX_HEAD_DIM),
        check_page_size(page_size),
        kinds,
    )
    refused_tiers = {name: reasons for name in PRIORITY if (reasons := _refusals(TIERS[name]))}
    if (tier or os.environ.get("INTATTN_TIER")) in refused_tiers:
        return Explanation(None, [], {}, refused_tiers)
    chosen = select(tier)
    refused = chosen.refusals(request)
    return Explanation(chosen.name, [site for site in ATTENTION_SITES if site not in refused], refused, refused_tiers)


def check_page_size(page_size: int) -> int:
    if integer(page_size, "page_size", 16, 2**20) % 16:
        raise ValueError(f"page_size must be a multiple of 16, not {page_size}")
    return int(page_size)

"""What each tier needs from the CPU, and which attention requests its fast paths accept.

The dispatch holds a site to its general form wherever its declaration refuses. The kernels check their own guards
too, so a wrong declaration costs speed but changes no bit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MAX_HEAD_DIM = 32768
DTYPES = frozenset({"float32", "float16", "bfloat16", "float64"})
# "mask" only hides keys, as a boolean or padding mask does; "bias" also moves the scores of those it shows.
KINDS = frozenset({"causal", "window", "mask", "bias", "softcap", "sinks", "scores"})
PRECISIONS = ("int8", "wide", "fast", "q31")  # q31: int8 keys with per-channel ratios
CHOOSING_PRECISIONS = ("auto", "careful", "auto1")  # each row gets int8 or wide
ATTENTION_SITES = ("score", "softmax", "prob_v", "requant")


class CallKind(NamedTuple):
    dtype: str
    precision: str
    head_dim: int
    page_size: int
    kinds: frozenset[str]


@dataclass(frozen=True, eq=False)
class FastPath:
    max_head_dims: Mapping[str, int]  # by the precisions that it accepts
    kinds: frozenset[str] = KINDS
    dtypes: frozenset[str] = DTYPES
    page_multiple: int = 16

    def refusals(self, request: CallKind) -> list[str]:
        reasons = [f"does not take {kind}" for kind in sorted(request.kinds - self.kinds)]
        if request.dtype not in self.dtypes:
            reasons.append(f"does not take {request.dtype}")
        if request.precision not in self.max_head_dims:
            reasons.append(f"does not take precision {request.precision}")
        elif request.head_dim > (limit := self.max_head_dims[request.precision]):
            reasons.append(f"head_dim {request.head_dim} is past {limit}, its limit at {request.precision}")
        if request.page_size % self.page_multiple:
            reasons.append(f"page_size {request.page_size} is not a multiple of {self.page_multiple}")
        return reasons


@dataclass(frozen=True, eq=False)
class Tier:
    name: str
    features: frozenset[str]
    fast_paths: Mapping[str, FastPath]
    compiled: bool = True

    def refusals(self, request: CallKind) -> dict[str, list[str]]:
        """The sites that keep to their general form for this request, and why."""
        none = [f"the {self.name} tier has no fast paths"]
        reasons = {s: self.fast_paths[s].refusals(request) if s in self.fast_paths else none for s in ATTENTION_SITES}
        return {site: why for site, why in reasons.items() if why}


# The SIMD tiers are one set of kernel bodies, so their guards are the same.
_SIMD = {
    "score": FastPath({"int8": MAX_HEAD_DIM, "wide": 512, "fast": MAX_HEAD_DIM, "q31": 512}),
    "softmax": FastPath({"int8": 576, "fast": MAX_HEAD_DIM, "q31": 512}, kinds=KINDS - {"scores"}),
    "prob_v": FastPath(dict.fromkeys(PRECISIONS, MAX_HEAD_DIM)),
    "requant": FastPath({"int8": MAX_HEAD_DIM, "fast": MAX_HEAD_DIM, "q31": MAX_HEAD_DIM}),
}

TIERS = {
    tier.name: tier
    for tier in (
        Tier("amx", frozenset({"avx2", "avx512", "avx512vnni", "amx"}), _SIMD),
        Tier("avx512vnni", frozenset({"avx2", "avx512", "avx512vnni"}), _SIMD),
        Tier("avxvnni", frozenset({"avx2", "avxvnni"}), _SIMD),
        Tier("avx512", frozenset({"avx2", "avx512"}), _SIMD),
        Tier("avx2", frozenset({"avx2"}), _SIMD),
        Tier("sse2", frozenset({"sse2"}), _SIMD),
        Tier("neon", frozenset({"neon"}), _SIMD),
        Tier("wasm", frozenset({"simd128"}), _SIMD),
        Tier("scalar", frozenset(), {}),
        Tier("numba", frozenset(), {}, compiled=False),
    )
}
PRIORITY = tuple(TIERS)

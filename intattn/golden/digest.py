"""Hashes each section's results, and compares the hashes with their pins."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import tiers
from ..backend import Array
from ..fixed import ARITHMETIC_VERSION
from . import attention, conversions, encoders, fast_attention, fast_rows, lanes, mixers, models, sites

Section = Callable[[str, int], Iterable[Array | bytes]]  # of a tier and a thread count

_FIRST_ENCODERS = ("bert", "roberta", "xlm-roberta")
_LATER_ENCODERS = ("mpnet", "nomic_bert", "distilbert", "modernbert", "qwen3", "gemma3_text")
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
_FAST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2")
_LATER_FAMILIES = (
    "smollm3",
    "granite",
    "olmo2",
    "phi3",
    "ministral",
    "gpt2",
    "granitemoe",
    "qwen3_moe",
    "lfm2",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma4_text",
)

_FIRST_SECTIONS: dict[str, Section] = {
    "rows.tables": sites.tables,
    "rows.prob_v": sites.prob_v,
    "rows.requant": sites.requant,
    "rows.softmax": sites.softmax,
    "rows.score": sites.score,
    "attention.auto": partial(attention.tensors, "auto1"),
    **{f"attention.{precision}": partial(attention.tensors, precision) for precision in ("int8", "wide")},
    "attention.caches": attention.caches,
    "attention.ratios": attention.ratios,
    **{f"model.{family}": partial(models.small_model, family) for family in _FIRST_FAMILIES},
}
_ADDED_SECTIONS: dict[str, Section] = {
    "model.long_pass": models.long_pass,
    "attention.careful": attention.careful,
    "adapter.merge": models.merged_adapter,
    "attention.biases": partial(lanes.results, lanes.biases),
    "attention.softcaps": partial(lanes.results, lanes.softcaps),
    "attention.shapes": partial(lanes.results, lanes.shapes),
    "weights.fit8": partial(models.fitted_model, "fit8", "llama"),
    "weights.fit6": partial(models.fitted_model, "fit6", "gemma3_text"),
    "weights.fit4": partial(models.fitted_model, "fit4", "mistral"),
    **{f"encoder.{family}": partial(encoders.small_encoder, family) for family in _FIRST_ENCODERS},
}
_ADDED2_SECTIONS: dict[str, Section] = {
    "attention.measured": attention.measured,
    "attention.residuals": attention.residuals,
    "rows.fast": fast_rows.layers,
    "attention.fast": fast_attention.tensors,
    "attention.fine_rows": fast_attention.fine_rows,
    **{f"model.fast.{family}": partial(models.fast_model, family) for family in _FAST_FAMILIES},
    **{f"encoder.fast.{family}": partial(encoders.fast_encoder, family) for family in _FIRST_ENCODERS},
    **{f"model.{family}": partial(conversions.default_model, family) for family in _LATER_FAMILIES},
    **{
        f"model.int8.{family}": partial(conversions.plain_model, family)
        for family in ("olmo2", "gpt2", "qwen3_moe", "gemma4_text")
    },
    **{f"encoder.{family}": partial(encoders.later_encoder, family) for family in _LATER_ENCODERS},
    "model.windows": models.freed_windows,
    "mixers.convolution": mixers.convolutions,
    "mixers.delta_net": mixers.delta_nets,
    "mixers.output_gate": mixers.output_gates,
    "experts.routing": conversions.routing,
    "weights.even8": conversions.needs,
    "weights.default": conversions.defaults,
    "weights.fit4.experts": partial(models.fitted_model, "fit4", "granitemoe"),
}
# By the name of their total. A release's total never changes, so a new section goes in a group that none has.
GROUPS = {"global": _FIRST_SECTIONS, "added": _ADDED_SECTIONS, "added2": _ADDED2_SECTIONS}

# A wheel carries the pins; a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "pins"
PINS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "golden"


def sha256(results: Iterable[Array | bytes]) -> str:
    """Each result counts with its type and extent, and in little-endian order."""
    hasher = hashlib.sha256()
    for result in results:
        if isinstance(result, bytes):
            hasher.update(f"bytes {len(result)}\n".encode() + result)
        else:
            words = result.view(f"u{result.itemsize}").astype(f"<u{result.itemsize}")
            hasher.update(f"{result.dtype.name} {list(result.shape)}\n".encode() + words.tobytes())
    return hasher.hexdigest()


def section_digests(sections: dict[str, Section], tier: str, threads: int) -> dict[str, str]:
    return {name: sha256(section(tier, threads)) for name, section in sections.items()}


def total_digest(sections: dict[str, str]) -> str:
    return sha256(f"{name} {digest}".encode() for name, digest in sorted(sections.items()))


def pins_name(group: str) -> str:
    return "digest" if group == "global" else f"digest-{group}"


def read_pins(name: str) -> dict[str, Any]:
    path = PINS / f"{name}.json"
    try:
        pins = json.loads(path.read_bytes())
        version, pins["sections"] = pins["arithmetic_version"], dict(pins["sections"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a file of pinned digests") from None
    if version != ARITHMETIC_VERSION:
        raise ValueError(f"{path} pins arithmetic version {version!r}, but this is version {ARITHMETIC_VERSION}")
    return pins


@dataclass(frozen=True)
class Group:
    """Sections that have one total."""

    sections: dict[str, str]
    pinned: dict[str, str]

    @property
    def total(self) -> str:
        return total_digest(self.sections)

    @property
    def differing(self) -> list[str]:
        """A section that only one side has differs too."""
        return [name for name in self.sections | self.pinned if self.sections.get(name) != self.pinned.get(name)]


@dataclass(frozen=True)
class Report:
    tier: str
    groups: dict[str, Group]

    @property
    def differing(self) -> list[str]:
        return [name for group in self.groups.values() for name in group.differing]

    def summary(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"tier": self.tier}
        for name, group in self.groups.items():
            fields |= {"sections" if name == "global" else f"{name}_sections": group.sections, name: group.total}
        return fields | {"differing": self.differing}


def check(*, tier: str | None = None, threads: int | None = None) -> Report:
    tier, threads = tiers.select(tier).name, tiers.thread_count(threads)
    pins = {name: read_pins(pins_name(name))["sections"] for name in GROUPS}
    return Report(tier, {name: Group(section_digests(GROUPS[name], tier, threads), pins[name]) for name in GROUPS})

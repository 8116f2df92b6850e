"""Hashes each section's results, and compares the hashes with their pins."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import tiers
from ..attend import PRECISIONS
from ..backend import Array
from ..fixed import ARITHMETIC_VERSION
from ..runtime.checkpoint.families import FAMILIES
from . import attention, models, sites

# A section takes a tier and a thread count.
SECTIONS: dict[str, Callable[[str, int], Iterable[Array | bytes]]] = {
    "rows.tables": sites.tables,
    "rows.prob_v": sites.prob_v,
    "rows.requant": sites.requant,
    "rows.softmax": sites.softmax,
    "rows.score": sites.score,
    **{f"attention.{precision}": partial(attention.tensors, precision) for precision in PRECISIONS},
    "attention.caches": attention.caches,
    "attention.ratios": attention.ratios,
    **{f"model.{family}": partial(models.small_model, family) for family in FAMILIES},
}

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


def section_digests(tier: str, threads: int) -> dict[str, str]:
    return {name: sha256(section(tier, threads)) for name, section in SECTIONS.items()}


def global_digest(sections: dict[str, str]) -> str:
    return sha256(f"{name} {digest}".encode() for name, digest in sorted(sections.items()))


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
class Report:
    tier: str
    sections: dict[str, str]
    pinned: dict[str, str]

    @property
    def differing(self) -> list[str]:
        """A section that only one side has differs too."""
        return [name for name in self.sections | self.pinned if self.sections.get(name) != self.pinned.get(name)]

    def summary(self) -> dict[str, Any]:
        whole = global_digest(self.sections)
        return {"tier": self.tier, "sections": self.sections, "global": whole, "differing": self.differing}


def check(*, tier: str | None = None, threads: int | None = None) -> Report:
    tier, threads, pinned = tiers.select(tier).name, tiers.thread_count(threads), read_pins("digest")["sections"]
    return Report(tier, section_digests(tier, threads), pinned)

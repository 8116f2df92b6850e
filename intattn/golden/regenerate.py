"""Writes every pin from the numba reference: `python -m intattn.golden.regenerate FOLDER [NAME...]`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..fixed import ARITHMETIC_VERSION
from ..runtime.loading.loader import DEFAULT_MODEL, from_source
from ..runtime.model import Model
from ..runtime.sources.checkpoint import Checkpoint
from .digest import GROUPS, Section, pins_name, read_pins, section_digests, sha256, total_digest
from .models import real_model_logits

REFERENCE = "numba"


def real_model_sections(model: Model) -> dict[str, str]:
    return {"converted": model.digest, "logits": sha256([real_model_logits(model)])}


def _digest(sections: dict[str, Section], total: str) -> dict[str, Any]:
    digests = section_digests(sections, REFERENCE, 1)
    return {"sections": digests, total: total_digest(digests)}


def _real_model() -> dict[str, Any]:
    """Converted here, since the cached file may be another tier's work."""
    source = Checkpoint.open(DEFAULT_MODEL, read_pins("real-model")["revision"])
    model = from_source(source, name=source.name, text=source.text_assets, tier=REFERENCE)
    return {"model": source.name, "revision": source.revision, "sections": real_model_sections(model)}


FILES: dict[str, Callable[[], dict[str, Any]]] = {
    **{pins_name(name): partial(_digest, sections, name) for name, sections in GROUPS.items()},
    "real-model": _real_model,
}


def regenerate(folder: str, *names: str) -> None:
    for name in names or FILES:
        path, pins = Path(folder, f"{name}.json"), {"arithmetic_version": ARITHMETIC_VERSION} | FILES[name]()
        path.write_text(json.dumps(pins, indent=2) + "\n", encoding="utf-8", newline="\n")
        print(f"wrote {path}", flush=True)


if __name__ == "__main__":
    regenerate(*sys.argv[1:])

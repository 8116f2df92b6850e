"""The digest chain of a generation. docs/receipts.md specifies it."""

import struct
import sys
from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from ...backend import Array
from ...fixed import ARITHMETIC_VERSION
from ..identity import Identity
from ..tables.versions import SETTING_FIELDS

_NUMBERS = ("max_tokens", "top_k", "seed", "temperature", "top_p", "min_p", "repetition_penalty")


def first_link(model: Identity, settings: dict[str, Any], context: int | None, prompt: Sequence[int]) -> bytes:
    """Of the settings as a receipt stores them. Those past the first nine are hashed unseen, so none is left out."""
    later = {name: value for name, value in settings.items() if SETTING_FIELDS[name].since > 1}
    if context is not None:
        later["context"] = context
    hasher = blake3(b"intattn receipt" + struct.pack("<II", 2 if later else 1, ARITHMETIC_VERSION) + model.key)
    hasher.update(struct.pack("<3Q4dI", *(settings[name] for name in _NUMBERS), len(settings["stop"])))
    for stop in settings["stop"]:
        hasher.update(_counted_text(stop))
    hasher.update(_counted_ids(settings["stop_tokens"]))
    hasher.update(_counted_ids(prompt))
    for name in sorted(later):
        hasher.update(_counted_text(name) + _encoded(later[name]))
    return hasher.digest()


def next_link(link: bytes, logits_hash: bytes, token: int, mask: bytes | None = None) -> bytes:
    mask_hash = b"" if mask is None else blake3(mask).digest()
    return blake3(link + logits_hash + mask_hash + token.to_bytes(4, "little")).digest()


def hash_logits(logits: Array) -> bytes:
    return blake3((logits if sys.byteorder == "little" else logits.byteswap()).data.cast("B")).digest()


def _encoded(value: int | float | str | list[Any]) -> bytes:
    """Not as JSON, whose spelling of a real number C could not match with integers alone."""
    if isinstance(value, str):
        return _counted_text(value)
    if isinstance(value, list):
        return struct.pack("<I", len(value)) + b"".join(map(_encoded, value))
    return struct.pack("<d" if isinstance(value, float) else "<q", value)


def _counted_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<I{len(ids)}I", len(ids), *ids)


def _counted_text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<I", len(data)) + data

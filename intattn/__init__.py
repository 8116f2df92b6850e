"""Bit-exact integer attention for CPU inference, and a small-LLM runtime on top of it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import rows
    from .attend import attention
    from .cache import KVCache, PagePool
    from .fixed import ARITHMETIC_VERSION
    from .runtime.architectures.reading import DEFAULT_ENCODER, DEFAULT_MODEL
    from .runtime.audit.diff import diff
    from .runtime.decoding.batch import Batch
    from .runtime.decoding.generation import Generation, Scored
    from .runtime.decoding.sequence import Sequence
    from .runtime.decoding.stream import Stream
    from .runtime.encoder import Encoder
    from .runtime.formats.receipt import ReceiptError, UncheckedReceiptError
    from .runtime.loading.loader import load, load_encoder
    from .runtime.model import Model
    from .runtime.text.encoder_text import Tokenized
    from .tiers import available_tiers, explain
    from .varlen import attention_varlen

    __version__: str

# Each name is imported on first use, so that attention does not pay for the runtime, nor `--help` for numpy.
_HOMES = {
    "ARITHMETIC_VERSION": "fixed",
    "Batch": "runtime.decoding.batch",
    "DEFAULT_ENCODER": "runtime.architectures.reading",
    "DEFAULT_MODEL": "runtime.architectures.reading",
    "Encoder": "runtime.encoder",
    "Generation": "runtime.decoding.generation",
    "KVCache": "cache",
    "Model": "runtime.model",
    "PagePool": "cache",
    "ReceiptError": "runtime.formats.receipt",
    "Scored": "runtime.decoding.generation",
    "Sequence": "runtime.decoding.sequence",
    "Stream": "runtime.decoding.stream",
    "Tokenized": "runtime.text.encoder_text",
    "UncheckedReceiptError": "runtime.formats.receipt",
    "attention": "attend",
    "attention_varlen": "varlen",
    "available_tiers": "tiers",
    "diff": "runtime.audit.diff",
    "explain": "tiers",
    "load": "runtime.loading.loader",
    "load_encoder": "runtime.loading.loader",
}

__all__ = [
    "ARITHMETIC_VERSION",
    "DEFAULT_ENCODER",
    "DEFAULT_MODEL",
    "Batch",
    "Encoder",
    "Generation",
    "KVCache",
    "Model",
    "PagePool",
    "ReceiptError",
    "Scored",
    "Sequence",
    "Stream",
    "Tokenized",
    "UncheckedReceiptError",
    "attention",
    "attention_varlen",
    "available_tiers",
    "diff",
    "explain",
    "load",
    "load_encoder",
    "rows",
]


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version(__name__)
    except metadata.PackageNotFoundError:
        return "0+uninstalled"


def _resolve(name: str) -> Any:
    if name == "__version__":
        value: Any = _version()
    elif name == "rows":
        value = importlib.import_module(".rows", __name__)
    elif name in _HOMES:
        value = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


if not TYPE_CHECKING:  # a type checker would take it as leave to use any name
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])

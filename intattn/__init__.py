"""Bit-exact integer attention for CPU inference, and a small-LLM runtime on top of it."""

from . import rows
from .attend import attention
from .cache import KVCache, PagePool
from .fixed import ARITHMETIC_VERSION
from .tiers import available_tiers, explain

__all__ = ["ARITHMETIC_VERSION", "KVCache", "PagePool", "attention", "available_tiers", "explain", "rows"]

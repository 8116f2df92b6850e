"""The calls of `bench attention`, by name."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import numpy as np

from ...backend import Array
from ...runtime.accuracy.float_model import FloatModel
from ...runtime.sources.checkpoint import Checkpoint
from ...runtime.text.tokenizer import Tokenizer
from ..harness.problem import Operands, Problem, random_operands
from ..harness.shapes import ATTENTION_SHAPES
from ..harness.texts import python_manual


class Case(NamedTuple):
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    group: int = 1  # query heads for each KV head
    mask: Literal["padding", "boolean", "bias"] | None = None
    causal: bool = False
    softcap: float = 0.0
    window: int = -1
    cached: bool = False  # we take it through `KVCache.attend`
    operands: Operands | None = None  # None is unit normals

    def shape(self) -> str:
        heads = self.heads if self.group == 1 else f"{self.heads}/{self.heads // self.group}"
        tokens = self.keys if self.queries == self.keys else f"{self.queries} on {self.keys}"
        return f"{self.batch} x {heads} x {tokens} x {self.dim}"

    def problem(self) -> Problem:
        sizes = self.heads, self.heads // self.group, self.dim, self.queries, self.keys, self.batch
        return Problem(*self.operands or random_operands(*sizes), self._mask(), self.causal, self.softcap, self.window)

    def _mask(self) -> Array | None:
        rng = np.random.default_rng(1)
        if self.mask == "padding":  # up to a quarter of an entry, as in a batch that was sorted by length
            lengths = np.linspace(0.75 * self.keys, self.keys, self.batch).astype(int)
            return np.arange(self.keys) < lengths[:, None, None, None]
        if self.mask == "boolean":  # scattered, so that no block of keys can be skipped
            return rng.random((1, 1, self.queries, self.keys)) < 0.75
        if self.mask == "bias":
            return rng.standard_normal((1, self.heads, self.queries, self.keys), np.float32)
        return None


ORDINARY = [
    Case("short-dim32", 16, 12, 32, 32, 32),
    Case("short-dim64", 16, 12, 32, 32, 64),
    Case("encoder-dim32", 16, 12, 128, 128, 32),
    Case("encoder-128", 8, 12, 128, 128, 64),
    Case("encoder-1024", 1, 12, 1024, 1024, 64),
    Case("vision", 4, 12, 197, 197, 64),
    Case("dim80", 2, 16, 257, 257, 80),
    Case("dim96", 1, 16, 512, 512, 96, causal=True),
    Case("dim128", 1, 16, 512, 512, 128),
    Case("dim256", 1, 8, 512, 512, 256),
    Case("padding-mask", 8, 12, 128, 128, 64, mask="padding"),
    Case("boolean-mask", 1, 12, 512, 512, 64, mask="boolean"),
    Case("float-bias", 1, 12, 512, 512, 64, mask="bias"),
    Case("cross", 1, 8, 64, 1500, 64),
    Case("causal", 1, 32, 256, 256, 64, causal=True),
    Case("grouped", 1, 16, 1024, 1024, 128, group=2, causal=True),
    Case("long", 1, 4, 4096, 4096, 64),
    Case("long-causal", 1, 14, 4096, 4096, 64, group=7, causal=True),
    Case("softcap", 1, 12, 1024, 1024, 64, causal=True, softcap=50.0),
    Case("window", 1, 12, 1024, 1024, 64, causal=True, window=255),
    Case("one-query", 1, 32, 1, 1024, 64),
]
CACHED = [
    Case(f"cache-{keys}-dim{dim}", 1, heads, 1, keys, dim, group, cached=True)
    for heads, dim, group in ((14, 64, 7), (16, 128, 2))
    for keys in (16, 128, 1024, 8192)
] + [Case("cache-32768-dim64", 1, 14, 1, 32768, 64, 7, cached=True)]


def _prefill(label: str, heads: int, kv_heads: int, tokens: int, dim: int) -> Case:
    return Case(f"{label}-prefill-{tokens}", 1, heads, tokens, tokens, dim, heads // kv_heads, causal=True)


def _decode(label: str, heads: int, kv_heads: int, keys: int, dim: int) -> Case:
    return Case(f"{label}-decode-{keys}", 1, heads, 1, keys, dim, heads // kv_heads, cached=True)


def at_shape(shape: str, lengths: Sequence[int], depths: Sequence[int]) -> list[Case]:
    """The prefills and decodes of a model in ATTENTION_SHAPES."""
    config = ATTENTION_SHAPES[shape]
    sizes = [(_prefill, tokens) for tokens in lengths] + [(_decode, keys) for keys in depths]
    return [make(shape, config.heads, config.kv_heads, size, config.head_dim) for make, size in sizes]


def captured(checkpoint: Checkpoint, tokens: int) -> list[Case]:
    """A prefill and a decode of the middle layer, as the float model reads Python's own manual."""
    config, tokens = checkpoint.config, min(tokens, checkpoint.config.context)
    ids = Tokenizer(checkpoint.text_assets).encode(python_manual()[: 8 * tokens])
    found: list[Array] = []

    def observe(layer: int, *operands: Array) -> None:
        if layer == config.layers // 2:
            found.extend(np.ascontiguousarray(x[None], np.float32) for x in operands)
            raise StopIteration  # the later layers are not needed

    with suppress(StopIteration):
        FloatModel(checkpoint).hidden(np.resize(ids, tokens), on_attention=observe)
    (q, k, v), sizes = found, ("captured", config.heads, config.kv_heads, tokens, config.head_dim)
    return [
        _prefill(*sizes)._replace(operands=(q, k, v)),
        _decode(*sizes)._replace(operands=(q[:, :, -1:].copy(), k, v)),
    ]


def chosen(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    """Those whose names fit one of these shell patterns, each of which must fit some."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            raise ValueError(f"--cases has {pattern!r}; these parts have {', '.join(c.name for c in cases) or 'none'}")
    return [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]

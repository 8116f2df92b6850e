"""A converted model on one tier: its packed weights, its page pools, and forward passes over them."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ... import tiers
from ...backend import (
    ROW_MULTIPLE,
    STAGES,
    Array,
    Layer,
    Matrix,
    Network,
    Options,
    Placement,
    Rows,
    StoreShape,
    Vector,
    aligned_zeros,
    padded_width,
)
from ...fixed import Scale, scale_pair, square_root
from ..config import Config
from ..formats.tensors import MATRICES, layer_norms, matrix_shapes
from .rope import RopeTable, attention_factor

PAGE_SIZE = 16
LOGIT_SCALE = Fraction(1, 2**16)  # nats


# Tokens that continue one sequence, how many come before them, and pages enough for both.
Chunk = tuple[Sequence[int], int, Sequence[int]]


class Engine:
    """Not for two threads at once: its owner holds a lock, and decides which sequence has which page."""

    def __init__(
        self, config: Config, tensors: Iterable[tuple[str, Array]], tier: str | None, threads: int | None
    ) -> None:
        """`tensors` follow `schema(config)`. Matrices are packed as they come, so that none is held twice."""
        self.config, self.tier, self.threads = config, tiers.select(tier), tiers.thread_count(threads)
        self.backend = tiers.backend(self.tier.name)
        self.pages = 0
        sizes = {
            f"{name}.codes": padded_width(rows, ROW_MULTIPLE) * width
            for name, (rows, width) in matrix_shapes(config).items()
        }
        # In reading order, so that the CPU's prefetch runs on into the next matrix.
        rooms = dict(zip(sizes, aligned_zeros(list(sizes.values())), strict=True))
        self._tensors: dict[str, Any] = {
            name: self.backend.pack(tensor, rooms[name]) if name in rooms else tensor for name, tensor in tensors
        }
        # What each token reads.
        self.weight_bytes = sum(sizes.values()) - (0 if config.tied_head else sizes["embedding.codes"])
        self._ropes = [RopeTable(rope, config.head_dim) for rope in config.ropes]
        layers = tuple(self._layer(index) for index in range(config.layers))
        self.stores = [layer.store for layer in layers]
        network = Network(
            hidden=config.hidden,
            mlp=config.mlp,
            heads=config.heads,
            embedding=self._matrix("embedding"),
            embedding_scale=scale_pair(square_root(Fraction(config.hidden)) if config.scale_embedding else 1),
            layers=layers,
            final_norm=self._vector("final_norm"),
            head=self._matrix("embedding" if config.tied_head else "head"),
            eps=config.norm_eps,
            activation=config.activation,
            logit_softcap=config.logit_softcap,
        )
        self._forward = self.backend.forward(network)

    def grow(self, pages: int) -> None:
        """Raises the number of pages in every layer's pool."""
        if pages > self.pages:
            for store in self.stores:
                store.grow(pages * PAGE_SIZE)
            self.pages = pages

    def begin(self, chunks: Sequence[Chunk]) -> "Pass":
        """One pass for all the chunks, at most one a sequence. Its rows are their tokens in order."""
        # Plain loops on lists: the weights have emptied the caches, so each kind of operation costs as if new.
        tokens: list[int] = []
        spans: list[int] = []
        pages: list[int] = []
        for new, start, table in chunks:
            end = start + len(new)
            if not 0 <= start < end <= len(table) * PAGE_SIZE:
                raise ValueError("a chunk is empty, or its pages are too few")
            spans += 0, len(tokens), len(new), end, start, len(pages)
            tokens += new
            pages += table
        if min(tokens) < 0 or max(tokens) >= self.config.vocab:
            raise ValueError("a chunk names a token outside the vocabulary")
        if min(pages) < 0 or max(pages) >= self.pages:
            raise ValueError("a chunk names a page outside the pools")
        turns = []
        for rope in self._ropes:
            for new, start, _ in chunks:
                turns.append(rope.run(start, start + len(new)))
        placement = Placement(turns[0] if len(turns) == 1 else np.concatenate(turns), spans, pages, PAGE_SIZE)
        return Pass(self, tokens, placement, decoding=len(tokens) == len(chunks))

    def stage_nanoseconds(self) -> dict[str, int]:
        """Where the C kernels' wall time has gone so far."""
        return dict(zip(STAGES, self._forward.nanoseconds.tolist(), strict=True))

    def _vector(self, name: str) -> Vector:
        return Vector(self._tensors[f"{name}.codes"], (2**30, int(self._tensors[f"{name}.exponent"][0]) - 30))

    def _matrix(self, name: str) -> Matrix:
        packed, row_scales, exponent = (self._tensors[f"{name}.{part}"] for part in ("codes", "row_scales", "exponent"))
        bias = self._vector(f"{name}_bias") if f"{name}_bias.codes" in self._tensors else None
        return Matrix(packed, row_scales, int(exponent[0]), bias)

    def _layer(self, index: int) -> Layer:
        config, prefix = self.config, f"layers.{index}."
        ratios = np.tile(self._tensors[prefix + "ratios"], (config.kv_heads, 1)) if config.qk_norm else None
        wide = bool(self._tensors["wide_layers"][index]) and ratios is None
        rope, window = config.layer_ropes[index], config.layer_windows[index]
        scale = attention_factor(config.ropes[rope]) ** 2 / square_root(Fraction(config.score_divisor))
        kinds = {"causal": True, "window": window >= 0, "softcap": config.score_softcap > 0}
        precision = "wide" if wide else "q31" if config.qk_norm else "int8"
        request = tiers.Request("float32", precision, config.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        return Layer(
            **{name: self._matrix(prefix + name) for name in MATRICES},  # type: ignore[arg-type]
            **{name: self._vector(prefix + name) for name in layer_norms(config)},  # type: ignore[arg-type]
            store=self.backend.store(StoreShape(config.kv_heads, config.head_dim, config.head_dim, wide, ratios)),
            options=Options(
                float(Scale.from_float(scale)),
                config.score_softcap,
                left=window,
                right=0,
                scalar_sites=frozenset(self.tier.refusals(request)),
            ),
            rope=rope,
        )


class Pass:
    """Tokens on their way through the layers. Each layer writes their keys and values to the chunks' pages."""

    def __init__(self, engine: Engine, tokens: list[int], placement: Placement, *, decoding: bool) -> None:
        """`decoding` says that each token is its sequence's only one, and so is likely to be asked for logits."""
        self._engine, self._tokens, self._placement, self._decoding = engine, tokens, placement, decoding
        self.rows, self.layers_left = len(tokens), engine.config.layers
        self.all_logits: Array | None = None

    def run(self, layers: int | None = None) -> None:
        """Advances by that many layers, or by all that are left."""
        engine, left = self._engine, self.layers_left
        first, count = engine.config.layers - left, left if layers is None else min(layers, left)
        if self._decoding and count == engine.config.layers:
            # One call, since Python starts from cold caches after each that reads weights.
            self.all_logits = engine._forward.decode(self._tokens, self._placement, engine.threads)
        elif count > 0:
            if not first:
                self._hidden = engine._forward.embed(self._tokens)
            engine._forward.run(self._hidden, self._placement, first, first + count, engine.threads)
        self.layers_left -= count

    def logits(self, rows: slice | list[int]) -> Array:
        """int32 [rows, vocab] in units of LOGIT_SCALE, once no layer is left."""
        if self.all_logits is not None:
            return self.all_logits[rows]
        hidden = Rows(*(np.ascontiguousarray(part[rows]) for part in self._hidden))
        return self._engine._forward.logits(hidden, self._engine.threads)

"""A converted model on one tier: its packed weights, its page pools, and the tier's forward pass over them."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from ... import tiers
from ...backend import (
    STAGES,
    Array,
    Layer,
    Network,
    Options,
    Pair,
    Placement,
    StoreShape,
)
from ...fixed import Scale, scale_pair, square_root
from ..config import Config, Rope
from ..formats.model_file import ModelReader
from ..formats.tensors import MATRICES, layer_norms, matrix_bits, matrix_shapes
from ..formats.versions import PLAIN_PRECISION
from ..formats.weight_formats import WEIGHT_FORMATS
from .gains import balanced_gains
from .packing import PackedTensors
from .rope import RopeTable, attention_factor

PAGE_SIZE = 16
LOGIT_SCALE = Fraction(1, 2**16)  # nats


# Tokens that continue one sequence, how many come before them, and the numbers of pages enough for both.
Chunk = tuple[Sequence[int], int, Array]


class Engine:
    """Not for two threads at once: its owner holds a lock, and decides which sequence has which page."""

    def __init__(
        self,
        config: Config,
        tensors: Iterable[tuple[str, Array]] | ModelReader,
        tier: str | None,
        threads: int | None,
        precision: str = PLAIN_PRECISION,
    ) -> None:
        """`tensors` follow `schema(config)`."""
        self.config, self.tier, self.threads = config, tiers.select(tier), tiers.thread_count(threads)
        self.backend, self.precision = tiers.backend(self.tier.name), precision
        shapes = {name: (*shape, matrix_bits(config, name)) for name, shape in matrix_shapes(config).items()}
        self._tensors = PackedTensors(self.backend, shapes, tensors, self.threads)
        unread = 0 if config.tied_head else self._tensors.matrix("embedding").packed.codes.nbytes
        self.weight_bytes = self._tensors.weight_bytes - unread  # what each token reads
        self._ropes = [RopeTable(rope, config.head_dim) for rope in config.ropes]
        self.final_norm = self._tensors.vector("final_norm")
        self.empty_pools()
        self.token_bytes = sum(store.shape.token_bytes for store in self.stores)  # of keys and values

    def empty_pools(self) -> None:
        """Gives every layer a pool of no pages. No sequence may hold one of the old pages."""
        config = self.config
        layers = tuple(self._layer(index) for index in range(config.layers))
        network = Network(
            hidden=config.hidden,
            mlp=config.mlp,
            heads=config.heads,
            embedding=self._tensors.matrix("embedding"),
            embedding_scale=embedding_scale(config),
            layers=layers,
            final_norm=self.final_norm,
            head=self._tensors.matrix("embedding" if config.tied_head else "head"),
            eps=config.norm_eps,
            activation=config.activation,
            logit_softcap=config.logit_softcap,
            precision=self.precision,
        )
        self.forward, self.stores, self.pages = self.backend.forward(network), [layer.store for layer in layers], 0

    def grow(self, pages: int) -> None:
        """Raises the number of pages in every layer's pool."""
        if pages > self.pages:
            for store in self.stores:
                store.grow(pages * PAGE_SIZE)
            self.pages = pages

    def placement(self, chunks: Sequence[Chunk], ends_only: bool = False) -> Placement:
        """Of one pass over the chunks' tokens in order, with at most one chunk for a sequence."""
        # Plain loops on lists: the weights have emptied the caches, so each kind of operation costs as if new.
        spans: list[int] = []
        tables = []
        first_token = first_page = 0
        for new, start, table in chunks:
            end = start + len(new)
            if not 0 <= start < end <= len(table) * PAGE_SIZE:
                raise ValueError("a chunk is empty, or its pages are too few")
            if min(new) < 0 or max(new) >= self.config.vocab:
                raise ValueError("a chunk names a token outside the vocabulary")
            spans += 0, first_token, len(new), end, start, first_page
            tables.append(table)
            first_token += len(new)
            first_page += len(table)
        turns = []
        for rope in self._ropes:
            for new, start, _ in chunks:
                turns.append(rope.run(start, start + len(new)))
        return Placement(_joined(turns), spans, _joined(tables), PAGE_SIZE, ends_only)

    def stage_nanoseconds(self) -> dict[str, int]:
        """Where the C kernels' wall time has gone so far."""
        return dict(zip(STAGES, self.forward.nanoseconds.tolist(), strict=True))

    def _layer(self, index: int) -> Layer:
        config, prefix = self.config, f"layers.{index}."
        # In an int8 model, ratios overrule the flag.
        is_overruled = config.qk_norm and not WEIGHT_FORMATS[config.weights].is_fitted
        wide = bool(self._tensors["wide_layers"][index]) and not is_overruled
        arithmetic = "wide" if wide else self.precision
        norms = {name: self._tensors.vector(prefix + name) for name in layer_norms(config)}
        ratios = None
        if config.qk_norm and arithmetic == "int8":
            ratios = np.tile(self._tensors[prefix + "ratios"], (config.kv_heads, 1))
        elif config.qk_norm and arithmetic == "fast":
            gains = balanced_gains(norms["q_norm"], norms["k_norm"], self._tensors[prefix + "ratios"])
            norms["q_norm"], norms["k_norm"] = gains
        rope, window = config.layer_ropes[index], config.layer_windows[index]
        kinds = {"causal": True, "window": window >= 0, "softcap": config.score_softcap > 0}
        precision = arithmetic if ratios is None else "q31"
        request = tiers.Request("float32", precision, config.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        return Layer(
            **{name: self._tensors.matrix(prefix + name) for name in MATRICES},  # type: ignore[arg-type]
            **norms,  # type: ignore[arg-type]
            store=self.backend.store(StoreShape(config.kv_heads, config.head_dim, config.head_dim, arithmetic, ratios)),
            options=Options(
                score_scale(config, config.ropes[rope]),
                config.score_softcap,
                left=window,
                right=0,
                scalar_sites=frozenset(self.tier.refusals(request)),
            ),
            rope=rope,
        )


def embedding_scale(config: Config) -> Pair:
    return scale_pair(square_root(Fraction(config.hidden)) if config.scale_embedding else 1)


def score_scale(config: Config, rope: Rope) -> float:
    """A scale, which the float holds exactly."""
    return float(Scale.from_float(attention_factor(rope) ** 2 / square_root(Fraction(config.score_divisor))))


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

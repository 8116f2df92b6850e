"""A converted model on one tier: its packed weights, its page pools, and the tier's forward pass over them."""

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
    Packed,
    Pair,
    Placement,
    StoreShape,
    Vector,
    aligned_zeros,
    packed_width,
    padded_width,
)
from ...fixed import Scale, scale_pair, square_root
from ..config import Config, Rope
from ..formats.model_file import ModelReader
from ..formats.tensors import MATRICES, codes_name, layer_norms, matrix_bits, matrix_shapes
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
    ) -> None:
        """`tensors` follow `schema(config)`. Matrices are packed as they come, so that none is held twice."""
        self.config, self.tier, self.threads = config, tiers.select(tier), tiers.thread_count(threads)
        self.backend = tiers.backend(self.tier.name)
        self.pages = 0
        self._rooms = _rooms(config)
        if isinstance(tensors, ModelReader):
            self._tensors = tensors.read(self._keep, self.threads)
        else:
            self._tensors = {name: self._keep(name, [tensor]) for name, tensor in tensors}
        # What each token reads.
        unread = 0 if config.tied_head else self._rooms[codes_name(config, "embedding")].codes.nbytes
        self.weight_bytes = sum(room.codes.nbytes for room in self._rooms.values()) - unread
        self._ropes = [RopeTable(rope, config.head_dim) for rope in config.ropes]
        layers = tuple(self._layer(index) for index in range(config.layers))
        self.stores = [layer.store for layer in layers]
        self.token_bytes = sum(store.shape.token_bytes for store in self.stores)  # of keys and values
        self.final_norm = self._vector("final_norm")
        network = Network(
            hidden=config.hidden,
            mlp=config.mlp,
            heads=config.heads,
            embedding=self._matrix("embedding"),
            embedding_scale=embedding_scale(config),
            layers=layers,
            final_norm=self.final_norm,
            head=self._matrix("embedding" if config.tied_head else "head"),
            eps=config.norm_eps,
            activation=config.activation,
            logit_softcap=config.logit_softcap,
        )
        self.forward = self.backend.forward(network)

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

    def _keep(self, name: str, pieces: Iterable[Array]) -> Any:
        """A tensor as the tier reads it. Threads may bring different tensors at once."""
        if name not in self._rooms:
            (tensor,) = pieces
            return tensor
        packed, rows = self._rooms[name], 0
        for codes in pieces:
            self.backend.pack(codes, packed, rows)
            rows += len(codes)
        return packed

    def _vector(self, name: str) -> Vector:
        return Vector(self._tensors[f"{name}.codes"], (2**30, int(self._tensors[f"{name}.exponent"][0]) - 30))

    def _matrix(self, name: str) -> Matrix:
        packed = self._tensors[codes_name(self.config, name)]
        row_scales, exponent = (self._tensors[f"{name}.{part}"] for part in ("row_scales", "exponent"))
        bias = self._vector(f"{name}_bias") if f"{name}_bias.codes" in self._tensors else None
        return Matrix(packed, row_scales, int(exponent[0]), bias)

    def _layer(self, index: int) -> Layer:
        config, prefix = self.config, f"layers.{index}."
        # In an int8 model, ratios overrule the flag.
        wide = bool(self._tensors["wide_layers"][index]) and not (config.qk_norm and config.weights == "int8")
        has_ratios = config.qk_norm and not wide
        ratios = np.tile(self._tensors[prefix + "ratios"], (config.kv_heads, 1)) if has_ratios else None
        rope, window = config.layer_ropes[index], config.layer_windows[index]
        kinds = {"causal": True, "window": window >= 0, "softcap": config.score_softcap > 0}
        precision = "wide" if wide else "q31" if config.qk_norm else "int8"
        request = tiers.Request("float32", precision, config.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        return Layer(
            **{name: self._matrix(prefix + name) for name in MATRICES},  # type: ignore[arg-type]
            **{name: self._vector(prefix + name) for name in layer_norms(config)},  # type: ignore[arg-type]
            store=self.backend.store(StoreShape(config.kv_heads, config.head_dim, config.head_dim, wide, ratios)),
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


def _rooms(config: Config) -> dict[str, Packed]:
    """For each matrix's codes, in a pass's order, so that the CPU's prefetch runs on into the next matrix."""
    shapes = matrix_shapes(config)
    row_bytes = {name: packed_width(width, matrix_bits(config, name)) for name, (_, width) in shapes.items()}
    runs = aligned_zeros([padded_width(rows, ROW_MULTIPLE) * row_bytes[name] for name, (rows, _) in shapes.items()])
    rooms = {}
    for (name, (_, width)), run in zip(shapes.items(), runs, strict=True):
        codes, energies = run.view(np.int8).reshape(-1, row_bytes[name]), np.zeros(width // 16, np.int32)
        rooms[codes_name(config, name)] = Packed(codes, energies, matrix_bits(config, name))
    return rooms


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

"""A converted model on one tier: its packed weights, its page pools, and the tier's forward pass over them."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from ... import tiers
from ...backend import STAGES, Array, Expert, Layer, Matrix, Network, Options, Pair, Placement, StoreShape
from ...fixed import Scale, scale_pair, square_root
from ..architectures.config import Config, Need, Rope
from ..architectures.layers import LayerSpec, layer_spec
from ..architectures.parts import parts_of
from ..tables.versions import PLAIN_PRECISION
from ..tables.weight_formats import WEIGHT_FORMATS
from .gains import balanced_gains
from .packing import PackedTensors, TensorStream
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
        tensors: TensorStream,
        tier: str | None,
        threads: int | None,
        precision: str = PLAIN_PRECISION,
        only: Sequence[int | None] = (),
    ) -> None:
        """`tensors` follow `schema(config)`; or they are those of `only` some layers, with None for the rest."""
        self.config, self.tier, self.threads = config, tiers.select(tier), tiers.thread_count(threads)
        self.backend, self.precision = tiers.backend(self.tier.name), precision
        numbers = only or (None, *range(config.layers))
        self._specs = [layer_spec(config, number) for number in numbers if number is not None]
        parts = [part for number in numbers for part in parts_of(config, number)]
        self._tensors = PackedTensors(self.backend, parts, tensors, self.threads)
        self._ropes = [RopeTable(rope, config.head_dim) for rope in config.ropes]
        self.empty_pools()
        self.token_bytes = sum(store.shape.token_bytes for store in self.stores)  # of keys and values

    def empty_pools(self) -> None:
        """Gives every layer a pool of no pages. No sequence may hold one of the old pages."""
        config, ends = self.config, self._tensors.bound(None)
        predicted = ends.pop("wide_layers", np.zeros(config.layers))
        if config.qk_norm and WEIGHT_FORMATS[config.weights].method != "fitted":  # its ratios overrule the flag
            predicted = np.zeros(config.layers)
        layers = tuple(self._layer(spec, bool(predicted[spec.number])) for spec in self._specs)
        network = Network(
            hidden=config.hidden,
            heads=config.heads,
            head_dim=config.head_dim,
            layers=layers,
            embedding_scale=embedding_scale(config),
            eps=config.norm_eps,
            activation=config.activation,
            logit_softcap=config.logit_softcap,
            precision=self.precision,
            **{"head": ends.get("embedding")} | ends,
        )
        self.forward, self.stores, self.pages = self.backend.forward(network), [layer.store for layer in layers], 0
        self.weight_bytes = _bytes_of([network.head]) + sum(map(_read_bytes, layers))  # what each token reads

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
            if self.config.learned_positions and end > self.config.context:
                raise ValueError("a chunk goes past the learned positions")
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

    def _layer(self, spec: LayerSpec, is_predicted_wide: bool) -> Layer:
        config, mixer, parts = self.config, spec.mixer, self._tensors.bound(spec.number)
        arithmetic = "wide" if is_predicted_wide or spec.needs & Need.WIDE_ATTENTION else self.precision
        ratios = parts.pop("ratios", None)
        if ratios is not None and arithmetic != "int8" and not is_predicted_wide:
            parts["q_norm"], parts["k_norm"] = balanced_gains(parts["q_norm"], parts["k_norm"], ratios)
        ratios = np.tile(ratios, (mixer.kv_heads, 1)) if ratios is not None and arithmetic == "int8" else None
        kinds = {"causal": True, "window": mixer.window >= 0, "softcap": config.score_softcap > 0}
        precision = arithmetic if ratios is None else "q31"
        request = tiers.CallKind("float32", precision, mixer.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        experts = (
            Expert(*(parts.pop(f"experts.{i}.{name}") for name in Expert._fields)) for i in range(spec.mlp.experts)
        )
        return Layer(
            store=self.backend.store(StoreShape(mixer.kv_heads, mixer.head_dim, mixer.head_dim, arithmetic, ratios)),
            options=Options(
                score_scale(config, config.ropes[mixer.rope]),
                config.score_softcap,
                left=mixer.window,
                right=0,
                scalar_sites=frozenset(self.tier.refusals(request)),
            ),
            rope=mixer.rope,
            fine_inputs=is_predicted_wide or bool(spec.needs & Need.FINE_INPUTS),  # large biases multiply their noise
            skips_input_norms=not spec.input_norm,
            whole_qk_norm=mixer.qk_norm == "whole",
            mlp_kind=spec.mlp.kind,
            mlp_width=spec.mlp.width,
            active_experts=spec.mlp.active,
            softmax_of_all=config.softmax_of_all,
            experts=tuple(experts),
            **parts,
        )


def _bytes_of(matrices: Iterable[Matrix | None]) -> int:
    return sum(matrix.packed.codes.nbytes for matrix in matrices if matrix)


def _read_bytes(layer: Layer) -> int:
    active = (matrix for expert in layer.experts[: layer.active_experts] for matrix in expert)
    return _bytes_of([layer.qkv, layer.out, layer.gate_up, layer.down, layer.router, *active])


def embedding_scale(config: Config) -> Pair:
    root = square_root(Fraction(config.hidden)) if config.scale_embedding else 1
    return scale_pair(root * Fraction(config.embedding_multiplier))


def score_scale(config: Config, rope: Rope) -> float:
    """A scale, which the float holds exactly."""
    return float(Scale.from_float(attention_factor(rope) ** 2 / square_root(Fraction(config.score_divisor))))


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

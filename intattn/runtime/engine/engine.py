"""A converted model on one tier: its packed weights, its caches, and the tier's forward pass over them."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ... import tiers
from ...backend import (
    STAGES,
    Array,
    Expert,
    GroupPlaces,
    Layer,
    Matrix,
    Network,
    Options,
    Pair,
    Placement,
    Segment,
    StateShape,
    Store,
    StoreShape,
    padded_width,
    window_start,
)
from ...fixed import Scale, scale_pair, square_root
from ..architectures.config import Config, Need, Rope
from ..architectures.layers import Attention, Convolution, DeltaNet, LayerSpec, layer_spec
from ..architectures.parts import parts_of
from ..tables.versions import PLAIN_PRECISION
from ..tables.weight_formats import WEIGHT_FORMATS
from .gains import balanced_gains
from .groups import PAGE_SIZE, Groups, KeyGroup, StateGroup, pages_for
from .packing import PackedTensors, TensorStream
from .rope import RopeTable, attention_factor

LOGIT_SCALE = Fraction(1, 2**16)  # nats


class Chunk(NamedTuple):
    """Tokens that continue one sequence, and where its caches lie."""

    tokens: Sequence[int]
    start: int  # how many come before them
    table: Array  # the numbers of pages enough for both
    sliding_table: Array = np.zeros(0, np.int64)  # the same for the layers with a window
    sliding_first: int = 0  # the pages that the last lacks at its start
    states: Sequence[tuple[int, Array]] = ()  # by position: the one that it starts from, and each that it writes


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
        parts = [part for number in numbers for part in parts_of(config, number)]
        self._tensors = PackedTensors(self.backend, parts, tensors, self.threads)
        self._ropes = [RopeTable(*rope) for rope in zip(config.ropes, config.rope_dims, strict=True)]
        self._stores: dict[int, Store] = {}  # by the layer that fills it
        self._state_words = 0

        ends = self._tensors.bound(None)
        predicted = ends.pop("wide_layers", np.zeros(config.layers))
        if config.qk_norm and WEIGHT_FORMATS[config.weights].method != "fitted":  # its ratios overrule the flag
            predicted = np.zeros(config.layers)
        self.layers = tuple(self._layer(layer_spec(config, i), bool(predicted[i])) for i in numbers if i is not None)
        network = Network(
            hidden=config.hidden,
            heads=config.heads,
            layers=self.layers,
            embedding_scale=embedding_scale(config),
            eps=config.norm_eps,
            activation=config.activation,
            logit_softcap=config.logit_softcap,
            precision=self.precision,
            **{"head": ends.get("embedding")} | ends,
        )
        self.forward, windows = self.backend.forward(network), config.layer_windows
        self.groups = Groups(
            KeyGroup([store for number, store in self._stores.items() if windows[number] < 0]),
            KeyGroup([store for number, store in self._stores.items() if windows[number] >= 0], max(windows)),
            StateGroup(self._state_words),
        )
        self.weight_bytes = _bytes_of([network.head]) + sum(map(_read_bytes, self.layers))  # what each token reads

    def placement(self, chunks: Sequence[Chunk], ends_only: bool = False) -> Placement:
        """Of one pass over the chunks' tokens in order, with at most one chunk for a sequence."""
        # Plain loops on lists: the weights have emptied the caches, so each kind of operation costs as if new.
        tokens: list[int] = []
        spans: list[int] = []
        tables, segments = [], []
        first_page = 0
        for new, start, table, _, _, states in chunks:
            end = start + len(new)
            if not 0 <= start < end or (end > len(table) * PAGE_SIZE and self.groups.full.stores):
                raise ValueError("a chunk is empty, or its pages are too few")
            if self.config.learned_positions and end > self.config.context:
                raise ValueError("a chunk goes past the learned positions")
            if min(new) < 0 or max(new) >= self.config.vocab:
                raise ValueError("a chunk names a token outside the vocabulary")
            if self._state_words:
                segments += _segments(states, start, end, len(tokens))
            spans += 0, len(tokens), len(new), end, start, first_page
            tables.append(table)
            tokens += new
            first_page += len(table)
        turns = []
        for rope in self._ropes:
            for chunk in chunks:
                turns.append(rope.run(chunk.start, chunk.start + len(chunk.tokens)))
        sliding = self._sliding_places(chunks) if self.groups.sliding.stores else None
        full = GroupPlaces(spans, _joined(tables))
        return Placement(tokens, _joined(turns), PAGE_SIZE, full, sliding, segments, ends_only)

    def fixed_placement(self, runs: Sequence[tuple[Sequence[int], int]], room: int, first: int = 0) -> Placement:
        """For an owner with no `Pages`. Each run of tokens, with its start, goes on the next sequence from `first`, and
        each sequence has pages of its own for `room` tokens."""
        pages, count, states = pages_for(room), first + len(runs), self.groups.states
        for group, needed in zip(self.groups.each, (count * pages, count * pages, count), strict=True):
            group.resize(max(group.pages, needed))
        chunks = []
        for index, (tokens, start) in enumerate(runs, first):
            table, state = np.arange(index * pages, (index + 1) * pages), states.arrays[index]
            ends = (start, state if start else states.empty), (start + len(tokens), state)
            chunks.append(Chunk(tokens, start, table, table, 0, ends))
        return self.placement(chunks)

    def stage_nanoseconds(self) -> dict[str, int]:
        """Where the C kernels' wall time has gone so far."""
        return dict(zip(STAGES, self.forward.nanoseconds.tolist(), strict=True))

    def _sliding_places(self, chunks: Sequence[Chunk]) -> GroupPlaces:
        spans: list[int] = []
        first_token = first_page = 0
        for new, start, _, table, lacking, _ in chunks:
            first = window_start(start, self.groups.sliding.window)
            keys, skipped = start + len(new) - first, first // PAGE_SIZE - lacking
            if skipped < 0 or skipped + pages_for(keys) > len(table):
                raise ValueError("a chunk's pages do not cover its window")
            spans += 0, first_token, len(new), keys, start - first, first_page + skipped
            first_token += len(new)
            first_page += len(table)
        return GroupPlaces(spans, _joined([chunk.sliding_table for chunk in chunks]))

    def _layer(self, spec: LayerSpec, is_predicted_wide: bool) -> Layer:
        config, parts = self.config, self._tensors.bound(spec.number)
        if isinstance(spec.mixer, Attention):
            parts |= self._attention(spec, spec.mixer, parts, is_predicted_wide)
        else:
            shape = state_shape(spec.mixer)
            parts |= {"mixer_kind": config.layer_mixers[spec.number], "state": shape, "state_offset": self._state_words}
            self._state_words += padded_width(shape.words, 16)
        experts = (
            Expert(*(parts.pop(f"experts.{i}.{name}") for name in Expert._fields)) for i in range(spec.mlp.experts)
        )
        return Layer(
            fine_inputs=is_predicted_wide or bool(spec.needs & Need.FINE_INPUTS),  # large biases multiply their noise
            skips_input_norms=not spec.input_norm,
            mlp_kind=spec.mlp.kind,
            mlp_width=spec.mlp.width,
            active_experts=spec.mlp.active,
            softmax_of_all=config.softmax_of_all,
            shared_expert=spec.mlp.has_shared,
            experts=tuple(experts),
            **parts,
        )

    def _attention(
        self, spec: LayerSpec, mixer: Attention, parts: dict[str, Any], is_predicted_wide: bool
    ) -> dict[str, Any]:
        """Its fields of a `Layer`. It takes the ratios out of `parts`."""
        config, ratios = self.config, parts.pop("ratios", None)
        arithmetic = "wide" if is_predicted_wide or spec.needs & Need.WIDE_ATTENTION else self.precision
        if ratios is not None and arithmetic != "int8" and not is_predicted_wide:
            parts["q_norm"], parts["k_norm"] = balanced_gains(parts["q_norm"], parts["k_norm"], ratios)
        ratios = np.tile(ratios, (mixer.kv_heads, 1)) if ratios is not None and arithmetic == "int8" else None
        if not spec.borrows_keys:
            shape = StoreShape(mixer.kv_heads, mixer.head_dim, mixer.head_dim, arithmetic, ratios)
            self._stores[spec.number] = self.backend.store(shape)
        store = self._stores[mixer.owner]
        kinds = {"causal": True, "window": mixer.window >= 0, "softcap": config.score_softcap > 0}
        precision = store.shape.arithmetic if ratios is None else "q31"
        request = tiers.CallKind("float32", precision, mixer.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        scale, sites = score_scale(config, config.ropes[mixer.rope]), frozenset(self.tier.refusals(request))
        return {
            "store": store,
            "options": Options(scale, config.score_softcap, left=mixer.window, right=0, scalar_sites=sites),
            "rope": sum(config.rope_dims[: mixer.rope]),
            "whole_qk_norm": mixer.qk_norm == "whole",
            "is_gated": mixer.is_gated,
            "borrows_keys": spec.borrows_keys,
            "ends_suffice": spec.number >= config.layers - config.shared_layers - 1,
        }


def state_shape(mixer: Convolution | DeltaNet) -> StateShape:
    if isinstance(mixer, Convolution):
        return StateShape(mixer.taps, mixer.width)
    return StateShape(mixer.taps, mixer.channels, mixer.key_heads, mixer.key_dim, mixer.heads, mixer.dim)


def _segments(states: Sequence[tuple[int, Array]], start: int, end: int, first_token: int) -> list[Segment]:
    pairs = list(pairwise(states))
    if not pairs or (states[0][0], states[-1][0]) != (start, end) or any(a >= b for (a, _), (b, _) in pairs):
        raise ValueError("a chunk's states must lead from its start to its end")
    return [Segment(first_token + position - start, source, target) for (_, source), (position, target) in pairs]


def _bytes_of(matrices: Iterable[Matrix | None]) -> int:
    return sum(matrix.packed.codes.nbytes for matrix in matrices if matrix)


def _read_bytes(layer: Layer) -> int:
    active = (matrix for expert in layer.experts[: layer.active_experts] for matrix in expert)
    own = layer.own_projection, layer.own_gate, layer.own_out
    return _bytes_of([layer.qkv, layer.out, layer.gate_up, layer.down, layer.router, *active, *own])


def embedding_scale(config: Config) -> Pair:
    root = square_root(Fraction(config.hidden)) if config.scale_embedding else 1
    return scale_pair(root * Fraction(config.embedding_multiplier))


def score_scale(config: Config, rope: Rope) -> float:
    """A scale, which the float holds exactly."""
    return float(Scale.from_float(attention_factor(rope) ** 2 / square_root(Fraction(config.score_divisor))))


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)

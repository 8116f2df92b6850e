"""A converted model on one tier: its packed weights, its caches, and the tier's forward pass over them."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ... import tiers
from ...backend import (
    STAGES,
    Expert,
    Layer,
    Matrix,
    Network,
    Options,
    Pair,
    StateShape,
    Store,
    StoreShape,
    padded_width,
)
from ...fixed import Scale, scale_pair, square_root
from ..architectures.config import Config, Need, Rope
from ..architectures.layers import Attention, Convolution, DeltaNet, LayerSpec, layer_spec
from ..architectures.parts import parts_of
from ..tables.versions import PLAIN_PRECISION
from ..tables.weight_formats import WEIGHT_FORMATS
from .gains import balanced_gains
from .groups import PAGE_SIZE, Groups, KeyGroup, StateGroup
from .packing import PackedTensors, TensorStream
from .placing import Placer
from .rope import attention_factor

LOGIT_SCALE = Fraction(1, 2**16)  # nats


class Engine:
    """Not for two threads at once: its owner holds a lock, and decides which sequence has which page."""

    def __init__(
        self,
        config: Config,
        tensors: TensorStream | PackedTensors,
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
        if not isinstance(tensors, PackedTensors):
            tensors = PackedTensors(self.backend, parts, tensors, self.threads)
        self._tensors = tensors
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
            two_sided=config.two_sided,
            **{"head": ends.get("embedding")} | ends,
        )
        self.forward, windows = self.backend.forward(network), config.layer_windows
        self.stores = [(store, windows[number]) for number, store in self._stores.items()]  # each with its window
        self.groups = Groups(
            KeyGroup([store for store, window in self.stores if window < 0]),
            KeyGroup([store for store, window in self.stores if window >= 0], max(windows)),
            StateGroup(self._state_words),
        )
        self.placer = Placer(config, self.groups)
        self.head_bytes = _bytes_of([network.head])
        self.weight_bytes = self.head_bytes + sum(map(_read_bytes, self.layers))  # what each token reads

    def stage_nanoseconds(self) -> dict[str, int]:
        """Where the C kernels' wall time has gone so far."""
        return dict(zip(STAGES, self.forward.nanoseconds.tolist(), strict=True))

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
        kinds = {"causal": not config.two_sided, "window": mixer.window >= 0, "softcap": config.score_softcap > 0}
        precision = store.shape.arithmetic if ratios is None else "q31"
        request = tiers.CallKind("float32", precision, mixer.head_dim, PAGE_SIZE, frozenset(filter(kinds.get, kinds)))
        scale, sites = score_scale(config, config.ropes[mixer.rope]), frozenset(self.tier.refusals(request))
        ahead = mixer.window if config.two_sided else 0
        return {
            "store": store,
            "options": Options(scale, config.score_softcap, left=mixer.window, right=ahead, scalar_sites=sites),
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

"""A C tier's forward pass."""

from typing import Any, cast

import numpy as np

from ..backend import ARITHMETICS, MLP_KINDS, STAGES, Array, Layer, Network, Placement, Rows, Span, empty_rows
from ..fixed import scale_pair
from .binding import check, ffi, hidden_fields, lib, part_fields, pointer, record_fields, site_bits
from .native_store import NativeStore

_PLACEMENT, _SPANS, _NUMBERS = map(ffi.typeof, ("intattn_placement *", "intattn_span *", "int64_t[]"))
_SEGMENTS = ffi.typeof("intattn_segment[]")


def _hidden(hidden: Rows) -> Any:
    return ffi.new("intattn_hidden *", hidden_fields(hidden))


class NativeForward:
    def __init__(self, tier: Any, network: Network) -> None:
        self.nanoseconds = np.zeros(len(STAGES), np.int64)
        self._tier, self._network, self._clocks = tier, network, pointer(self.nanoseconds)
        self._kept: list[Any] = []
        self._stores = [cast(NativeStore | None, layer.store) for layer in network.layers]
        self._vocab = network.head.outputs if network.head else 0
        self._layers = ffi.new("intattn_layer[]", [self._layer(layer) for layer in network.layers])
        fields = record_fields(network, self._kept) | {
            "embedding_scale": network.embedding_scale,
            "eps": scale_pair(network.eps),
            "layers": self._layers,
            "layer_count": len(network.layers),
            "gelu": network.activation == "gelu_tanh",
            "logit_softcap": network.logit_softcap,
            "precision": ARITHMETICS.index(network.precision),
        }
        self._struct = ffi.new("intattn_network *", fields)
        self._follow_stores()

    def _layer(self, layer: Layer) -> dict[str, Any]:
        options, fields = layer.options, record_fields(layer, self._kept)
        fields |= {"score_scale": options.scale, "softcap": options.softcap, "window": options.left}
        fields |= {"scalar_sites": site_bits(options.scalar_sites), "mlp_kind": MLP_KINDS.index(layer.mlp_kind)}
        fields["state"] = layer.state or ()
        if layer.experts:
            fields["experts"] = ffi.new("intattn_expert[]", list(part_fields(layer.experts, self._kept)))
            self._kept.append(fields["experts"])
        return fields

    def _follow_stores(self) -> None:
        """A store that is resized moves."""
        epoch = NativeStore.epoch
        self._memories = [store.memory if store else None for store in self._stores]
        for layer, memory in zip(self._layers, self._memories, strict=True):
            layer.store = ffi.cast("intattn_store *", memory.struct if memory else 0)  # its first field
        self._epoch = epoch

    def _placement(self, placement: Placement) -> Any:
        if self._epoch is not NativeStore.epoch:
            self._follow_stores()
        tokens, turns, page_size, full, sliding, segments, ends_only = placement
        # The struct holds bare addresses. Calls do not overlap, so the arrays of the last one are enough to keep.
        kept = self._placed = [ffi.new(_NUMBERS, tokens), ffi.NULL]
        groups = []
        for spans, pages in (full, sliding) if sliding else (full,):
            kept.append(ffi.new(_NUMBERS, spans))
            groups.append((ffi.cast(_SPANS, kept[-1]), (pointer(pages), len(pages), page_size)))
        if segments:
            kept[1] = ffi.new(_SEGMENTS, [(end, pointer(source), pointer(target)) for end, source, target in segments])
        span_count = len(full.spans) // len(Span._fields)
        return ffi.new(_PLACEMENT, (kept[0], pointer(turns), span_count, groups, kept[1], ends_only))

    def embed(self, tokens: list[int]) -> Rows:
        hidden = empty_rows(len(tokens), self._network.hidden)
        check(lib.intattn_embed(self._tier, self._struct, ffi.new(_NUMBERS, tokens), _hidden(hidden), self._clocks))
        return hidden

    def run(
        self, hidden: Rows, placement: Placement, first: int, last: int, threads: int, taps: Array | None = None
    ) -> None:
        arguments = self._placement(placement), _hidden(hidden), pointer(taps), threads, self._clocks
        check(lib.intattn_run_layers(self._tier, self._struct, first, last, *arguments))

    def logits(self, hidden: Rows, threads: int) -> Array:
        out = np.empty((len(hidden.codes), self._vocab), np.int32)
        check(lib.intattn_logits(self._tier, self._struct, _hidden(hidden), pointer(out), threads, self._clocks))
        return out

    def head_inputs(self, hidden: Rows) -> Rows:
        out = empty_rows(*hidden.codes.shape)
        lib.intattn_head_inputs(self._tier, self._struct, _hidden(hidden), _hidden(out))
        return out

    def decode(self, placement: Placement, threads: int) -> Array:
        out = np.empty((len(placement.tokens), self._vocab), np.int32)
        arguments = len(out), self._placement(placement), pointer(out), threads, self._clocks
        check(lib.intattn_decode(self._tier, self._struct, *arguments))
        return out

"""A C tier's encoder and head. Calls share nothing but the weights, so threads may make them at once."""

from typing import Any

from ..backend import ARITHMETICS, Array, EncoderNetwork, Head, Rows, Texts, empty_rows
from ..fixed import scale_pair
from .binding import check, ffi, hidden_fields, lib, part_fields, pointer, record_fields, site_bits


class NativeEncoder:
    def __init__(self, tier: Any, network: EncoderNetwork) -> None:
        self._tier, self._network = tier, network
        self._kept: list[Array] = []
        self._layers = ffi.new("intattn_encoder_layer[]", [record_fields(x, self._kept) for x in network.layers])
        fields = record_fields(network, self._kept) | {
            "layer_count": len(network.layers),
            "words": pointer(network.words.codes),
            "word_scales": pointer(network.words.row_scales),
            "word_exponent": network.words.exponent,
            "turns": pointer(network.turns),
            "offset_biases": pointer(network.offset_biases),
            "reach": network.reach,
            "layers": self._layers,
            "eps": scale_pair(network.eps),
            "score_scale": network.options.scale,
            "scalar_sites": site_bits(network.options.scalar_sites),
            "precision": ARITHMETICS.index(network.precision),
        }
        self._struct = ffi.new("intattn_encoder *", fields)

    def tap(self, texts: Texts, hidden: Rows, layer: int, taps: Array, threads: int) -> None:
        self._encode(texts, hidden, threads, first_layer=layer, end_layer=layer + 1, taps=pointer(taps))

    def rows(self, texts: Texts, firsts_only: bool, threads: int) -> Rows:
        hidden = empty_rows(len(texts.tokens), self._network.hidden)
        self._encode(texts, hidden, threads, end_layer=len(self._network.layers), firsts_only=firsts_only)
        return hidden

    def _encode(self, texts: Texts, hidden: Rows, threads: int, **fields: Any) -> None:
        fields |= {"tokens": pointer(texts.tokens), "lengths": pointer(texts.lengths), "texts": len(texts.lengths)}
        job = ffi.new("intattn_encoding *", fields | {"hidden": hidden_fields(hidden)})
        check(lib.intattn_encode(self._tier, self._struct, job, threads))


class NativeHead:
    def __init__(self, tier: Any, head: Head) -> None:
        self._tier, self._head = tier, head
        self._kept: list[Array] = []
        self._dense = ffi.new("intattn_dense[]", list(part_fields(head.dense, self._kept)))
        fields = {"dense": self._dense, "dense_count": len(head.dense), "eps": scale_pair(head.eps)}
        self._struct = ffi.new("intattn_head *", record_fields(head, self._kept) | fields)

    def apply(self, rows: Rows, ranges: Array, threads: int) -> Rows:
        results = empty_rows(len(ranges), self._head.outputs)
        given, made = (ffi.new("intattn_hidden *", hidden_fields(part)) for part in (rows, results))
        check(lib.intattn_apply_head(self._tier, self._struct, given, pointer(ranges), made, threads))
        return results

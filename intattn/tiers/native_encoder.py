"""A C tier's encoder. Calls share nothing but the weights, so threads may make them at once."""

from typing import Any

from ..backend import ARITHMETICS, Array, EncoderNetwork, Rows, Texts, empty_rows
from ..fixed import scale_pair
from .binding import check, ffi, hidden_fields, lib, pointer, record_fields, site_bits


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
            "layers": self._layers,
            "eps": scale_pair(network.eps),
            "score_scale": network.options.scale,
            "scalar_sites": site_bits(network.options.scalar_sites),
            "precision": ARITHMETICS.index(network.precision),
        }
        self._struct = ffi.new("intattn_encoder *", fields)

    def tap(self, texts: Texts, hidden: Rows, layer: int, taps: Array, threads: int) -> None:
        self._encode(texts, hidden, threads, first_layer=layer, end_layer=layer + 1, taps=pointer(taps))

    def pool(self, texts: Texts, unpooled: int, threads: int) -> Rows:
        network = self._network
        width = 1 if network.scorer else network.hidden
        hidden, pooled = empty_rows(len(texts.tokens), network.hidden), empty_rows(len(texts.lengths), width)
        pooling = {"pooled": hidden_fields(pooled), "unpooled": unpooled}
        self._encode(texts, hidden, threads, end_layer=len(network.layers), **pooling)
        return pooled

    def _encode(self, texts: Texts, hidden: Rows, threads: int, **fields: Any) -> None:
        fields |= {"tokens": pointer(texts.tokens), "lengths": pointer(texts.lengths), "texts": len(texts.lengths)}
        job = ffi.new("intattn_encoding *", fields | {"hidden": hidden_fields(hidden)})
        check(lib.intattn_encode(self._tier, self._struct, job, threads))

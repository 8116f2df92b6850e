"""A C tier's encoder. Calls share nothing but the weights, so threads may make them at once."""

from typing import Any

from ..backend import ARITHMETICS, Array, EncoderLayer, EncoderNetwork, LayerNorm, Rows, Texts, empty_rows
from ..fixed import scale_pair
from .binding import check, ffi, hidden_fields, lib, matrix_fields, pointer, site_bits, vector_fields


def _norm(norm: LayerNorm) -> tuple[Any, ...]:
    return vector_fields(norm.gain), vector_fields(norm.bias)


class NativeEncoder:
    def __init__(self, tier: Any, network: EncoderNetwork) -> None:
        self._tier, self._network = tier, network
        self._row_scales: list[Array] = []
        self._layers = ffi.new("intattn_encoder_layer[]", [self._layer(layer) for layer in network.layers])
        fields = {
            "hidden": network.hidden,
            "mlp": network.mlp,
            "heads": network.heads,
            "layer_count": len(network.layers),
            "words": pointer(network.words.codes),
            "word_scales": pointer(network.words.row_scales),
            "word_exponent": network.words.exponent,
            "positions": vector_fields(network.positions),
            "types": vector_fields(network.types),
            "embedding_norm": _norm(network.embedding_norm),
            "layers": self._layers,
            "eps": scale_pair(network.eps),
            "score_scale": network.options.scale,
            "scalar_sites": site_bits(network.options.scalar_sites),
            "pools_first": network.pools_first,
            "unit_gain": vector_fields(network.unit_gain),
            "precision": ARITHMETICS.index(network.precision),
        }
        head = {"pooler": network.pooler, "scorer": network.scorer}
        fields |= {name: matrix_fields(matrix, self._row_scales) for name, matrix in head.items() if matrix}
        self._struct = ffi.new("intattn_encoder *", fields)

    def _layer(self, layer: EncoderLayer) -> tuple[Any, ...]:
        matrices = (matrix_fields(matrix, self._row_scales) for matrix in (layer.qkv, layer.out, layer.up, layer.down))
        return *matrices, _norm(layer.attention_norm), _norm(layer.mlp_norm)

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

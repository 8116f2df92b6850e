"""The forward pass, one token at a time."""

import numpy as np

from ..backend import STAGES, Array, Layer, Matrix, Network, Placement, Rows, Span, Vector
from ..fixed import scale_pair
from .base import Row, bit_length, make_scale, peak_of, power_of_two, rescale, scale_mul, to_q16
from .linear import expand, fine_limit, linear
from .rotate import rope, unrotate
from .softmax import cap_in_units, softcap
from .store import ReferenceStore, places
from .tables import GATE_TABLES, residual, rmsnorm, swiglu


def row_at(rows: Rows, index: int) -> Row:
    mantissa, exponent = rows.scales[index].tolist()
    return rows.codes[index].astype(np.int64), (mantissa, exponent)


def stack(rows: list[Row], dtype: type) -> Rows:
    return Rows(np.array([codes for codes, _ in rows], dtype), np.array([scale for _, scale in rows], np.int32))


def _project(x: Row, matrix: Matrix, fine: bool) -> Row:
    stored, bits = matrix.packed.codes[: len(matrix.row_scales)], matrix.packed.bits
    limit = fine_limit(stored.shape[1] * 8 // bits) if fine else 127
    y = linear(*x, stored, bits, matrix.row_scales, matrix.exponent, limit)
    return y if matrix.bias is None else residual(*y, matrix.bias.codes.astype(np.int64), matrix.bias.scale)


def join(heads: list[Row]) -> Row:
    """The heads side by side, on the grid of the largest."""
    tops = [bit_length(peak_of(codes) * scale[0]) + scale[1] for codes, scale in heads if codes.any()]
    grid = max(tops, default=0) - 29
    return np.concatenate([rescale(codes, m, max(grid - e, 1)) for codes, (m, e) in heads]), power_of_two(grid)


class ReferenceForward:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._eps = scale_pair(network.eps)
        self.nanoseconds = np.zeros(len(STAGES), np.int64)  # the reference does not time itself

    def embed(self, tokens: list[int]) -> Rows:
        network, table = self._network, self._network.embedding
        rows = []
        for token in tokens:
            scale = scale_mul(make_scale(int(table.row_scales[token]), table.exponent - 6), network.embedding_scale)
            codes = expand(table.packed.codes[token], table.packed.bits)
            rows.append((unrotate(codes.astype(np.int64))[: network.hidden], scale))
        return stack(rows, np.int32)

    def run(
        self, hidden: Rows, placement: Placement, first: int, last: int, threads: int, taps: Array | None = None
    ) -> None:
        rows = [row_at(hidden, token) for token in range(len(hidden.codes))]
        openers = {span.first_query for span in map(Span._make, placement.layout.spans) if span.offset == 0}
        for layer in self._network.layers[first:last]:
            # Nothing averages the noise of the last layer, nor that of a first token, on which all later ones lean.
            # A wide layer's biases multiply it.
            all_fine = layer is self._network.layers[-1] or layer.store.shape.wide
            fine = [all_fine or token in openers for token in range(len(rows))]
            normed = [self._norm(x, layer.attention_norm) for x in rows]
            for token, joined in enumerate(self._attend(layer, normed, fine, placement)):
                rows[token], inputs = self._finish_layer(layer, rows[token], joined, fine[token])
                if taps is not None:
                    taps[token] = np.concatenate([codes for codes, _ in (normed[token], *inputs)])
        hidden.codes[:], hidden.scales[:] = stack(rows, np.int32)

    def logits(self, hidden: Rows, threads: int) -> Array:
        network = self._network
        out = np.empty((len(hidden.codes), len(network.head.row_scales)), np.int32)
        for token in range(len(out)):
            x = self._norm(row_at(hidden, token), network.final_norm)
            logits = to_q16(*_project(x, network.head, True), 1 << 30)
            cap = network.logit_softcap
            out[token] = softcap(logits, cap_in_units(scale_pair(cap), 16)) if cap else logits
        return out

    def decode(self, tokens: list[int], placement: Placement, threads: int) -> Array:
        hidden = self.embed(tokens)
        self.run(hidden, placement, 0, len(self._network.layers), threads)
        return self.logits(hidden, threads)

    def _norm(self, x: Row, gain: Vector | None) -> Row:
        return x if gain is None else rmsnorm(*x, gain.codes.astype(np.int64), gain.scale, self._eps)

    def _attend(self, layer: Layer, rows: list[Row], fine: list[bool], placement: Placement) -> list[Row]:
        network, store = self._network, layer.store
        assert isinstance(store, ReferenceStore)
        heads, kv_heads = network.heads, store.shape.kv_heads
        turns = placement.turns[layer.rope * len(rows) : (layer.rope + 1) * len(rows)].astype(np.int64)
        queries, all_places = [], list(places(placement.layout, heads, kv_heads))
        slots = [place.slots[place.span.offset + place.query] for place in all_places if place.head == 0]
        for x, is_fine, slot, turn in zip(rows, fine, slots, turns, strict=True):
            codes, scale = _project(x, layer.qkv, is_fine)
            q, k, v = np.split(codes.reshape(-1, store.shape.head_dim), [heads, heads + kv_heads])
            queries.append([rope(*self._norm((head, scale), layer.q_norm), turn) for head in q])
            for head in range(kv_heads):
                store.put(slot, head, rope(*self._norm((k[head], scale), layer.k_norm), turn), (v[head], scale))

        outputs: list[list[Row]] = [[] for _ in rows]
        for place in all_places:
            output = store.attend_row(queries[place.token][place.head], place, layer.options)
            assert output is not None
            outputs[place.token].append(output)
        return [join(output) for output in outputs]

    def _finish_layer(self, layer: Layer, x: Row, joined: Row, fine: bool) -> tuple[Row, list[Row]]:
        """A token's hidden state after the layer, and the inputs of these three products."""
        x = residual(*x, *self._norm(_project(joined, layer.out, fine), layer.attention_output_norm))
        normed = self._norm(x, layer.mlp_norm)
        codes, scale = _project(normed, layer.gate_up, fine)
        gate, up = np.split(codes, 2)
        active = swiglu(gate, scale, up, scale, GATE_TABLES[self._network.activation])
        y = self._norm(_project(active, layer.down, fine), layer.mlp_output_norm)
        return residual(*x, *y), [joined, normed, active]

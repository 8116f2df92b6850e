"""The forward pass, one token at a time."""

import numpy as np

from ..backend import STAGES, Array, Layer, Matrix, Network, Placement, Rows, Span, Vector
from ..fixed import scale_pair
from .base import Row, make_scale, scale_mul, to_q16
from .linear import expand, fine_limit
from .rotate import unrotate
from .softmax import cap_in_units, softcap
from .steps import STEPS, Steps
from .store import ReferenceStore, places


def row_at(rows: Rows, index: int) -> Row:
    mantissa, exponent = rows.scales[index].tolist()
    return rows.codes[index].astype(np.int64), (mantissa, exponent)


def stack(rows: list[Row], dtype: type) -> Rows:
    return Rows(np.array([codes for codes, _ in rows], dtype), np.array([scale for _, scale in rows], np.int32))


def _project(steps: Steps, x: Row, matrix: Matrix, fine: bool) -> Row:
    limit = fine_limit(matrix.packed.codes.shape[1] * 8 // matrix.packed.bits) if fine else 127
    y = steps.decoder_product(*x, matrix, limit)
    return y if matrix.bias is None else steps.residual(*y, matrix.bias.codes.astype(np.int64), matrix.bias.scale)


class ReferenceForward:
    def __init__(self, network: Network) -> None:
        self._network, self._steps = network, STEPS[network.precision]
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
        """The head is the same at either precision."""
        network, steps, gain = self._network, STEPS["int8"], self._network.final_norm
        out = np.empty((len(hidden.codes), len(network.head.row_scales)), np.int32)
        for token in range(len(out)):
            x = steps.rmsnorm(*row_at(hidden, token), gain.codes.astype(np.int64), gain.scale, self._eps)
            logits = to_q16(*_project(steps, x, network.head, True), 1 << 30)
            cap = network.logit_softcap
            out[token] = softcap(logits, cap_in_units(scale_pair(cap), 16)) if cap else logits
        return out

    def decode(self, tokens: list[int], placement: Placement, threads: int) -> Array:
        hidden = self.embed(tokens)
        self.run(hidden, placement, 0, len(self._network.layers), threads)
        return self.logits(hidden, threads)

    def _norm(self, x: Row, gain: Vector | None) -> Row:
        return x if gain is None else self._steps.rmsnorm(*x, gain.codes.astype(np.int64), gain.scale, self._eps)

    def _attend(self, layer: Layer, rows: list[Row], fine: list[bool], placement: Placement) -> list[Row]:
        network, store, steps = self._network, layer.store, self._steps
        assert isinstance(store, ReferenceStore)
        heads, kv_heads = network.heads, store.shape.kv_heads
        turns = placement.turns[layer.rope * len(rows) : (layer.rope + 1) * len(rows)].astype(np.int64)
        queries, all_places = [], list(places(placement.layout, heads, kv_heads))
        slots = [place.slots[place.span.offset + place.query] for place in all_places if place.head == 0]
        for x, is_fine, slot, turn in zip(rows, fine, slots, turns, strict=True):
            codes, scale = _project(steps, x, layer.qkv, is_fine)
            q, k, v = np.split(codes.reshape(-1, store.shape.head_dim), [heads, heads + kv_heads])
            queries.append([steps.rope(*self._norm((head, scale), layer.q_norm), turn) for head in q])
            for head in range(kv_heads):
                key = steps.rope(*self._norm((k[head], scale), layer.k_norm), turn)
                store.put(slot, head, key, (v[head], scale))

        outputs: list[list[Row]] = [[] for _ in rows]
        for place in all_places:
            output = store.attend_row(queries[place.token][place.head], place, layer.options)
            assert output is not None
            outputs[place.token].append(output)
        return [steps.join(output) for output in outputs]

    def _finish_layer(self, layer: Layer, x: Row, joined: Row, fine: bool) -> tuple[Row, list[Row]]:
        """A token's hidden state after the layer, and the inputs of these three products."""
        steps = self._steps
        x = steps.residual(*x, *self._norm(_project(steps, joined, layer.out, fine), layer.attention_output_norm))
        normed = self._norm(x, layer.mlp_norm)
        codes, scale = _project(steps, normed, layer.gate_up, fine)
        gate, up = np.split(codes, 2)
        active = steps.swiglu(gate, scale, up, scale, self._network.activation)
        y = self._norm(_project(steps, active, layer.down, fine), layer.mlp_output_norm)
        return steps.residual(*x, *y), [joined, normed, active]

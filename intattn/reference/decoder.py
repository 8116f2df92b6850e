"""The forward pass, one token at a time."""

from functools import partial, reduce

import numpy as np

from ..backend import STAGES, Array, Expert, Layer, Matrix, Network, Norm, Placement, Rows, Span, Vector
from ..fixed import scale_pair
from .base import Row, land, make_scale, power_of_two, scale_mul, to_q16, vector_row
from .choice import route
from .encoder_rows import layer_norm
from .gates import sigmoid
from .linear import expand, fine_limit
from .recurrent import convolution, delta_net
from .rotate import unrotate
from .softmax import cap_in_units, softcap
from .steps import STEPS, Steps
from .store import ReferenceStore, places
from .tables import apply_gains, residual, sigmoid_gate


def row_at(rows: Rows, index: int) -> Row:
    mantissa, exponent = rows.scales[index].tolist()
    return rows.codes[index].astype(np.int64), (mantissa, exponent)


def stack(rows: list[Row], dtype: type) -> Rows:
    return Rows(np.array([codes for codes, _ in rows], dtype), np.array([scale for _, scale in rows], np.int32))


def _project(steps: Steps, x: Row, matrix: Matrix | None, fine: bool) -> Row:
    assert matrix is not None
    limit = fine_limit(matrix.packed.codes.shape[1] * 8 // matrix.packed.bits) if fine else 127
    y = codes, scale = steps.decoder_product(*x, matrix, limit)
    if matrix.planes == 2:
        y = steps.residual(codes[: matrix.outputs], scale, codes[matrix.outputs :], scale)
    return y if matrix.bias is None else steps.residual(*y, *vector_row(matrix.bias))


def _matrix_row(table: Matrix, index: int, width: int) -> Row:
    codes = expand(table.packed.codes[index], table.packed.bits)
    return unrotate(codes.astype(np.int64))[:width], make_scale(int(table.row_scales[index]), table.exponent - 6)


def _gained(x: Row, gain: Vector | None) -> Row:
    return x if gain is None else apply_gains(*x, *vector_row(gain))


class ReferenceForward:
    def __init__(self, network: Network) -> None:
        self._network, self._steps = network, STEPS[network.precision]
        self._eps = scale_pair(network.eps)
        self.nanoseconds = np.zeros(len(STAGES), np.int64)  # the reference does not time itself

    def embed(self, tokens: list[int]) -> Rows:
        table, gain, rows = self._network.embedding, self._network.embedding_gain, []
        assert table is not None
        for token in tokens:
            x = self._table_row(table, token)
            if rest := self._network.embedding_rest:
                x = residual(*x, *self._table_row(rest, token))
            if norm := self._network.embedding_norm:
                codes, grid = land(*x, 29)
                x = self._normed(self._steps, (codes, power_of_two(grid)), norm)
            rows.append(_gained(x, gain))
        return stack(rows, np.int32)

    def run(
        self, hidden: Rows, placement: Placement, first: int, last: int, threads: int, taps: Array | None = None
    ) -> None:
        rows = [row_at(hidden, token) for token in range(len(hidden.codes))]
        spans = map(Span._make, placement.full.layout(placement.page_size).spans)
        positions = [span.offset + query for span in spans for query in range(span.queries)]
        if first == 0 and (table := self._network.positions):
            learned = table.codes.reshape(-1, self._network.hidden)[positions].astype(np.int64)
            rows = [residual(*x, row, table.scale) for x, row in zip(rows, learned, strict=True)]
        embedded = self.embed(placement.tokens) if self._network.own_norm else hidden
        for layer in self._network.layers[first:last]:
            # Nothing averages the noise of a first token, on which all later ones lean.
            fine = [layer.fine_inputs or position == 0 for position in positions]
            normed = [self._input(x, layer.attention_norm) for x in rows]
            products = [_project(self._steps, x, layer.qkv, is_fine) for x, is_fine in zip(normed, fine, strict=True)]
            for token, mixed in enumerate((self._recur if layer.state else self._attend)(layer, products, placement)):
                x, inputs = self._finish_layer(layer, rows[token], mixed, fine[token])
                if layer.own_table and layer.own_gate:
                    looked_up = _matrix_row(layer.own_table, placement.tokens[token], layer.own_gate.outputs)
                    x, own_inputs = self._add_own_embedding(layer, x, row_at(embedded, token), looked_up, fine[token])
                    inputs += own_inputs
                rows[token] = _gained(x, layer.layer_gain)
                if taps is not None:
                    taps[token] = np.concatenate([normed[token][0], *inputs])
        hidden.codes[:], hidden.scales[:] = stack(rows, np.int32)

    def logits(self, hidden: Rows, threads: int) -> Array:
        """The head is the same at either precision."""
        out, cap = [], self._network.logit_softcap
        for x in self._head_rows(hidden):
            logits = to_q16(*_project(STEPS["int8"], x, self._network.head, True), 1 << 30)
            out.append(softcap(logits, cap_in_units(scale_pair(cap), 16)) if cap else logits)
        return np.array(out, np.int32)

    def head_inputs(self, hidden: Rows) -> Rows:
        return stack(self._head_rows(hidden), np.int32)

    def decode(self, placement: Placement, threads: int) -> Array:
        hidden = self.embed(placement.tokens)
        self.run(hidden, placement, 0, len(self._network.layers), threads)
        return self.logits(hidden, threads)

    def _table_row(self, table: Matrix, index: int) -> Row:
        codes, scale = _matrix_row(table, index, self._network.hidden)
        return codes, scale_mul(scale, self._network.embedding_scale)

    def _head_rows(self, hidden: Rows) -> list[Row]:
        norm = self._network.final_norm
        assert norm is not None
        return [self._normed(STEPS["int8"], row_at(hidden, token), norm) for token in range(len(hidden.codes))]

    def _normed(self, steps: Steps, x: Row, norm: Norm) -> Row:
        """LayerNorm keeps 32 bits at either precision, since a balance can leave some gains far below the rest."""
        if norm.bias is None:
            return steps.rmsnorm(*x, *vector_row(norm.gain), self._eps)
        return layer_norm(*x, *vector_row(norm.gain), *vector_row(norm.bias), self._eps)

    def _input(self, x: Row, norm: Norm) -> Row:
        return _gained(x, norm.gain) if norm.only_gains else self._normed(self._steps, x, norm)

    def _rms(self, x: Row, gain: Vector | None) -> Row:
        return x if gain is None else self._normed(self._steps, x, Norm(gain))

    def _turned_heads(self, layer: Layer, x: Row, gain: Vector | None, turn: Array) -> list[Row]:
        whole_gain, head_gain = (gain, None) if layer.whole_qk_norm else (None, gain)
        codes, scale = self._rms(x, whole_gain)
        return [self._steps.rope(*self._rms((head, scale), head_gain), turn) for head in codes.reshape(-1, len(turn))]

    def _attend(self, layer: Layer, products: list[Row], placement: Placement) -> list[Row]:
        store, group = layer.store, placement.full if layer.options.left < 0 else placement.sliding
        assert isinstance(store, ReferenceStore) and group is not None
        heads, kv_heads, dim, tokens = self._network.heads, store.shape.kv_heads, store.shape.head_dim, len(products)
        turns = placement.turns.ravel()[layer.rope * tokens : (layer.rope + dim) * tokens].astype(np.int64)
        queries, gates, all_places = [], [], list(places(group.layout(placement.page_size), heads, kv_heads))
        slots = [place.slots[place.span.offset + place.query] for place in all_places if place.head == 0]
        for (codes, scale), slot, turn in zip(products, slots, turns.reshape(tokens, dim), strict=True):
            q, gate, k, v = np.split(codes, np.cumsum([heads, heads * layer.is_gated, kv_heads]) * dim)
            queries.append(self._turned_heads(layer, (q, scale), layer.q_norm, turn))
            gates.append((gate, scale))
            for head, key in enumerate(
                () if layer.borrows_keys else self._turned_heads(layer, (k, scale), layer.k_norm, turn)
            ):
                store.put(slot, head, key, self._rms((v.reshape(-1, dim)[head], scale), layer.v_norm))

        outputs: list[list[Row]] = [[] for _ in products]
        for place in all_places:
            output = store.attend_row(queries[place.token][place.head], place, layer.options)
            assert output is not None
            outputs[place.token].append(output)
        joined = [self._steps.join(output) for output in outputs]
        if layer.is_gated:
            joined = [sigmoid_gate(*x, *gate) for x, gate in zip(joined, gates, strict=True)]
        return [_gained(x, layer.mixed_gain) for x in joined]

    def _recur(self, layer: Layer, products: list[Row], placement: Placement) -> list[Row]:
        assert layer.state is not None
        mixed: list[Row] = []
        own = slice(layer.state_offset, layer.state_offset + layer.state.words)
        mixer = partial(delta_net, eps=self._eps) if layer.state.heads else convolution
        for end, source, target in placement.segments:
            target[own] = source[own]
            state = layer.state.parts(target[own])
            mixed += [mixer(self._steps, layer, product, state) for product in products[len(mixed) : end]]
        return mixed

    def _finish_layer(self, layer: Layer, x: Row, joined: Row, fine: bool) -> tuple[Row, list[Array]]:
        """A token's hidden state after the layer, and the rest of its taps."""
        steps = self._steps
        x = steps.residual(*x, *self._rms(_project(steps, joined, layer.out, fine), layer.attention_output_norm))
        normed = self._input(x, layer.mlp_norm)
        y, taps = (self._experts if layer.mlp_kind == "experts" else self._dense)(layer, normed, fine)
        return steps.residual(*x, *self._rms(y, layer.mlp_output_norm)), [joined[0], normed[0], *taps]

    def _add_own_embedding(
        self, layer: Layer, x: Row, embedded: Row, looked_up: Row, fine: bool
    ) -> tuple[Row, list[Array]]:
        steps, embedded, stream = (
            self._steps,
            _gained(embedded, layer.own_projection_gain),
            _gained(x, layer.own_gate_gain),
        )
        projected = self._rms(_project(steps, embedded, layer.own_projection, fine), self._network.own_norm)
        own = steps.residual(*projected, *looked_up)
        active = steps.swiglu(*_project(steps, stream, layer.own_gate, fine), *own, self._network.activation)
        y = self._rms(_project(steps, active, layer.own_out, fine), layer.own_output_norm)
        return steps.residual(*x, *y), [embedded[0], stream[0], active[0]]

    def _active(self, layer: Layer, x: Row, owner: Layer | Expert, fine: bool) -> Row:
        codes, scale = _project(self._steps, x, owner.gate_up, fine)
        up = vector_row(layer.up_gain) if layer.mlp_kind == "plain" else (codes[layer.mlp_width :], scale)
        return self._steps.swiglu(codes[: layer.mlp_width], scale, *up, self._network.activation)

    def _dense(self, layer: Layer, x: Row, fine: bool) -> tuple[Row, list[Array]]:
        active = self._active(layer, x, layer, fine)
        return _project(self._steps, active, layer.down, fine), [active[0]]

    def _experts(self, layer: Layer, x: Row, fine: bool) -> tuple[Row, list[Array]]:
        logits = to_q16(*_project(self._steps, x, layer.router, fine), 1 << 30)
        routed = len(logits) - layer.shared_expert
        chosen, shares = route(logits[:routed], layer.active_experts - layer.shared_expert, layer.softmax_of_all)
        if layer.shared_expert:
            chosen, shares = np.append(chosen, routed), [*shares, sigmoid(logits[routed])]
        outputs, taps = [], []
        for expert, share in zip((layer.experts[number] for number in chosen), shares, strict=True):
            codes, scale = self._active(layer, x, expert, fine)
            outputs.append(_project(self._steps, (codes, scale_mul(scale, share)), expert.down, fine))
            taps.append(codes)
        return reduce(lambda total, y: self._steps.residual(*total, *y), outputs), [*taps, chosen]

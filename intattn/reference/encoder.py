"""An encoder's pass, one text and one token at a time."""

import numpy as np

from ..backend import Array, EncoderLayer, EncoderNetwork, Layout, Matrix, Norm, Options, Pair, Rows, StoreShape, Texts
from ..fixed import scale_pair
from .base import Row, make_scale, power_of_two, scale_mul, vector_row
from .decoder import row_at, stack
from .encoder_rows import NO_GRID, coarsened, grid_of
from .fast_store import new_store
from .linear import fine_limit
from .rotate import unrotate
from .steps import STEPS
from .store import places
from .tables import residual

SHORT_TEXT = 6  # tokens, which are too few to average their noise
INPUT_LIMIT = 104


def _spans(texts: Texts) -> list[range]:
    ends = np.cumsum(texts.lengths).tolist()
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


class ReferenceEncoder:
    def __init__(self, network: EncoderNetwork) -> None:
        self._is_fine = network.precision == "wide"
        self._network, self._steps = network, STEPS["int8" if self._is_fine else network.precision]
        self._eps = scale_pair(network.eps)

    def tap(self, texts: Texts, hidden: Rows, layer: int, taps: Array, threads: int) -> None:
        for span in _spans(texts):
            rows = [row_at(hidden, token) if layer else self._embed(*texts.tokens[token]) for token in span]
            for token, (x, inputs) in zip(span, self._layer(self._network.layers[layer], rows, False), strict=True):
                hidden.codes[token], hidden.scales[token] = x
                taps[token] = np.concatenate([codes for codes, _ in inputs])

    def rows(self, texts: Texts, firsts_only: bool, threads: int) -> Rows:
        layers, results = self._network.layers, []
        for span in _spans(texts):
            rows = [self._embed(*texts.tokens[token]) for token in span]
            for layer in layers:
                rows = [x for x, _ in self._layer(layer, rows, firsts_only and layer is layers[-1])]
            results += rows * (len(span) // len(rows))
        return stack(results, np.int32)

    def _word(self, word: int) -> Row:
        codes, row_scales, exponent = self._network.words
        row = unrotate(codes[word].astype(np.int64))[: self._network.hidden]
        return row, make_scale(int(row_scales[word]), exponent - 6)

    def _embed(self, word: int, position: int, kind: int) -> Row:
        network, x = self._network, self._word(word)
        if self._is_fine:
            x = residual(*self._word(network.vocab + word), *x)
        for table, index in ((network.types, kind), (network.positions, position)):
            if table:
                x = residual(*x, table.codes.reshape(-1, network.hidden)[index].astype(np.int64), table.scale)
        return self._norm(x, network.embedding_norm)

    def _norm(self, x: Row, norm: Norm) -> Row:
        return self._steps.layer_norm(*x, *vector_row(norm.gain), *vector_row(norm.bias), self._eps)

    def _project(self, x: Row, matrix: Matrix, fine: bool, finest_grid: int = NO_GRID) -> Row:
        limit = fine_limit(matrix.packed.codes.shape[1]) if fine else INPUT_LIMIT
        codes, scale = self._steps.encoder_product(*x, matrix, limit)
        if self._is_fine:
            codes, scale = (codes.reshape(2, -1) >> 1).sum(axis=0), scale_mul(scale, power_of_two(1))
        return self._steps.add_bias(codes, scale, *vector_row(matrix.bias), finest_grid)

    def _add_product(self, stream: Row, x: Row, matrix: Matrix, fine: bool) -> Row:
        codes, grid = stream[0], grid_of(stream[1])
        total, unit = self._project(x, matrix, fine, grid + 2)
        return total + coarsened(codes, grid, grid_of(unit)), unit

    def _layer(self, layer: EncoderLayer, rows: list[Row], first_alone: bool) -> list[tuple[Row, list[Row]]]:
        """Each token's row after the layer, and the inputs of its four products."""
        all_fine, results = len(rows) <= SHORT_TEXT or self._is_fine, []
        attended = self._attend([self._project(x, layer.qkv, all_fine) for x in rows], 1 if first_alone else len(rows))
        fine = all_fine or first_alone
        for x, joined in zip(rows, attended, strict=False):
            middle = self._norm(self._add_product(x, joined, layer.out, fine), layer.attention_norm)
            active = self._active(*self._project(middle, layer.up, fine))
            after = self._norm(self._add_product(middle, active, layer.down, fine), layer.mlp_norm)
            results.append((after, [x, joined, middle, active]))
        return results

    def _active(self, codes: Array, scale: Pair) -> Row:
        mlp = self._network.mlp
        if len(codes) == mlp:
            return self._steps.gelu(codes, scale)
        return self._steps.swiglu(codes[:mlp], scale, codes[mlp:], scale, "silu")

    def _turned(self, head: Array, scale: Pair, position: int) -> Row:
        turns = self._network.turns
        return (head, scale) if turns is None else self._steps.rope(head, scale, turns[position].astype(np.int64))

    def _options(self, keys: int) -> Options:
        network = self._network
        if network.offset_biases is None:
            return network.options
        offsets = np.arange(keys) - np.arange(keys)[:, None]
        return network.options._replace(mask=network.offset_biases[None, :, network.reach + offsets])

    def _attend(self, qkv: list[Row], queries: int) -> list[Row]:
        heads, dim, keys = self._network.heads, self._network.hidden // self._network.heads, len(qkv)
        store, options = new_store(StoreShape(heads, dim, dim, self._network.precision)), self._options(keys)
        store.resize(keys)
        parts = [(codes.reshape(3, heads, dim), scale) for codes, scale in qkv]
        for slot, ((_, k, v), scale) in enumerate(parts):
            for head in range(heads):
                store.put(slot, head, self._turned(k[head], scale, slot), (v[head], scale))
        outputs: list[list[Row]] = [[] for _ in range(queries)]
        for place in places(Layout([(0, 0, queries, keys, 0, 0)], np.arange(1), keys), heads, heads):
            (q, _, _), scale = parts[place.token]
            output = store.attend_row(self._turned(q[place.head], scale, place.token), place, options)
            assert output is not None
            outputs[place.token].append(output)
        return [self._steps.join(output) for output in outputs]

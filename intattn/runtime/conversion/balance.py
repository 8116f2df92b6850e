"""One huge input channel, or one huge column of weights, would cost all the others their precision. A balance
multiplies each column by some number, and divides by it whatever makes that input."""

import math
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...backend import Array, Backend
from ..architectures.config import Config
from ..architectures.layers import Attention, LayerSpec, layer_spec
from ..architectures.parts import Part
from .rounding import Quantised, Reals, row_runs

SPREAD, REACH = 2048, 32767  # of the rows that statistics are taken from
_SAMPLED_ROWS = 256
_PRIOR_TOKENS = 16  # that are even, and count beside an expert's own: it may have had none

Inputs = dict[str, Array]  # by matrix: int32 [tokens, width]


class Balance(NamedTuple):
    """Column j of the weights is multiplied by factors[j] / 2^shift."""

    factors: Array  # int64, up to 2^30
    shift: int

    @classmethod
    def even(cls, width: int) -> "Balance":
        return cls(np.full(width, 1 << 30), 30)

    @classmethod
    def for_rounding(cls, input_energies: list[int], weight_energies: list[int]) -> "Balance":
        """Both roundings cost least when each column is as large in the inputs as in the weights.

        The inputs' floor is for other text, which may wake a channel that the samples left quiet.
        """
        input_floor, weight_floor = median(input_energies) // 2 + 1, (median(weight_energies) >> 16) + 1
        pairs = zip(input_energies, weight_energies, strict=True)
        return cls._of([math.isqrt(math.isqrt((x + input_floor << 128) // (w + weight_floor))) for x, w in pairs])

    @classmethod
    def for_feedback(cls, input_energies: list[int], weight_energies: list[int]) -> "Balance":
        """Under feedback, the weights' rounding is least when their columns are all alike. This lies halfway."""
        floor = median(input_energies) + 1
        pairs = zip(input_energies, weight_energies, strict=True)
        return cls._of([math.isqrt(math.isqrt(math.isqrt((x + floor << 384) // (w + 1) ** 3))) for x, w in pairs])

    @classmethod
    def _of(cls, sizes: list[int]) -> "Balance":
        usual = median(sizes)
        sizes = [min(max(size, usual >> 4), usual << 10) for size in sizes]
        largest = max(sizes)
        factors = [(size << 30) // largest for size in sizes]
        return cls(np.array(factors), median(factors).bit_length() - 1)

    @property
    def input_factors(self) -> Array:
        return (int(self.factors.min()) << 30) // self.factors

    def divided(self, values: Reals) -> Reals:
        """The last values make these inputs."""
        kept, pairs = (
            values[: -len(self.factors)],
            zip(values[-len(self.factors) :], self.factors.tolist(), strict=True),
        )
        return kept + [Fraction(value.numerator << self.shift, value.denominator * factor) for value, factor in pairs]

    def divided_rows(self, matrix: Quantised) -> Quantised:
        """The last rows make these inputs."""
        mantissas, exponents, rows = matrix.mantissas.copy(), matrix.exponents.copy(), slice(-len(self.factors), None)
        mantissas[rows] = (mantissas[rows] << 31) // self.factors
        exponents[rows] += self.shift - 31
        return Quantised(matrix.stored, mantissas, exponents)


Balances = dict[str, Balance]  # by maker
Rule = Callable[[list[int], list[int]], Balance]


def column_balance(config: Config, balances: Balances, part: Part) -> Balance:
    """The output product's inputs are values, which a group of heads shares."""
    factors, shift = balances.get(part.maker) or Balance.even(part.width)
    if len(factors) < part.width:
        factors = factors.reshape(config.kv_heads, -1).repeat(config.heads // config.kv_heads, axis=0).ravel()
    return Balance(factors, shift)


def _tap_widths(config: Config, spec: LayerSpec) -> dict[str, int]:
    hidden, mlp, own = config.hidden, spec.mlp, config.own_embedding
    widths = {"qkv": hidden, "out": spec.mixer.width}
    if mlp.kind == "experts":
        return widths | {"router": hidden, "actives": mlp.active * mlp.width, "chosen": mlp.active}
    widths |= {"gate_up": hidden, "down": mlp.width}
    return widths | ({"own_projection": hidden, "own_gate": hidden, "own_out": own} if own else {})


def tap_width(config: Config, spec: LayerSpec) -> int:
    return sum(_tap_widths(config, spec).values())


def tapped_inputs(config: Config, spec: LayerSpec, taps: Array) -> Inputs:
    """An expert's are those of its own tokens."""
    widths, mlp = _tap_widths(config, spec), spec.mlp
    inputs = dict(zip(widths, np.split(taps, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True))
    if mlp.kind != "experts":
        return inputs
    normed, actives, chosen = inputs["router"], inputs.pop("actives"), inputs.pop("chosen")
    for expert in range(mlp.experts):
        tokens, places = np.nonzero(chosen == expert)
        inputs[f"experts.{expert}.gate_up"] = normed[tokens]
        inputs[f"experts.{expert}.down"] = actives.reshape(len(taps), mlp.active, -1)[tokens, places]
    return inputs


def sampled_rows(weights: Array) -> Array:
    return weights[:: -(-len(weights) // _SAMPLED_ROWS)]


def squares_by_column(codes: Array) -> Array:
    return np.einsum("ij,ij->j", codes, codes, dtype=np.int64)


class Balancer(NamedTuple):
    config: Config
    rule: Rule
    backend: Backend
    threads: int

    def balances(self, parts: list[Part], inputs: Inputs, weights_of: Callable[[Part], Array]) -> Balances:
        """The first of a maker's matrices takes all of its outputs."""
        readers = defaultdict(list)
        for part in parts:
            readers[part.maker].append(part)
        readers.pop("", None)
        return {maker: self._balance(own, inputs[own[0].name], weights_of) for maker, own in readers.items()}

    def _balance(self, readers: list[Part], inputs: Array, weights_of: Callable[[Part], Array]) -> Balance:
        energies = [self._energies(inputs), np.sum([self._energies(weights_of(part)) for part in readers], axis=0)]
        if readers[0].name.startswith("experts."):
            energies[0] += _PRIOR_TOKENS * SPREAD**2
        mixer = layer_spec(self.config, readers[0].layer or 0).mixer
        if readers[0].maker == "qkv" and isinstance(mixer, Attention):
            grouped = mixer.kv_heads, -1, mixer.head_dim
            energies = [np.reshape(part, grouped).sum(axis=1).ravel() for part in energies]
        return self.rule(*(part.tolist() for part in energies))

    def _energies(self, rows: Array) -> Array:
        """int64: each column's sum of squares, once every row is as large as every other."""
        runs = (self.backend.normalise_rows(run, None, SPREAD, REACH, self.threads) for run in row_runs(rows))
        width = rows.shape[1]
        return sum((squares_by_column(run.codes)[:width] for run in runs), np.zeros(width, np.int64))


def median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]

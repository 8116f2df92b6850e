"""One short pass through a checkpoint, a layer at a time. It finds each balance, and which layers need finer
arithmetic. docs/arithmetic-even.md specifies it."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from ...backend import Array, Placement, Rows
from ..architectures.config import Config, Need
from ..architectures.layers import key_owner, layer_spec
from ..architectures.parts import OWN_TABLE, Part, parts_of
from ..engine.engine import Engine
from ..formats.tensors import Tensors, bounded
from ..sources.weights import WeightSource
from .assembly import Assembler
from .balance import Balance, Balancer, Balances, Inputs, median, sampled_rows, tap_width, tapped_inputs
from .plain import bias_noise

USUAL, FINEST = Need(0), Need.FINE_INPUTS | Need.WIDE_ATTENTION | Need.FINE_WEIGHTS
LADDER = (USUAL, Need.WIDE_ATTENTION, Need.FINE_INPUTS, Need.FINE_INPUTS | Need.WIDE_ATTENTION)  # the cheapest first
MAX_ERROR = Fraction(1, 40)  # of a layer's output. Those of real checkpoints have about half of it
SUSPECT_ERROR = Fraction(1, 12)  # from here on, a layer may also multiply the noise of those before it
PROBE_BITS = 5  # each of its inputs is then moved by a 32nd
MAX_GAIN = Fraction(3, 2)
MAX_BIAS_NATS = Fraction(1, 2)  # such noise turns a sharp softmax too seldom for a short text to show it
SINK_GROWTH, SINK_DECAY = 16, 4  # of one token's row in a layer, beside the median token's


class Findings(NamedTuple):
    config: Config  # with its needs
    balances: dict[int | None, Balances]  # by layer


class _Excerpt(NamedTuple):
    """A source whose vocabulary is the trial's tokens, in turn."""

    config: Config
    whole: WeightSource
    tokens: list[int]

    def tensor(self, role: str, layer: int | None = None) -> Array:
        tensor = self.whole.tensor(role, layer)
        return tensor[self.tokens] if role in ("embedding", OWN_TABLE) else tensor


class _Owner(NamedTuple):
    """A layer whose keys and values later ones read."""

    tensors: Tensors  # its finest
    hidden: Rows  # its input


class Trial:
    def __init__(
        self, assembler: Assembler, config: Config, name: str, samples: list[list[int]], precision: str
    ) -> None:
        tokens, lengths = list(chain(*samples)), list(map(len, samples))
        self._whole, self._whole_config, self._name, self._precision = assembler, config, name, precision
        self._config = replace(config, vocab=len(tokens), stop_tokens=(), tied_head=True, fine_embedding=True)
        self._assembler = Assembler(
            _Excerpt(self._config, assembler.source, tokens), assembler.backend, assembler.threads
        )
        self._runs = [(range(end - size, end), 0) for size, end in zip(lengths, accumulate(lengths), strict=True)]
        self._balancer = Balancer(config, Balance.for_rounding, assembler.backend, assembler.threads)
        self._ends = self._assembler.tensors(parts_of(self._config, None), {})
        self._owners: dict[int, _Owner] = {}

    def run(self, tick: Callable[[], None], pools: bool = False) -> Findings:
        """Each layer starts from the finest result of the one before. An encoder `pools` even the rows of sinks."""
        ends = self._engine(self._config, [None], self._ends)
        hidden = ends.forward.embed(list(range(self._config.vocab)))
        ends.forward.run(hidden, self._placement(ends), 0, 0, ends.threads)  # which adds any learned positions
        balances: dict[int | None, Balances] = {}
        needs: list[Need] = []
        fine_embedding = False
        for layer in range(self._config.layers):
            balances[layer] = self._balances(layer, self._inputs(layer, hidden))
            before, (hidden, need, multiplies_noise) = hidden, self._measure(layer, balances[layer], hidden)
            if pools:
                makes_sinks, ends_sinks = sink_changes(before, hidden)
                need |= Need.FINE_WEIGHTS if makes_sinks or ends_sinks else USUAL
                multiplies_noise |= makes_sinks and self._config.two_sided
            needs = [FINEST] * (layer + 1) if multiplies_noise else [*needs, need]
            needs[key_owner(self._config, layer)] |= need & Need.WIDE_ATTENTION
            fine_embedding |= multiplies_noise
            tick()
        balances[None] = self._balances(
            None, dict.fromkeys(("embedding", "head"), ends.forward.head_inputs(hidden).codes)
        )
        tick()
        layer_needs = tuple(map(int, needs)) if any(needs) else ()
        return Findings(replace(self._whole_config, layer_needs=layer_needs, fine_embedding=fine_embedding), balances)

    def _inputs(self, layer: int, hidden: Rows) -> Inputs:
        """Those of its products, in the int8 format."""
        spec, tensors = layer_spec(self._config, layer), self._assembler.tensors(parts_of(self._config, layer))
        taps = np.empty((len(hidden.codes), tap_width(self._config, spec)), np.int32)
        self._layer(layer, USUAL, tensors)(hidden, taps)
        return tapped_inputs(self._config, spec, taps)

    def _balances(self, layer: int | None, inputs: Inputs) -> Balances:
        def weights_of(part: Part) -> Array:
            return sampled_rows((self._whole if layer is None else self._assembler).floats.matrix(part))

        return self._balancer.balances(parts_of(self._whole_config, layer), inputs, weights_of)

    def _measure(self, layer: int, balances: Balances, hidden: Rows) -> tuple[Rows, Need, bool]:
        """The layer's finest output, the least that it needs to come near that, and whether it multiplies noise."""
        fine_tensors = self._assembler.tensors(parts_of(self._with(layer, FINEST), layer), balances)
        finest = self._layer(layer, FINEST, fine_tensors)
        exact, tensors = finest(hidden, None), _first_planes(fine_tensors)
        if any(key_owner(self._config, later) == layer for later in range(layer + 1, self._config.layers)):
            self._owners[layer] = _Owner(fine_tensors, hidden)

        def error_at(need: Need) -> Fraction:
            return squared_error(self._layer(layer, need, tensors)(hidden, None), exact)

        error = error_at(USUAL)
        if error <= MAX_ERROR**2:
            return exact, USUAL, False
        if error > SUSPECT_ERROR**2:
            gain = squared_error(finest(_shaken(hidden), None), exact) * 4**PROBE_BITS
            if gain > MAX_GAIN**2 or bias_noise(self._assembler, layer) > MAX_BIAS_NATS**2:
                return exact, FINEST, True
        return exact, next((need for need in LADDER[1:] if error_at(need) <= MAX_ERROR**2), FINEST), False

    def _with(self, layer: int, need: Need) -> Config:
        """A layer whose keys it reads is at its finest, but stores them as this one needs."""
        others = Need.FINE_INPUTS | Need.FINE_WEIGHTS | need
        return replace(
            self._config, layer_needs=tuple(int(need if i == layer else others) for i in range(self._config.layers))
        )

    def _layer(self, layer: int, need: Need, tensors: Tensors) -> Callable[[Rows, Array | None], Rows]:
        """What gives a copy of some rows, after that layer, and fills any taps."""
        numbers: list[int | None] = [layer]
        number = key_owner(self._config, layer)
        if owner := self._owners[number] if number != layer else None:
            numbers, tensors = [number, layer], tensors | owner.tensors
        if self._config.own_embedding:
            numbers, tensors = [None, *numbers], tensors | self._ends
        engine = self._engine(self._with(layer, need), numbers, tensors)
        placement, count = self._placement(engine), len(engine.layers)

        def through(hidden: Rows, taps: Array | None, index: int = count - 1) -> Rows:
            after = Rows(hidden.codes.copy(), hidden.scales.copy())
            engine.forward.run(after, placement, index, index + 1, engine.threads, taps)
            return after

        if owner:
            through(owner.hidden, None, 0)
        return through

    def _engine(self, config: Config, layers: list[int | None], tensors: Tensors) -> Engine:
        tier, threads = self._assembler.backend.name, self._assembler.threads
        return Engine(config, bounded(tensors, self._name).items(), tier, threads, self._precision, layers)

    def _placement(self, engine: Engine) -> Placement:
        return engine.placer.fixed_placement(self._runs, max(len(tokens) for tokens, _ in self._runs))


def _first_planes(tensors: Tensors) -> Tensors:
    by_row = {name for name, tensor in tensors.items() if tensor.ndim == 2 or name.endswith(".row_scales")}
    halved = {name for name in by_row if OWN_TABLE not in name}
    return {name: tensor[: len(tensor) // 2] if name in halved else tensor for name, tensor in tensors.items()}


def _shaken(hidden: Rows) -> Rows:
    """Each code moves up or down, as its own lowest bit says."""
    codes = (hidden.codes >> 1) + (2 * (hidden.codes & 1) - 1) * (hidden.codes >> PROBE_BITS + 1)
    return Rows(codes, hidden.scales + np.array([0, 1], np.int32))


def _energies(rows: Rows) -> list[Fraction]:
    codes = rows.codes.astype(np.int64) >> 8
    sums, exponents = (codes * codes).sum(axis=1).tolist(), rows.scales[:, 1].tolist()
    return [(total + 1) * Fraction(4) ** exponent for total, exponent in zip(sums, exponents, strict=True)]


def sink_changes(before: Rows, after: Rows) -> tuple[bool, bool]:
    """Whether a layer makes some token's row massive, and whether it takes such a row back to the others' size.

    What is left of that row is then mostly those layers' rounding. And where attention is two-sided, any token may
    become such a sink, so a little noise before that layer changes which do.
    """
    growths = sorted(new / old for new, old in zip(_energies(after), _energies(before), strict=True))
    usual = growths[len(growths) // 2]
    return growths[-1] > usual * SINK_GROWTH**2, growths[0] * SINK_DECAY**2 < usual


def squared_error(found: Rows, exact: Rows) -> Fraction:
    """Of rows on grids, relative to each channel's own size, so that a few massive channels hide nothing."""
    lift = np.clip(found.scales[:, 1:].astype(np.int64) - exact.scales[:, 1:], -24, 2) + 24
    codes = exact.codes.astype(np.int64) >> 8
    errors = ((found.codes.astype(np.int64) << lift >> 32) - codes).clip(-(2**24), 2**24)
    energies, error_energies = ((part * part).sum(axis=0).tolist() for part in (codes, errors))
    floor = median(energies) + 1
    shares = ((error << 33) // (energy + floor) for error, energy in zip(error_energies, energies, strict=True))
    return Fraction(sum(shares), len(energies) << 32)

"""One short pass through a checkpoint, a layer at a time. It finds each balance, and which layers need finer
arithmetic. docs/arithmetic-even.md specifies it."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...backend import Array, Rows
from ..architectures.config import Config, Need
from ..architectures.layers import layer_spec
from ..architectures.parts import Part, parts_of
from ..engine.engine import Engine
from ..engine.pages import pages_for
from ..formats.tensors import Tensors, bounded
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


class Findings(NamedTuple):
    config: Config  # with its needs
    balances: dict[int | None, Balances]  # by layer


class _Excerpt(NamedTuple):
    """A source whose vocabulary is the trial's tokens, in turn."""

    config: Config
    whole: Assembler
    tokens: list[int]

    def tensor(self, role: str, layer: int | None = None) -> Array:
        tensor = self.whole.floats.tensor(role, layer)
        return tensor[self.tokens] if role == "embedding" else tensor


class Trial:
    def __init__(
        self, assembler: Assembler, config: Config, name: str, samples: list[list[int]], precision: str
    ) -> None:
        self._assembler, self._config, self._name, self._precision = assembler, config, name, precision
        self._tokens, self._lengths = list(chain(*samples)), list(map(len, samples))
        self._balancer = Balancer(config, Balance.for_rounding, assembler.backend, assembler.threads)

    def run(self, tick: Callable[[], None]) -> Findings:
        """Each layer starts from the finest result of the one before."""
        ends = self._ends()
        hidden = self._through(ends, ends.forward.embed(list(range(len(self._tokens)))))
        balances: dict[int | None, Balances] = {}
        needs: list[Need] = []
        fine_embedding = False
        for layer in range(self._config.layers):
            balances[layer] = self._balances(layer, self._inputs(layer, hidden))
            hidden, need, multiplies_noise = self._measure(layer, balances[layer], hidden)
            needs = [FINEST] * (layer + 1) if multiplies_noise else [*needs, need]
            fine_embedding |= multiplies_noise
            tick()
        balances[None] = self._balances(None, dict.fromkeys(("embedding", "head"), ends.forward.head_inputs(hidden)))
        tick()
        layer_needs = tuple(map(int, needs)) if any(needs) else ()
        return Findings(replace(self._config, layer_needs=layer_needs, fine_embedding=fine_embedding), balances)

    def _ends(self) -> Engine:
        config = replace(self._config, vocab=len(self._tokens), stop_tokens=(), tied_head=True, fine_embedding=True)
        source = _Excerpt(config, self._assembler, self._tokens)
        tensors = Assembler(source, self._assembler.backend, self._assembler.threads).tensors(
            parts_of(config, None), {}
        )
        return self._engine(config, None, tensors)

    def _inputs(self, layer: int, hidden: Rows) -> Inputs:
        """Those of its products, in the int8 format."""
        spec, tensors = layer_spec(self._config, layer), self._assembler.tensors(parts_of(self._config, layer))
        taps = np.empty((len(hidden.codes), tap_width(self._config, spec)), np.int32)
        self._through(self._engine(self._config, layer, tensors), hidden, taps)
        return tapped_inputs(self._config, spec, taps)

    def _balances(self, layer: int | None, inputs: Inputs) -> Balances:
        def weights_of(part: Part) -> Array:
            return sampled_rows(self._assembler.floats.matrix(part))

        return self._balancer.balances(parts_of(self._config, layer), inputs, weights_of)

    def _measure(self, layer: int, balances: Balances, hidden: Rows) -> tuple[Rows, Need, bool]:
        """The layer's finest output, the least that it needs to come near that, and whether it multiplies noise."""
        fine_tensors = self._assembler.tensors(parts_of(self._with(FINEST), layer), balances)
        finest = self._engine(self._with(FINEST), layer, fine_tensors)
        exact, tensors = self._through(finest, hidden), _first_planes(fine_tensors)

        def error_at(need: Need) -> Fraction:
            return squared_error(self._through(self._engine(self._with(need), layer, tensors), hidden), exact)

        error = error_at(USUAL)
        if error <= MAX_ERROR**2:
            return exact, USUAL, False
        if error > SUSPECT_ERROR**2:
            gain = squared_error(self._through(finest, _shaken(hidden)), exact) * 4**PROBE_BITS
            if gain > MAX_GAIN**2 or bias_noise(self._assembler, layer) > MAX_BIAS_NATS**2:
                return exact, FINEST, True
        return exact, next((need for need in LADDER[1:] if error_at(need) <= MAX_ERROR**2), FINEST), False

    def _with(self, needs: Need) -> Config:
        return replace(self._config, layer_needs=(int(needs),) * self._config.layers)

    def _engine(self, config: Config, layer: int | None, tensors: Tensors) -> Engine:
        tier, threads = self._assembler.backend.name, self._assembler.threads
        return Engine(config, bounded(tensors, self._name).items(), tier, threads, self._precision, [layer])

    def _through(self, engine: Engine, hidden: Rows, taps: Array | None = None) -> Rows:
        """A copy of the rows, after the engine's one layer. That of the ends has none, but adds learned positions."""
        pages = pages_for(max(self._lengths))
        engine.grow(pages * len(self._lengths))
        tables = np.arange(engine.pages, dtype=np.int64).reshape(-1, pages)
        chunks = [([0] * length, 0, table) for length, table in zip(self._lengths, tables, strict=True)]
        after = Rows(hidden.codes.copy(), hidden.scales.copy())
        engine.forward.run(after, engine.placement(chunks), 0, len(engine.stores), engine.threads, taps)
        return after


def _first_planes(tensors: Tensors) -> Tensors:
    by_row = {name for name, tensor in tensors.items() if tensor.ndim == 2 or name.endswith(".row_scales")}
    return {name: tensor[: len(tensor) // 2] if name in by_row else tensor for name, tensor in tensors.items()}


def _shaken(hidden: Rows) -> Rows:
    """Each code moves up or down, as its own lowest bit says."""
    codes = (hidden.codes >> 1) + (2 * (hidden.codes & 1) - 1) * (hidden.codes >> PROBE_BITS + 1)
    return Rows(codes, hidden.scales + np.array([0, 1], np.int32))


def squared_error(found: Rows, exact: Rows) -> Fraction:
    """Of rows on grids, relative to each channel's own size, so that a few massive channels hide nothing."""
    lift = np.clip(found.scales[:, 1:].astype(np.int64) - exact.scales[:, 1:], -24, 2) + 24
    codes = exact.codes.astype(np.int64) >> 8
    errors = ((found.codes.astype(np.int64) << lift >> 32) - codes).clip(-(2**24), 2**24)
    energies, error_energies = ((part * part).sum(axis=0).tolist() for part in (codes, errors))
    floor = median(energies) + 1
    shares = ((error << 33) // (energy + floor) for error, energy in zip(error_energies, energies, strict=True))
    return Fraction(sum(shares), len(energies) << 32)

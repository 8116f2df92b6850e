"""The fitted formats. docs/arithmetic-fit.md specifies them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ...backend import Array
from ..architectures.config import Config
from ..architectures.families import FAMILIES
from ..architectures.parts import Part, parts_of
from ..engine.engine import Engine
from ..formats.tensors import Tensors, bounded
from .assembly import Assembler
from .balance import Balance, Balancer, Balances, Inputs, column_balance
from .feedback import MatrixFitter
from .plain import plain_tensors
from .rounding import Quantised
from .samples import layer_inputs, sample_length, sample_text
from .scores import WIDE_ABOVE_NATS, gain_noise

LEAST_EXPERT_TOKENS = 1024  # an expert with fewer is fitted to some of its layer's other tokens too
_SAMPLING_SHARE = 3  # the fit proper takes about twice as long as sampling, which is thus one part in this many


def fitted_tensors(
    assembler: Assembler, config: Config, name: str, opening: tuple[int, ...], advance: Callable[[int, int], None]
) -> Iterator[Tensors]:
    """Those of each layer, and then the rest. `opening` tokens come before any text."""
    predicted: list[int] = []

    def plain() -> Iterator[tuple[str, Array]]:
        for tensors in plain_tensors(assembler):
            predicted.extend(tensors.get("wide_layers", ()))
            yield from bounded(tensors, name).items()

    engine = Engine(assembler.config, plain(), assembler.backend.name, assembler.threads)
    positions, steps = sample_length(engine), config.layers + 1
    total, drawn = _SAMPLING_SHARE * positions * steps, iter(range(1, positions))
    samples = sample_text(engine, opening, lambda: advance(next(drawn) * steps, total))
    fitter, wide = _Fitter(assembler, config, positions), []
    for done, inputs in enumerate(layer_inputs(engine, samples), 1):
        layer = done - 1 if done < steps else None
        parts = parts_of(config, layer)
        # A later family has the trial's needs instead.
        is_wide = FAMILIES[config.family].predates_even8 and layer is not None
        wide.append(is_wide and bool(predicted[done - 1] or fitter.has_uneven_gains(parts)))
        tensors = fitter.tensors(parts, inputs, wide[-1])
        advance(positions * (steps + (_SAMPLING_SHARE - 1) * done), total)
        yield tensors | ({"wide_layers": np.array(wide[:-1], np.int8)} if layer is None else {})


class _Fitter:
    def __init__(self, assembler: Assembler, config: Config, positions: int) -> None:
        self._assembler, self._config, self._first_tokens = assembler, config, slice(0, None, positions)
        self._balancer = Balancer(config, Balance.for_feedback, assembler.backend, assembler.threads)
        self._fitter = MatrixFitter(assembler.backend, assembler.threads)

    def has_uneven_gains(self, parts: list[Part]) -> bool:
        gains = [self._assembler.floats.reals(part) for part in parts if part.name in ("q_norm", "k_norm")]
        return bool(gains) and gain_noise(self._config, *gains) > WIDE_ABOVE_NATS**2

    def tensors(self, parts: list[Part], inputs: Inputs, is_wide: bool) -> Tensors:
        balances = self._balancer.balances(parts, inputs, self._assembler.floats.matrix)
        return self._assembler.tensors(parts, balances, partial(self._rounded, inputs, balances), is_wide=is_wide)

    def _rounded(self, inputs: Inputs, balances: Balances, part: Part) -> list[Quantised]:
        own, first_tokens = inputs.get(part.name), self._first_tokens
        if own is not None and part.name.startswith("experts."):
            own, first_tokens = _pooled(own, inputs["router"] if part.maker == "mlp_norm" else own[:0]), slice(0)
        weights, columns = self._assembler.floats.matrix(part), column_balance(self._config, balances, part)
        return [self._fitter.fit(weights, own, columns, part.bits, first_tokens)]


def _pooled(own: Array, others: Array) -> Array | None:
    """An expert's inputs, and enough of the others, evenly spaced."""
    lacking = min(LEAST_EXPERT_TOKENS - len(own), len(others))
    pooled = np.concatenate([own, others[:: len(others) // lacking][:lacking]]) if lacking > 0 else own
    return pooled if len(pooled) else None

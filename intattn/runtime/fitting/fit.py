"""From a checkpoint to the tensors of a fitted model. docs/arithmetic-fit.md specifies it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ... import tiers
from ...backend import Array
from ..checkpoint.convert import Quantised, Reals, gains_of, matrix_tensors, reals_of, vector_tensors
from ..checkpoint.outliers import has_uneven_qk_gains
from ..checkpoint.weights import WeightSource
from ..config import Config, Weights
from ..engine.engine import Engine
from ..formats.tensors import MATRICES, Tensors, biased_matrices, matrix_bits, matrix_shapes
from .matrix import Balance, MatrixFitter, stacked
from .samples import layer_inputs, sample_length, sample_text

_SAMPLING_SHARE = 3  # the fit proper takes about twice as long as sampling, which is thus one part in this many


def fit(
    source: WeightSource,
    plain: Tensors,
    weights: Weights,
    opening: tuple[int, ...],
    tier: str | None,
    threads: int,
    progress: Callable[[int, int], None],
) -> Tensors:
    """The same tensors on every tier. It empties `plain`, the int8 model's. `opening` tokens come before any text."""
    config, backend = replace(source.config, weights=weights), tiers.backend(tier)
    matrices = matrix_shapes(config)
    tensors = {name: tensor.copy() for name, tensor in plain.items() if name.rpartition(".")[0] not in matrices}
    engine = Engine(source.config, ((name, plain.pop(name)) for name in list(plain)), tier, threads)

    positions, parts = sample_length(engine), config.layers + 1
    total, drawn = _SAMPLING_SHARE * positions * parts, iter(range(1, positions))
    samples = sample_text(engine, opening, lambda: progress(next(drawn) * parts, total))
    fitter = _Fitter(source, config, MatrixFitter(backend, threads, slice(0, None, positions)), tensors)
    for layer, inputs in enumerate(layer_inputs(engine, samples)):
        if layer < config.layers:
            fitter.fit_layer(layer, inputs)
        else:
            fitter.fit_tables(inputs)
        progress(positions * (parts + (_SAMPLING_SHARE - 1) * (layer + 1)), total)
    return tensors


class _Fitter:
    """Adds the matrices to the int8 model's other tensors, and replaces those that balancing changes."""

    def __init__(self, source: WeightSource, config: Config, fitter: MatrixFitter, tensors: Tensors) -> None:
        self._source, self._config, self._fitter, self._tensors = source, config, fitter, tensors

    def fit_layer(self, layer: int, taps: Array) -> None:
        config, source, prefix = self._config, self._source, f"layers.{layer}."
        ends = np.cumsum([config.hidden, config.heads * config.head_dim, config.hidden])
        fitted: dict[str, Quantised] = {}
        balances: dict[str, Balance] = {}
        for (name, roles), inputs in zip(MATRICES.items(), np.split(taps, ends, axis=1), strict=True):
            weights = stacked([source.tensor(role, layer) for role in roles])
            energies = map(self._fitter.column_energies, (inputs, weights))
            if name == "out":  # its inputs are values, which a group of heads shares
                balances[name] = Balance.between(*(self._by_group(part).sum(axis=1).ravel() for part in energies))
                factors = self._by_group(balances[name].factors).repeat(config.heads // config.kv_heads, axis=1)
                columns = Balance(factors.ravel(), balances[name].shift)
            else:
                columns = balances[name] = Balance.between(*energies)
            fitted[name] = self._fitter.fit(weights, inputs, columns, matrix_bits(config, prefix + name))

        for name, norm in (("qkv", "attention_norm"), ("gate_up", "mlp_norm")):
            self._set_vector(prefix + norm, balances[name].divided(gains_of(source, norm, layer)))
        for name, maker in (("out", "qkv"), ("down", "gate_up")):
            balances[name].divide_last_rows(fitted[maker])
            if maker in biased_matrices(config):
                *others, last = (reals_of(source, f"{role}_bias", layer) for role in MATRICES[maker])
                bias = [value for part in (*others, balances[name].divided(last)) for value in part]
                self._set_vector(f"{prefix}{maker}_bias", bias)
        for name, matrix in fitted.items():
            self._tensors |= matrix_tensors(prefix + name, matrix)
        if config.qk_norm and has_uneven_qk_gains(source, layer):
            self._widen(layer)

    def fit_tables(self, inputs: Array) -> None:
        """A tied head is the embedding too, where nothing could undo a balance."""
        config, fitter, even = self._config, self._fitter, Balance.even(self._config.hidden)
        embedding, bits = self._source.tensor("embedding"), matrix_bits(config, "embedding")
        self._tensors |= matrix_tensors(
            "embedding", fitter.fit(embedding, inputs if config.tied_head else None, even, bits)
        )
        if not config.tied_head:
            head = self._source.tensor("head")
            balance = Balance.between(fitter.column_energies(inputs), fitter.column_energies(head))
            self._tensors |= matrix_tensors("head", fitter.fit(head, inputs, balance, matrix_bits(config, "head")))
            self._set_vector("final_norm", balance.divided(gains_of(self._source, "final_norm", None)))

    def _by_group(self, channels: Array) -> Array:
        return channels.reshape(self._config.kv_heads, -1, self._config.head_dim)

    def _set_vector(self, name: str, values: Reals) -> None:
        self._tensors |= vector_tensors(name, values)

    def _widen(self, layer: int) -> None:
        """Wide attention takes the gains as they are, with no ratios."""
        self._tensors["wide_layers"][layer] = 1
        self._tensors[f"layers.{layer}.ratios"][:] = 1 << 31
        for norm in ("q_norm", "k_norm"):
            self._set_vector(f"layers.{layer}.{norm}", gains_of(self._source, norm, layer))

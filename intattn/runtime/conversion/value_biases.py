"""An encoder's large value biases. Attention's weights sum to 1, so such a bias only adds a constant to its output, and
yet it would take up the values' int8 range. docs/arithmetic-even.md specifies both the test and the cure."""

from fractions import Fraction

import numpy as np

from ...backend import Array
from ..architectures.encoder_config import EncoderConfig
from ..architectures.parts import parts_of
from ..sources.weights import Source
from .assembly import Assembler
from .scores import channel_energies

MAX_BIAS_ENERGY = 16  # in a head, over the rest of its values'


def has_large_value_biases(assembler: Assembler) -> bool:
    return any(bias_energy(assembler, layer) > MAX_BIAS_ENERGY for layer in range(assembler.config.layers))


def bias_energy(assembler: Assembler, layer: int) -> Fraction:
    """Of the worst head, over what the usual head's weights make of a white input."""
    config, (qkv, *_) = assembler.config, parts_of(assembler.config, layer)
    values = qkv._replace(roles={"v": config.hidden}, rows=config.hidden)
    gains = assembler.floats.fractions(*(("mlp_norm", layer - 1) if layer else ("embedding_norm", None)))
    usual = sum(channel_energies(assembler.tensors([values]), gains)) / config.heads
    squares = [bias**2 for bias in assembler.floats.fractions("v_bias", layer)]
    worst = max(sum(squares[start : start + config.head_dim]) for start in range(0, config.hidden, config.head_dim))
    return Fraction(worst) / usual if usual else Fraction(0)


class WithoutValueBiases:
    """The same encoder, in which the output product's bias has what the values' would have added."""

    def __init__(self, source: Source[EncoderConfig], config: EncoderConfig) -> None:
        self._source, self.config = source, config

    def tensor(self, role: str, layer: int | None = None) -> Array:
        from ..sources.merge import merge  # imports numba

        tensor = self._source.tensor(role, layer)
        if role != "out_bias":
            return np.zeros_like(tensor) if role == "v_bias" else tensor
        weights, biases = self._source.tensor("out", layer), self._source.tensor("v_bias", layer)
        return merge(tensor[:, None], weights, biases[:, None], Fraction(1))[:, 0]

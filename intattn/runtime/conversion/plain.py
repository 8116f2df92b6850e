"""The int8 format: each weight to its nearest code, with no sample and no balance."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from ..architectures.config import Config
from ..architectures.parts import Part, parts_of
from ..formats.tensors import Tensors
from .assembly import Assembler
from .rounding import Reals
from .scores import WIDE_ABOVE_NATS, channel_energies, projection_noise, rounding_noise


def plain_tensors(assembler: Assembler) -> Iterator[Tensors]:
    """Those of each layer, and then the rest."""
    config, wide = assembler.config, []
    for layer in range(config.layers):
        parts = parts_of(config, layer)
        yield (tensors := assembler.tensors(parts))
        wide.append(
            _has_bare_biases(config)
            and rounding_noise(config, *_scores(assembler, parts, tensors)) > WIDE_ABOVE_NATS**2
        )
    yield assembler.tensors(parts_of(config, None)) | {"wide_layers": np.array(wide, np.int8)}


def bias_noise(assembler: Assembler, layer: int) -> Fraction:
    """The square of the score noise, in nats, that a layer's Q bias would make of its keys' int8 weights."""
    if not _has_bare_biases(assembler.config):
        return Fraction(0)
    parts = parts_of(assembler.config, layer)
    tensors = assembler.tensors([part for part in parts if part.name == "qkv"])
    return projection_noise(assembler.config, *_scores(assembler, parts, tensors))


def _has_bare_biases(config: Config) -> bool:
    """Whether Q and K have biases that no norm follows."""
    return config.qkv_bias and not (config.qk_norm or config.whole_qk_norm)


def _scores(assembler: Assembler, parts: list[Part], tensors: Tensors) -> tuple[Reals, Reals]:
    """The energies and the biases of a layer's QKV product, from its int8 tensors."""
    named, reals = {part.name: part for part in parts}, assembler.floats.reals
    qkv = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{named['qkv'].path}.")}
    return channel_energies(qkv, reals(named["attention_norm"])), reals(named["qkv_bias"])

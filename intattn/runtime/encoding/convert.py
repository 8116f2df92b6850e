"""From an encoder's float weights to its integer tensors: rounded once, and then fitted to what that encoder's
products take in on random words. docs/arithmetic.md specifies it."""

from collections.abc import Callable
from itertools import cycle
from typing import BinaryIO

import numpy as np

from ... import floats, tiers
from ...backend import Array
from ..checkpoint.convert import VANISHING, Quantised, describe_tensor, matrix_tensors, quantised_rows
from ..decoding.sampling import draw
from ..encoder_config import EncoderConfig
from ..fitting.matrix import Balance, MatrixFitter, stacked
from ..formats.encoder_tensors import LAYER_MATRICES, LAYER_NORMS
from ..formats.model_file import write_model
from ..formats.tensors import Tensors, bounded
from ..formats.versions import PLAIN_PRECISION
from ..progress import progress
from .checkpoint import EncoderCheckpoint, EncoderSource
from .engine import EncoderEngine
from .text import EncoderText, Frame, Tokenized

SAMPLE_WORDS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # short texts come often, since their errors are the largest
TOKENS_A_CHANNEL = 5  # of the samples, for each of `hidden`


class Converted:
    """A checkpoint as a model file would hold it."""

    def __init__(self, source: EncoderCheckpoint, tier: str, threads: int) -> None:
        self._source, self.assets = source, source.text_assets()
        self.text = EncoderText(self.assets, source.config)
        with progress(f"Converting {source.name} to integers", is_long=True) as advance:
            self.tensors = bounded(convert_encoder(source, self.text.frame, tier, threads, advance), source.name)

    def write(self, file: BinaryIO, precision: str = PLAIN_PRECISION) -> str:
        """Returns the digest."""
        source = self._source
        return write_model(
            file,
            source.config,
            self.tensors,
            self.assets,
            name=source.name,
            revision=source.revision,
            precision=precision,
        )


def convert_encoder(
    source: EncoderSource, frame: Frame, tier: str, threads: int, advance: Callable[[int, int], None]
) -> Tensors:
    """The same tensors on every tier."""
    config = source.config
    tensors = rounded_tensors(source, tier, threads)
    engine = EncoderEngine(config, tensors.items(), tier, threads)
    fitter = MatrixFitter(engine.backend, threads, first_tokens=slice(0))
    for layer, taps in enumerate(engine.layer_inputs(sample_texts(config, frame))):
        products = np.split(taps, config.hidden * np.arange(1, 4), axis=1)
        for (name, roles), inputs in zip(LAYER_MATRICES.items(), products, strict=True):
            weights = stacked([source.tensor(role, layer) for role in roles])
            tensors |= _matrix(f"layers.{layer}.{name}", fitter.fit(weights, inputs, Balance.even(inputs.shape[1]), 8))
        advance(layer + 1, config.layers)
    return tensors


def rounded_tensors(source: EncoderSource, tier: str, threads: int) -> Tensors:
    """An encoder that runs, before the fit."""
    return _Rounding(source, tier, threads).tensors()


def sample_texts(config: EncoderConfig, frame: Frame) -> list[Tokenized]:
    """A pair's query has a quarter of the words."""
    samples: list[Tokenized] = []
    lengths, tokens = cycle(SAMPLE_WORDS), 0
    while tokens < TOKENS_A_CHANNEL * config.hidden:
        length = min(next(lengths), config.max_tokens - frame.added)
        words = [draw(len(samples), position) % config.vocab for position in range(length)]
        samples.append(frame.around([words[: length // 4], words[length // 4 :]] if config.ranks else [words]))
        tokens += len(samples[-1].tokens)
    return samples


def _matrix(name: str, matrix: Quantised) -> Tensors:
    """A sum's grid follows its matrix's scale, so one of zeros must have a scale too small to matter."""
    tensors = matrix_tensors(name, matrix)
    if not matrix.mantissas.any():
        tensors[f"{name}.exponent"][0] = VANISHING
    return tensors


class _Rounding:
    def __init__(self, source: EncoderSource, tier: str, threads: int) -> None:
        self._source, self._backend, self._threads = source, tiers.backend(tier), threads

    def tensors(self) -> Tensors:
        config = self._source.config
        tensors = self._matrix("words", ("words",), None)
        for name in ("positions", "types", "embedding_norm", "embedding_norm_bias"):
            tensors |= self._vector(name, (name,), None)
        for layer in range(config.layers):
            for name, roles in LAYER_MATRICES.items():
                tensors |= self._product(f"layers.{layer}.{name}", roles, layer)
            for name in (norm + part for norm in LAYER_NORMS for part in ("", "_bias")):
                tensors |= self._vector(f"layers.{layer}.{name}", (name,), layer)
        for name in ("pooler", "scorer") if config.ranks else ():
            tensors |= self._product(name, (name,), None)
        return tensors

    def _product(self, name: str, roles: tuple[str, ...], layer: int | None) -> Tensors:
        biases = tuple(f"{role}_bias" for role in roles)
        return self._matrix(name, roles, layer) | self._vector(f"{name}_bias", biases, layer)

    def _matrix(self, name: str, roles: tuple[str, ...], layer: int | None) -> Tensors:
        parts = ((describe_tensor(role, layer), self._source.tensor(role, layer)) for role in roles)
        return _matrix(name, quantised_rows(self._backend, parts, self._threads))

    def _vector(self, name: str, roles: tuple[str, ...], layer: int | None) -> Tensors:
        codes, exponent, finite = floats.to_codes(stacked([self._values(role, layer) for role in roles]))
        if not finite:
            raise ValueError(f"{describe_tensor(' or '.join(roles), layer)} holds NaN or infinity")
        grid = exponent if codes.any() else VANISHING
        return {f"{name}.codes": codes, f"{name}.exponent": np.array([grid], np.int32)}

    def _values(self, role: str, layer: int | None) -> Array:
        """The keys' bias moves all of a query's scores alike, which the softmax undoes. It would only coarsen them."""
        values = self._source.tensor(role, layer).ravel()
        return np.zeros_like(values) if role == "k_bias" else values

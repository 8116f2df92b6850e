"""From a source of float weights to an engine's tensors, in any format."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .. import tiers
from .checkpoint.convert import convert
from .checkpoint.weights import WeightSource
from .config import Config, Weights
from .engine.engine import Engine
from .fitting.fit import fit
from .formats.tensors import Tensors, bounded
from .formats.weight_formats import WEIGHT_FORMATS
from .text.assets import TextAssets
from .text.tokenizer import Tokenizer


class Recipe(NamedTuple):
    """Only the format decides the result."""

    weights: Weights
    tier: str
    threads: int

    def config(self, source: WeightSource) -> Config:
        return replace(source.config, weights=self.weights)

    def tensors(
        self, source: WeightSource, name: str, text: TextAssets, advance: Callable[[int, int], None]
    ) -> Tensors:
        if not WEIGHT_FORMATS[self.weights].is_fitted:
            return bounded(convert(source, tiers.backend(self.tier), self.threads, advance), name)
        plain = bounded(convert(source, tiers.backend(self.tier), self.threads), name)
        opening = () if text.tokenizer_json is None else Tokenizer(text).unamended.opening_tokens
        return bounded(fit(source, plain, self.weights, opening, self.tier, self.threads, advance), name)

    def consume(self, config: Config, tensors: Tensors, precision: str) -> Engine:
        """Empties `tensors`, so that each matrix is freed once it is packed."""
        taken = ((name, tensors.pop(name)) for name in list(tensors))
        return Engine(config, taken, self.tier, self.threads, precision)

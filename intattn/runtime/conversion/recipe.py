"""From a source of float weights to a model's config and tensors, in any format."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

from ... import tiers
from ...backend import Array
from ..architectures.config import Config, Need
from ..architectures.encoder_config import AnyConfig, EncoderConfig
from ..architectures.families import ENCODER_FAMILIES, FAMILIES
from ..architectures.parts import head_parts
from ..formats.tensors import Tensors, bounded
from ..sources.weights import Source
from ..tables.versions import FAST_PRECISION, PLAIN_PRECISION
from ..tables.weight_formats import EVEN_WEIGHTS, PLAIN_WEIGHTS, WEIGHT_FORMATS
from ..text.assets import TextAssets
from ..text.encoder_text import EncoderText
from .assembly import Assembler
from .encoder_fit import encoder_tensors
from .even import even_tensors
from .fit import fitted_tensors
from .outliers import is_poor_at_int8
from .plain import plain_tensors
from .trial import Trial
from .trial_text import opening_tokens, trial_samples
from .value_biases import WithoutValueBiases, has_large_value_biases

Advance = Callable[[int, int], None]  # takes the work done, and its total


class Conversion(NamedTuple):
    config: AnyConfig
    tensors: Callable[[], Iterator[Tensors]]  # converts as it goes, a layer at a time


class _Body(NamedTuple):
    """An encoder's decoder, as a source by itself."""

    config: Config
    whole: Source

    def tensor(self, role: str, layer: int | None = None) -> Array:
        return self.whole.tensor(role, layer)


def _predates_even8(config: AnyConfig) -> bool:
    """A file may name a family that only a later release can convert."""
    if isinstance(config, EncoderConfig) and config.has_several_labels:
        return False
    family = (ENCODER_FAMILIES if isinstance(config, EncoderConfig) else FAMILIES).get(config.family)
    return family is not None and family.predates_even8


def default_precision(config: AnyConfig) -> str:
    return PLAIN_PRECISION if _predates_even8(config) else FAST_PRECISION


class Recipe:
    """`name` is the model's, for messages."""

    def __init__(
        self, source: Source, name: str, text: TextAssets, tier: str | None = None, threads: int | None = None
    ) -> None:
        self._source, self._name, self._text = source, name, text
        self._assembler = Assembler(source, tiers.backend(tiers.select(tier).name), tiers.thread_count(threads))

    def default_weights(self) -> str:
        config = self._source.config
        is_poor = has_large_value_biases if isinstance(config, EncoderConfig) else is_poor_at_int8
        return PLAIN_WEIGHTS if _predates_even8(config) and not is_poor(self._assembler) else EVEN_WEIGHTS

    def conversion(self, weights: str, advance: Advance = lambda done, total: None) -> Conversion:
        """It makes any trial at once."""
        config = self._source.config
        if isinstance(config, Config):
            config, tensors = self._decoder(self._assembler, replace(config, weights=weights), advance)
        else:
            config, tensors = self._encoder(config.with_weights(weights), advance)
        return Conversion(config, lambda: (bounded(part, self._name) for part in tensors()))

    def _encoder(self, config: EncoderConfig, advance: Advance) -> Conversion:
        assembler = self._assembler
        if config.decoder:
            layers = Assembler(_Body(config.decoder, self._source), assembler.backend, assembler.threads)
            decoder, tensors = self._decoder(layers, config.decoder, advance)
            assert isinstance(decoder, Config)
            head = assembler.tensors(list(head_parts(config)))
            return Conversion(replace(config, decoder=decoder), lambda: chain(tensors(), [head]))
        if config.weights == EVEN_WEIGHTS and not config.unbiased_products:
            assembler = Assembler(WithoutValueBiases(self._source, config), assembler.backend, assembler.threads)
        if config.weights == EVEN_WEIGHTS and config.has_several_labels:  # at 8 bits, close calls move by up to 0.1
            config = replace(config, fine_layers=True)  # which leave too little error to be worth a fit
            return Conversion(
                config, lambda: _counted(even_tensors(assembler, config, {}), advance, 0, config.layers + 1)
            )
        frame = EncoderText(self._text, config).frame
        return Conversion(config, lambda: encoder_tensors(assembler, frame, advance))

    def _decoder(self, assembler: Assembler, config: Config, advance: Advance) -> Conversion:
        method, steps = WEIGHT_FORMATS[config.weights].method, config.layers + 1
        if method == "rounded":
            return Conversion(config, lambda: _counted(plain_tensors(assembler), advance, 0, steps))
        if method == "balanced":
            done, total = _TRIAL_SHARE * steps, (_TRIAL_SHARE + 1) * steps
            pools = isinstance(self._source.config, EncoderConfig)
            findings = self._trial(assembler, config).run(_ticker(advance, _TRIAL_SHARE, total), pools)
            return Conversion(
                findings.config, lambda: _counted(even_tensors(assembler, *findings), advance, done, total)
            )
        if not _predates_even8(config):
            found = self._trial(assembler, config).run(lambda: None).config
            needs = tuple(int(need & ~Need.FINE_WEIGHTS) for need in map(Need, found.layer_needs))
            config = replace(config, layer_needs=needs if any(needs) else (), even_embedding=found.even_embedding)
        opening = opening_tokens(self._text)
        return Conversion(config, lambda: fitted_tensors(assembler, config, self._name, opening, advance))

    def _trial(self, assembler: Assembler, config: Config) -> Trial:
        whole = self._source.config
        even = replace(config, weights=EVEN_WEIGHTS, even_embedding=config.tied_head and isinstance(whole, Config))
        return Trial(assembler, even, self._name, trial_samples(config, self._text), default_precision(whole))


_TRIAL_SHARE = 4  # a layer's trial takes about this many times as long as its last rounding


def _ticker(advance: Advance, size: int, total: int) -> Callable[[], None]:
    done = count(size, size)
    return lambda: advance(min(next(done), total), total)


def _counted(parts: Iterator[Tensors], advance: Advance, before: int, total: int) -> Iterator[Tensors]:
    for done, part in enumerate(parts, before + 1):
        yield part
        advance(done, total)

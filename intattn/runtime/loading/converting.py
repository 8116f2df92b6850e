"""A checkpoint on its way to a file, or to memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO

from ..architectures.config import Config
from ..architectures.encoder_config import AnyConfig
from ..conversion.recipe import Conversion, Recipe
from ..formats.model_writer import ModelWriter
from ..progress import progress
from ..sources.checkpoint import Checkpoint
from ..sources.encoder_checkpoint import EncoderCheckpoint
from ..sources.hub import Folder
from ..sources.lora import LocatedAdapter
from ..tables.weight_formats import WEIGHT_FORMATS
from .places import Choices


class Converter:
    """It checks the checkpoint's configs and headers at once, and reads weights only when it is asked to."""

    def __init__(self, kind: type[AnyConfig], folder: Folder, adapter: LocatedAdapter, choices: Choices) -> None:
        self._choices = choices
        self.source: Checkpoint | EncoderCheckpoint
        if kind is Config:
            self.source = Checkpoint(folder, adapter, choices.context)
        elif adapter or choices.context is not None or self._is_fitted(choices.weights):
            raise ValueError(
                f"{folder.name!r} is an encoder, which takes neither fitted weights, an adapter nor a context"
            )
        else:
            self.source = EncoderCheckpoint(folder)

    @cached_property
    def _recipe(self) -> Recipe:
        """The text comes first, since a fault in it should not wait for the weights."""
        source, choices = self.source, self._choices
        return Recipe(source, source.name, source.text_assets, choices.tier, choices.threads)

    @cached_property
    def default_weights(self) -> str:
        return self._recipe.default_weights()

    @property
    def weights(self) -> str:
        return self._choices.weights or self.default_weights

    @property
    def makes_default(self) -> bool:
        return not self._is_fitted(self.weights) and self.weights == self.default_weights

    @contextmanager
    def conversion(self) -> Iterator[Conversion]:
        """With progress on stderr."""
        recipe, asked, name = self._recipe, self._choices.weights, self.source.name
        task = f"Fitting {asked} weights to {name}" if self._is_fitted(asked) else f"Converting {name} to integers"
        if self.source.is_text_half:
            task += " (only its text half: images are not read)"
        with progress(task, is_long=True) as advance:
            yield recipe.conversion(self.weights, advance)

    def write(self, file: BinaryIO, conversion: Conversion, precision: str) -> str:
        """Returns the digest."""
        source = self.source
        label = {"name": source.name, "revision": source.revision, "adapter": source.adapter, "precision": precision}
        writer = ModelWriter(file, conversion.config, source.text_assets, **label)  # type: ignore[arg-type]
        for tensors in conversion.tensors():
            writer.add(tensors)
        return writer.finish()

    @staticmethod
    def _is_fitted(weights: str | None) -> bool:
        return weights is not None and WEIGHT_FORMATS[weights].method == "fitted"

"""The even8 format: int8 weights that the trial has balanced."""

from collections.abc import Iterator

from ..architectures.encoder_config import AnyConfig
from ..architectures.parts import parts_of
from ..formats.tensors import Tensors
from .assembly import Assembler
from .balance import Balances


def even_tensors(assembler: Assembler, config: AnyConfig, balances: dict[int | None, Balances]) -> Iterator[Tensors]:
    """Those of each layer, and then the rest. A layer need have no balances."""
    for layer in (*range(config.layers), None):
        yield assembler.tensors(parts_of(config, layer), balances.get(layer, {}))

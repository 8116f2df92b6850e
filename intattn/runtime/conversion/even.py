"""The even8 format: int8 weights that the trial has balanced."""

from collections.abc import Iterator

from ..architectures.parts import parts_of
from ..formats.tensors import Tensors
from .assembly import Assembler
from .trial import Findings


def even_tensors(assembler: Assembler, findings: Findings) -> Iterator[Tensors]:
    """Those of each layer, and then the rest."""
    config, balances = findings
    for layer in (*range(config.layers), None):
        yield assembler.tensors(parts_of(config, layer), balances[layer])

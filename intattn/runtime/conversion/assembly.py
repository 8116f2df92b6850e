"""From a source's floats to the tensors of some parts, in any format."""

from collections.abc import Callable

import numpy as np

from ...backend import Backend
from ...fixed import scale_pair
from ...floats import bit_lengths
from ..architectures.config import Config
from ..architectures.parts import Part
from ..formats.tensors import Tensors
from ..sources.weights import Source
from .balance import Balances, column_balance
from .folding import Floats, naming, stacked
from .rounding import (
    VANISHING,
    Quantised,
    Reals,
    balanced_rows,
    float_vector_tensors,
    matrix_tensors,
    plain_rows,
    row_runs,
    vector_tensors,
)
from .scores import split_gains

Rounder = Callable[[Part], list[Quantised]]  # a matrix's planes


class Assembler:
    def __init__(self, source: Source, backend: Backend, threads: int) -> None:
        self.source, self.config, self.floats = source, source.config, Floats(source)
        self.backend, self.threads = backend, threads
        self._is_decoder = isinstance(self.config, Config)

    def tensors(
        self,
        parts: list[Part],
        balances: Balances | None = None,
        rounder: Rounder | None = None,
        *,
        is_wide: bool = False,
    ) -> Tensors:
        """Flags are all zeros. With `is_wide`, QK-norm gains stay as they are, with no ratios."""
        tensors: Tensors = {}
        vectors: dict[str, Reals] = {}
        for part in parts:
            divisor = (balances or {}).get(
                "final_norm" if part.name == "embedding_gain" else part.name.removesuffix("_bias")
            )
            if part.kind in ("matrix", "table"):
                planes = rounder(part) if rounder else self.rounded(part, balances)
                tensors |= self.matrix(part, [divisor.divided_rows(plane) for plane in planes] if divisor else planes)
            elif part.kind == "ratios" and is_wide:
                tensors[part.path] = np.full(part.rows, 1 << 31, np.int64)
            elif part.kind == "ratios":
                q, k = (part._replace(name=name).path for name in ("q_norm", "k_norm"))
                vectors[q], vectors[k], tensors[part.path] = split_gains(vectors[q], vectors[k])
            elif part.kind == "flags":
                tensors[part.path] = np.zeros(part.rows, np.int8)
            elif part.kind == "rows" or not self._is_decoder:
                tensors |= self._float_vector(part)
            else:
                reals = self.floats.reals(part)
                vectors[part.path] = divisor.divided(reals) if divisor else reals
        for path, values in vectors.items():
            tensors |= vector_tensors(path, values)
        return tensors

    def rounded(self, part: Part, balances: Balances | None) -> list[Quantised]:
        """Each weight to its nearest code."""
        columns, runs = None if balances is None else column_balance(self.config, balances, part), []
        is_rest = part.name == "embedding_rest"  # a second plane by itself, since a tied head has no use for it
        planes = part.planes + is_rest
        for role in part.roles:
            weights = self.floats.tensor(role, part.layer)
            with naming(role, part.layer):
                for run in row_runs(weights):
                    if columns is None:
                        runs.append([plain_rows(self.backend, run, self.threads)])
                    else:
                        runs.append(balanced_rows(self.backend, run, *columns, planes, self.threads)[is_rest:])
        return [Quantised.joined(plane) for plane in zip(*runs, strict=True)]

    def matrix(self, part: Part, planes: list[Quantised]) -> Tensors:
        """An encoder's sums take their grid from the matrix's scale, so zeros need one too small to matter."""
        matrix = planes[0] if len(planes) == 1 else Quantised.joined(planes)
        if multipliers := self.floats.multipliers(part):
            scales = {multiplier: scale_pair(multiplier) for multiplier in set(multipliers)}
            mantissas, exponents = np.resize([scales[m] for m in multipliers], (len(matrix.stored), 2)).T
            drop = np.maximum(bit_lengths(matrix.mantissas) - 31, 0)
            matrix = Quantised(
                matrix.stored, (matrix.mantissas >> drop) * mantissas, matrix.exponents + drop + exponents
            )
        return matrix_tensors(part.path, matrix, 0 if self._is_decoder else VANISHING)

    def _float_vector(self, part: Part) -> Tensors:
        """An encoder's K bias moves all of a query's scores alike, and so would only coarsen the keys."""
        own = {role: self.floats.tensor(role, part.layer).ravel() for role in part.roles}
        own = own or {part.name: np.zeros(part.rows, np.float32)}
        values = stacked([np.zeros_like(tensor) if role == "k_bias" else tensor for role, tensor in own.items()])
        with naming(" or ".join(own), part.layer):
            return float_vector_tensors(part.path, values)

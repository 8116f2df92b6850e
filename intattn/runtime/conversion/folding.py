"""A checkpoint's floats as our parts take them: in our order of channels, and with the config's multipliers."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import cycle
from typing import Any

import numpy as np

from ... import floats
from ...backend import Array
from ..architectures.config import Config
from ..architectures.parts import Part
from ..engine.rope import attention_factor
from ..sources.weights import Source
from .rounding import Reals


def stacked(matrices: list[Array]) -> Array:
    """float32 holds each of the other float types exactly."""
    if len(matrices) == 1:
        return matrices[0]
    alike = all(matrix.dtype == matrices[0].dtype for matrix in matrices)
    return np.concatenate(matrices, dtype=matrices[0].dtype if alike else np.float32)


@contextmanager
def naming(role: str, layer: int | None) -> Iterator[None]:
    """Around the rounding of a tensor, which raises ValueError for one cause only."""
    try:
        yield
    except ValueError:
        where = "" if layer is None else f" in layer {layer}"
        raise ValueError(f"the checkpoint's {role} tensor{where} holds NaN or infinity") from None


class Floats:
    """It keeps the tensors of one layer, since the trial and the fit read each several times."""

    def __init__(self, source: Source[Any]) -> None:
        self._source, self._config = source, source.config
        self._layer: int | None = None
        self._kept: dict[str, Array] = {}

    def tensor(self, role: str, layer: int | None) -> Array:
        if layer != self._layer:
            self._layer, self._kept = layer, {}
        if role not in self._kept:
            tensor, order = self._source.tensor(role, layer), self._order(role, layer)
            self._kept[role] = tensor if order is None else tensor[order]
        return self._kept[role]

    def matrix(self, part: Part) -> Array:
        return stacked([self.tensor(role, part.layer) for role in part.roles])

    def fractions(self, role: str, layer: int | None) -> Reals:
        tensor = self.tensor(role, layer)
        with naming(role, layer):
            return floats.to_fractions(tensor, role)

    def reals(self, part: Part) -> Reals:
        """A decoder's gain or bias, exactly."""
        values = [value for role in part.roles for value in self.fractions(role, part.layer)]
        if part.kind != "bias" and self._config.gain_offset:
            values = [value + 1 for value in values]
        if multipliers := self.multipliers(part):
            values = [value * multiplier for value, multiplier in zip(values, cycle(multipliers))]
        return values or [Fraction(1)] * part.rows

    def multipliers(self, part: Part) -> Reals | None:
        """Of the rows in turn, and repeated. In a pass, each would be another operation."""
        config, name = self._config, part.name.removesuffix("_bias").rpartition(".")[2]
        if not isinstance(config, Config):
            return None
        branch_ends = ("attention_output_norm", "mlp_output_norm") if config.output_norms else ("out", "down")
        if name in branch_ends and config.residual_multiplier != 1:
            return [Fraction(config.residual_multiplier)]
        if name == "final_norm" and config.logit_divisor != 1:
            return [1 / Fraction(config.logit_divisor)]
        if name == "qkv" and part.layer is not None and (rope := config.ropes[config.layer_ropes[part.layer]]).pairs:
            # Scores are multiplied by the square of the attention factor, which is meant only for the pairs that turn.
            half = [Fraction(1)] * rope.pairs + [attention_factor(rope) ** -2] * (config.head_dim // 2 - rope.pairs)
            return half * 2 * config.heads + [Fraction(1)] * (2 * config.kv_heads * config.head_dim)
        return None

    def _order(self, role: str, layer: int | None) -> Array | None:
        """Under partial RoPE, each half of a head gets half of the channels that turn, and then half of the others."""
        config = self._config
        if not isinstance(config, Config) or layer is None or role.removesuffix("_bias") not in ("q", "k"):
            return None
        if not (pairs := config.ropes[config.layer_ropes[layer]].pairs):
            return None
        turning, still = np.split(np.arange(config.head_dim), [2 * pairs])
        head = np.hstack([turning.reshape(2, -1), still.reshape(2, -1)]).ravel()
        heads = config.heads if role.startswith("q") else config.kv_heads
        return (np.arange(heads)[:, None] * config.head_dim + head).ravel()

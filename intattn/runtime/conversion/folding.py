"""A checkpoint's floats as our parts take them: in our order of channels, and with the config's multipliers."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import cycle
from typing import Any

import numpy as np

from ... import floats
from ...backend import Array
from ...fixed import square_root
from ..architectures.config import Config
from ..architectures.layers import Attention, key_owner, layer_spec
from ..architectures.parts import KEYS_AGAIN, OWN_TABLE, Part
from ..engine.rope import attention_factor
from ..sources.weights import Source
from .rounding import Reals
from .scores import pair_sizes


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
            tensor, order = self._source.tensor(role.replace(KEYS_AGAIN, "k"), layer), self._order(role, layer)
            tensor = tensor.T if role == "filter" else tensor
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
        if part.kind != "bias" and self._config.gain_offset and "delta_norm" not in part.roles:
            values = [value + 1 for value in values]
        if multipliers := self.multipliers(part):
            values = [value * multiplier for value, multiplier in zip(values, cycle(multipliers))]
        return values * (part.rows // len(values)) if values else [Fraction(part.kind != "bias")] * part.rows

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
        if name in (OWN_TABLE, "own_projection", "own_norm"):  # the table's row and the norm's are added, over √2
            squares = {OWN_TABLE: Fraction(config.own_embedding, 2), "own_projection": Fraction(1, config.hidden)}
            return [square_root(squares.get(name, Fraction(1, 2)))]
        if name in ("qkv", "q_norm", "k_norm") and part.layer is not None:
            mixer = layer_spec(config, part.layer).mixer
            return self._score_multipliers(config, mixer, name, part.rows) if isinstance(mixer, Attention) else None
        return None

    def _score_multipliers(self, config: Config, mixer: Attention, name: str, rows: int) -> Reals | None:
        if config.shared_layers and name != "qkv":
            evening = self._key_evening(config, mixer.owner)
            return evening if name == "k_norm" else [1 / factor for factor in evening]
        rope = config.ropes[mixer.rope]
        if not rope.leading_pairs or name != ("q_norm" if mixer.qk_norm else "qkv"):
            return None
        # Scores are multiplied by the square of the attention factor, which is meant only for the pairs that turn.
        head = ([Fraction(1)] * rope.pairs + [attention_factor(rope) ** -2] * (mixer.head_dim // 2 - rope.pairs)) * 2
        return head if mixer.qk_norm else head * mixer.heads + [Fraction(1)] * (rows - mixer.width)

    def _key_evening(self, config: Config, owner: int) -> Reals:
        """Times these, each RoPE pair's key gain is as large as the largest query gain that meets it, over them."""

        def sizes(role: str, layer: int) -> Reals:
            with naming(role, layer):
                return pair_sizes(floats.to_fractions(self._source.tensor(role, layer), role))

        queries = [sizes("q_norm", layer) for layer in range(config.layers) if key_owner(config, layer) == owner]
        pairs = zip(map(max, zip(*queries, strict=True)), sizes("k_norm", owner), strict=True)
        return [square_root(q / k) if q and k else Fraction(1) for q, k in pairs]

    def _order(self, role: str, layer: int | None) -> Array | None:
        """Of its rows, where ours is not the checkpoint's."""
        config, role = self._config, role.removesuffix("_bias")
        if not isinstance(config, Config) or layer is None:
            return None
        if role == "conv_in":  # the factor of the filter's output goes last, where a balance can reach it
            return np.arange(3 * config.hidden).reshape(3, -1)[[0, 2, 1]].ravel()
        mixer = layer_spec(config, layer).mixer
        if role not in ("q", "k", "q_norm", "k_norm") or not isinstance(mixer, Attention):
            return None
        pairs, dim, is_gated = config.ropes[mixer.rope].leading_pairs, mixer.head_dim, mixer.is_gated and role == "q"
        if not pairs and not is_gated:
            return None
        # Under partial RoPE, each half of a head gets half of the channels that turn, and then half of the others.
        turning, still = np.split(np.arange(dim), [2 * pairs])
        head = np.hstack([turning.reshape(2, -1), still.reshape(2, -1)]).ravel()
        starts = np.arange({"q": mixer.heads, "k": mixer.kv_heads}.get(role, 1))[:, None] * dim * (1 + is_gated)
        # Each head's gate follows its query there, and here all the gates follow all the queries.
        return np.concatenate([starts + head, *([starts + dim + np.arange(dim)] if is_gated else [])], axis=None)

"""Single layers with a convolution, a delta net or a gate on attention, from states and rows at their bounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import tiers
from ..backend import INPUT_BITS, STATE_REACH, Array, Rows, StateShape
from ..runtime.architectures.layers import layer_spec
from ..runtime.architectures.parts import parts_of
from ..runtime.conversion.assembly import Assembler
from ..runtime.conversion.balance import tap_width
from ..runtime.engine.engine import Engine
from ..runtime.engine.placing import Chunk
from .formula import Formula
from .models import FormulaWeights

_TOKENS = 9
_ONE_LAYER = dict(num_hidden_layers=1, hidden_size=22, intermediate_size=16, num_attention_heads=2)


class _Layer(FormulaWeights):
    """Some roles have other sizes, which are given as exponents."""

    def __init__(self, family: str, exponents: dict[str, int], **settings: Any) -> None:
        super().__init__(family, **_ONE_LAYER, **settings)
        self._exponents = exponents

    def tensor(self, role: str, layer: int | None = None) -> Array:
        tensor = super().tensor(role, layer)
        return Formula(role).reals(tensor.shape, self._exponents[role]) if role in self._exponents else tensor


def _fill(shape: StateShape, words: Array, formula: Formula) -> None:
    """Codes of every size. Its heads' units are the least, one near its values', and the largest."""
    codes, inputs, units, grids = shape.parts(words)
    codes[:] = formula.codes(codes.shape, np.int32)
    codes[1::3, :, ::2] = -(2**31)
    inputs[:] = formula.integers(inputs.shape, -(2**INPUT_BITS), 2**INPUT_BITS)
    units[:] = np.resize([2**30, -STATE_REACH, 2**31 - 1, -62, 2**30, STATE_REACH], units.shape)
    grids[:] = STATE_REACH + formula.integers(grids.shape, -70, -20)


def _results(source: _Layer, tier: str, threads: int) -> Iterator[Array]:
    """From an empty state, and from a full one. Some rows are zeros, so that only the state speaks."""
    config, formula = source.config, Formula("mixers")
    tensors = Assembler(source, tiers.backend(tier), threads).tensors(parts_of(config, 0))
    for precision, is_full in (("int8", False), ("fast", False), ("fast", True)):
        engine = Engine(config, tensors.items(), tier, threads, precision, [0])
        engine.groups.full.resize(1)
        engine.groups.states.resize(3)
        states = list(zip((0, 2, _TOKENS), engine.groups.states.arrays, strict=True))
        if is_full and (shape := engine.layers[0].state):
            _fill(shape, states[0][1], formula)
        codes = formula.integers((_TOKENS, config.hidden), -(2**30), 2**30, np.int32)
        codes[[0, 4, 5, 6, 7]] = 0
        rows = Rows(codes, np.tile(np.array([2**30, -60], np.int32), (_TOKENS, 1)))
        taps = np.zeros((_TOKENS, tap_width(config, layer_spec(config, 0))), np.int32)
        placement = engine.placer.placement([Chunk([0] * _TOKENS, 0, np.zeros(1, np.int64), states=states)])
        engine.forward.run(rows, placement, 0, 1, threads, taps)
        yield from (taps, *rows, states[1][1], states[2][1])


def convolutions(tier: str, threads: int) -> Iterator[Array]:
    for taps, has_bias in ((2, True), (8, False)):
        yield from _results(_Layer("lfm2", {}, full_attn_idxs=[], conv_L_cache=taps, conv_bias=has_bias), tier, threads)


def delta_nets(tier: str, threads: int) -> Iterator[Array]:
    """The largest keys, and values that fill the widest sweep and leave some over; then gates that saturate."""
    sizes = dict(linear_key_head_dim=192, linear_value_head_dim=144, linear_num_value_heads=3)
    yield from _results(_Layer("qwen3_5_text", {"rate_logs": 4}, **sizes), tier, threads)
    extremes = {"steps": 14, "strengths": 5, "step_offsets": 15, "rate_logs": 8, "delta_in": -12}
    sizes = dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_value_head_dim=16, rms_norm_eps=0)
    yield from _results(_Layer("qwen3_5_text", extremes, **sizes), tier, threads)


def output_gates(tier: str, threads: int) -> Iterator[Array]:
    """Logits within the sigmoid's table, and past both its ends."""
    yield from _results(_Layer("qwen3_5_text", {"q": 3}, full_attention_interval=1, head_dim=40), tier, threads)

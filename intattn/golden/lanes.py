"""Attention on both sides of the guards of its 32-bit forms. Each case names the side that all its rows are on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import floats
from ..attend import attention
from ..backend import Array
from .attention import formula_operands
from .formula import Formula, around


class Case(NamedTuple):
    name: str
    operands: tuple[Array, Array, Array]
    settings: dict[str, Any]
    in_lanes: bool = True  # whether the softmax site takes its fast path

    def run(self, tier: str, threads: int) -> Array:
        return attention(*self.operands, **{"precision": "int8", **self.settings}, tier=tier, threads=threads)


def _singles(numbers: Array, exponent: int | Array = 0) -> Array:
    return floats.from_fixed(numbers, exponent, np.dtype(np.float32))


def biases() -> Iterator[Case]:
    formula, shape = Formula("biases"), (1, 2, 5, 37)
    operands = q, k, v = formula_operands(formula, 5, 37, 32)
    for exponent in (-26, -24, -12, 0, 6, 8, 14):  # from entries that round to nothing, to gaps past 32 bits
        yield Case(f"within 2^{exponent}", operands, {"attn_mask": formula.reals(shape, exponent)})
    yield Case("ties", operands, {"attn_mask": _singles(formula.integers(shape, -9, 9), -25)})
    quarter_nats = np.array([0, -1, -3, *range(-1032, -1004), *range(-12, -6)])  # around the 254 nats that are near
    for top in (0, 254, 300, -5000, 2**22 - 1, 2**22, -(2**22)):
        mask = _singles(4 * top + quarter_nats, -2)
        yield Case(f"the largest is {top}", operands, {"attn_mask": mask}, abs(top) < 2**22)
    bias, shown = formula.reals(shape, 2), np.arange(37) % 5 > 0
    for hidden, usual in ((-np.inf, True), (-1e4, True), (-1e7, False), (-1e9, True)):
        yield Case(f"padded with {hidden}", operands, {"attn_mask": np.where(shown, bias, np.float32(hidden))}, usual)
    yield Case("float64", operands, {"attn_mask": formula.reals(shape, 2, np.float64)}, False)
    settings = {"is_causal": True, "q_offset": 28, "left_window_size": 20, "softcap": 3.0, "sinks": [0.5, -1.0]}
    yield Case("with everything", operands, {"attn_mask": bias[..., :31], **settings})

    # A far key matters after all if its score, or its value, makes up for its bias.
    far_first = np.array([-300, 0.5, *[0] * 35], np.float32)
    for size, vanishes in ((8, True), (100, False)):
        loud = k.copy()
        loud[:, :, 0] = size
        yield Case(f"a far key of {size}", (np.ones_like(q), loud, v), {"attn_mask": far_first, "scale": 0.1}, vanishes)
    for exponent, vanishes in ((100, True), (250, False)):
        exponents = np.where(np.arange(37) == 0, exponent, -exponent)[:, None]
        loud = formula.reals(v.shape, exponents, np.float64)
        doubles = formula.reals(q.shape, 1, np.float64), k, loud
        yield Case(f"a far value of 2^{exponent}", doubles, {"attn_mask": far_first}, vanishes)


def softcaps() -> Iterator[Case]:
    formula = Formula("softcaps")
    for exponent in (1, 4):  # with the larger, scores reach the table's end under the small caps
        operands = formula_operands(formula, 5, 150, 32, exponent=exponent)
        for cap in (1e-4, 0.01, 0.7, 5.0, 50.0, 60568.0, 60569.0):
            yield Case(f"{cap} on 2^{exponent}", operands, {"softcap": cap}, cap < 60569)
    yield Case("scores past a lane", formula_operands(formula, 5, 40, 32, exponent=11), {"softcap": 50.0}, False)


def shapes() -> Iterator[Case]:
    """The guards that choose between forms with no counter of their own."""
    formula = Formula("shapes")
    for queries in around(16, 32):  # whole sets of lanes, and whole tiles
        yield Case(f"{queries} queries", formula_operands(formula, queries, queries + 32, 20, heads=(1, 1)), {})
    for keys in (8192, 8193, 65600):  # sums at the end of int32; a mass of two runs
        _, k, v = formula_operands(formula, 1, keys, 1, heads=(1, 1))
        q, v[:] = np.zeros((1, 1, 2, 1), np.float32), 127
        q[0, 0, 1] = 1
        yield Case(f"{keys} keys", (q, k, v), {})
    operands = formula_operands(formula, 33, 200, 8, heads=(6, 3), batch=6)  # slices, with a short one in each entry
    settings = {"sinks": formula.reals(6), "attn_mask": formula.reals((6, 6, 1, 200)), "precision": "auto"}
    yield Case("slices", operands, {"nonpad_kv_seqlen": [200, 2, 90, 200, 17, 64], **settings})
    for exponent in (-150, -127, -96, -95, -94, 96, 127):  # subnormal inputs and outputs, and saturated ones
        q, k, v = formula_operands(formula, 3, 9, 16)
        yield Case(f"values within 2^{exponent}", (q, k, formula.reals(v.shape, exponent)), {})


def results(cases: Callable[[], Iterator[Case]], tier: str, threads: int) -> Iterator[Array]:
    return (case.run(tier, threads) for case in cases())

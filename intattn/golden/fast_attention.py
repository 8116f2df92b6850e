"""Attention at the fast precision: on both sides of each of its guards, with rows or keys in the lanes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import floats
from ..attend import attend, attention
from ..backend import Array
from ..cache import KVCache, PagePool
from .attention import Case, formula_operands, paged, settings_cases, suspects
from .formula import Formula, around


def _sizes(formula: Formula) -> Iterator[Case]:
    """Rotations of each size, bands, the numbers of rows that get the lanes, and keys shared by threads."""
    for dim in (1, 6, 24, 48, 80, 128, 200, *around(16, 64)):
        yield formula_operands(formula, 17, 19, dim), {}
    for keys in (1, 2, *around(16, 64, 128), 600):
        yield formula_operands(formula, 1, keys, 16, v_dim=40), {}
    for queries in (*range(1, 8), 11, 12, 13, 21, 22, 26, 33):
        yield formula_operands(formula, queries, 70, 32, heads=(1, 1)), {"is_causal": True, "q_offset": 50}
    yield formula_operands(formula, 32, 520, 16, heads=(1, 1)), {"left_window_size": 515, "q_offset": 500}


def _magnitudes(formula: Formula) -> Iterator[Case]:
    """From scores that vanish to scores that 16 bits cannot hold; floats of every type, subnormal ones included."""
    for exponent in (-140, -100, -20, *range(0, 12, 2)):
        yield formula_operands(formula, 4, 40, 32, exponent=exponent), {}
    for dtype in floats.dtypes():
        for exponent in (-14, 1):
            yield formula_operands(formula, 5, 37, 21, exponent=exponent, dtype=dtype), {"is_causal": True}
    q, k, _ = formula_operands(formula, 16, 70, 16, dtype=np.float64)
    for lowest, highest in ((-400, -370), (-140, -120), (-100, 100), (240, 250)):
        yield (q, k, formula.reals(k.shape, formula.integers((1, 1, 70, 1), lowest, highest), np.float64)), {}
    q, k, v = (np.full((1, 1, tokens, 64), 127, np.float32) for tokens in (32, 130, 130))
    yield (q, k, v * (np.arange(64) == 0)), {"scale": 1e-6}  # every sum at its largest


def _in_lanes(formula: Formula) -> Iterator[Case]:
    operands, shape = formula_operands(formula, 16, 150, 16), (1, 2, 16, 150)
    shown, bias = formula.integers(shape, 0, 3) > 0, formula.reals(shape, 3)
    shown[..., 64:128] = shown[0, 1, 2] = False
    masks = shown, bias, np.where(shown, bias, np.float32(-1e9)), formula.reals(150, 8, np.float64)
    variants: list[dict[str, Any]] = [
        *({"attn_mask": mask} for mask in masks),
        {"attn_mask": masks[2], "softcap": 3.0, "sinks": formula.reals(2, 2), "is_causal": True, "q_offset": 130},
        {"softcap": 2**30, "left_window_size": 40, "right_window_size": 2, "q_offset": 100},
        {"is_causal": True, "q_offset": -3, "scale": -0.3},
    ]
    return ((operands, settings) for settings in variants)


def tensors(tier: str, threads: int) -> Iterator[Array]:
    formula = Formula("fast")
    for cases in (_sizes, _magnitudes, settings_cases, _in_lanes):
        for operands, settings in cases(formula):
            if not settings.get("return_scores"):
                yield attention(*operands, **settings, precision="fast", tier=tier, threads=threads)


def fine_rows(tier: str, threads: int) -> Iterator[Array]:
    """The default's suspects: the results, and the rows that were scored finely. Then the same through caches."""
    formula = Formula("fine rows")
    for (q, k, v), settings in suspects(formula):
        settings.pop("scores", None)
        result = attend(q, k, v, **settings, precision="fast", tier=tier, threads=threads)
        yield from (array for array in result if array is not None)
        cache = KVCache(2, k.shape[3], precision="fast", tier=tier, threads=threads)
        for part in (slice(17), slice(17, None)):
            cache.append(k[0, :, part], v[0, :, part])
        yield cache.attend(np.repeat(q[0, :, :8], 4, axis=0), scale=settings.get("scale"))
    for spikes in ([0], [70], [3, 191]):  # the bands after the last keep their logits
        q, k, v = formula_operands(formula, 26, 200, 64, heads=(1, 1), exponent=2)
        k[:, :, spikes, 5], q[..., 5] = 50, 1
        moved: dict[str, Any] = {"attn_mask": formula.reals((26, 200), 2), "sinks": [1.0], "softcap": 30.0}
        for settings in ({}, moved):
            result = attend(q, k, v, **settings, precision="fast", tier=tier, threads=threads)
            yield from (array for array in result if array is not None)
    for lowest, highest in ((-420, -380), (-3, 6), (10, 20)):
        k = formula.reals((70, 2, 24), formula.integers((70, 2, 1), lowest, highest), np.float64)
        k[5] = 0
        yield from paged(formula, PagePool(2, 24, precision="fast", tier=tier, threads=threads), k, None)

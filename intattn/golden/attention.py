"""Attention at each precision, on whole tensors and through the caches. Each section yields its results."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from .. import floats
from ..attend import SCORES, attend, attention
from ..backend import Array
from ..cache import KVCache, PagePool
from .formula import Formula, around

Case = tuple[tuple[Array, Array, Array], dict[str, Any]]


def formula_operands(
    formula: Formula, queries: int, keys: int, dim: int, *, heads: tuple[int, int] = (2, 1), batch: int = 1,
    v_dim: int | None = None, exponent: int = 1, dtype: Any = np.float32,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Every key and value has a size of its own, so that their steps differ."""
    tokens = (batch, heads[1], keys)
    return (
        formula.reals((batch, heads[0], queries, dim), exponent, dtype),
        formula.reals((*tokens, dim), formula.integers((*tokens, 1), exponent - 2, exponent), dtype),
        formula.reals((*tokens, v_dim or dim), formula.integers((*tokens, 1), -3, 3), dtype),
    )


def _sizes(formula: Formula) -> Iterator[Case]:
    """Blocks of 16, tiles of rows, runs of 512 keys, keys shared by threads, and the head size guards."""
    for dim in (1, 2, 6, 24, 80, 100, 256, *around(16, 32, 64, 512, 576)):
        yield formula_operands(formula, 3, 19, dim), {}
    for keys in (1, 2, *around(4, 8, 16, 32, 512), 1100):
        yield formula_operands(formula, 2, keys, 16, v_dim=40), {}
    for queries in (*range(1, 10), *around(12, 24), 49):
        yield formula_operands(formula, queries, 50, 32, heads=(1, 1)), {"is_causal": True}
    yield formula_operands(formula, 70, 70, 64, heads=(6, 2), batch=2), {"is_causal": True}


def _magnitudes(formula: Formula) -> Iterator[Case]:
    """From scores that vanish to scores that leave a 32-bit lane; `auto` turns wide on the way."""
    for exponent in (-140, -20, *range(12)):
        yield formula_operands(formula, 4, 40, 32, exponent=exponent), {}
    for dtype, exponent in product(floats.dtypes(), (-14, 1)):
        yield formula_operands(formula, 5, 37, 21, exponent=exponent, dtype=dtype), {"is_causal": True}
    q, k, v = formula_operands(formula, 9, 40, 64)
    k[:, :, 20:, 3] = 500
    yield (q, k, v), {"is_causal": True, "q_offset": 16}
    for keys, dim in ((1100, 16), (20, 512), (20, 576), (20, 592)):  # every sum at its largest
        q, k, v = (np.full((1, 1, tokens, dim), 127, np.float32) for tokens in (1, keys, keys))
        yield (q, k, v), {"scale": 1e-6}


def settings_cases(formula: Formula) -> Iterator[Case]:
    operands, shape = formula_operands(formula, 7, 45, 24, heads=(4, 2), batch=2), (2, 4, 7, 45)
    shown, bias, sinks = formula.integers(shape, 0, 3) > 0, formula.reals(shape, 2), formula.reals(4, 2)
    shown[0, 1, 2] = False
    masks = [shown, shown[0, 0, :, :33], bias, formula.reals(45, 3, np.float64), formula.reals(45, 2, np.float16)]
    masks += [np.where(shown, seen, np.float32(hidden)) for seen in (0, bias) for hidden in (-np.inf, -1e9, -40000)]
    everything = {"attn_mask": masks[-3], "softcap": 3.0, "sinks": sinks, "is_causal": True, "q_offset": 30}
    variants: list[dict[str, Any]] = [
        *({"attn_mask": mask} for mask in masks),
        *({"softcap": cap} for cap in (0.01, 2.0, 50.0, 2**30)),
        *({"scale": scale} for scale in (0.0, -0.3, 7.0)),
        *({"is_causal": True, "q_offset": offset} for offset in (-3, 38, 2**40)),
        *({"left_window_size": size, "right_window_size": 2, "q_offset": 30} for size in (0, *around(16))),
        *({"return_scores": kind, **everything} for kind in SCORES),
        {"is_causal": True, "nonpad_kv_seqlen": [4, 33]},
        {"nonpad_kv_seqlen": [0, 45]},
        {"sinks": sinks},
        {"sinks": [-np.inf, -60.0, 60.0, 2.0**23]},
    ]
    return ((operands, settings) for settings in variants)


def tensors(precision: str, tier: str, threads: int) -> Iterator[Array]:
    formula = Formula("attention")
    for cases in (_sizes, _magnitudes, settings_cases):
        for operands, settings in cases(formula):
            result = attention(*operands, **settings, precision=precision, tier=tier, threads=threads)
            yield from result if isinstance(result, tuple) else (result,)


def _spiked(formula: Formula, dim: int, query_rest: int, key_rest: int) -> tuple[Array, Array, Array]:
    """Channel 0 stands out from others within 2^rest. The queries' sizes span both rules, and the keys nearly tie."""
    _, _, v = formula_operands(formula, 12, 20, dim, heads=(2, 2))
    q, k = formula.integers((1, 2, 12, dim), -256, 256), formula.integers((1, 2, 20, dim), -256, 256)
    q, k = q << 8 + query_rest, k << 8 + key_rest
    q[..., 0], k[..., 0] = formula.integers((1, 2, 12), 2**16, 2**17), formula.integers((1, 2, 20), 77000, 78000)
    sizes = np.arange(12).reshape(12, 1) * 2 // 3 - 16
    return floats.from_fixed(q, sizes, v.dtype), floats.from_fixed(k, -16, v.dtype), v


def _spikes(formula: Formula) -> Iterator[Case]:
    """Either side of what makes a query or a key a spike, and of the head size up to which the harm is measured."""
    for dim in (1, 3, 16, 17, 64, 80):
        yield _spiked(formula, dim, -8, -8), {"scale": 1.0, "right": 0}
    for rests in ((-1, 0), (-2, 0), (0, -3), (0, -4)):
        yield _spiked(formula, 64, *rests), {"scale": 1.0, "left": 1, "right": 0}
    q, k, v = _spiked(formula, 64, -4, 0)
    q[..., 1] = q[..., 0]  # two equal channels: only the step can make this a spike
    yield (q, k, v), {"scale": 1.0, "left": 1, "right": 0}
    everything = {"softcap": 500.0, "sinks": [-400.0, -40.0], "left": 3, "right": 2, "scores": "softmax"}
    for dim in (2, 32):
        yield _spiked(formula, dim, -7, -7), {"scale": -1.0, "attn_mask": formula.reals((12, 20)), **everything}


def careful(tier: str, threads: int) -> Iterator[Array]:
    """The results, the rows that went wide, and whether `auto1` leaves any of those on int8."""
    for operands, settings in _spikes(Formula("careful")):
        result = attend(*operands, **settings, precision="careful", tier=tier, threads=threads)
        yield from (array for array in (result.y, result.scores, result.wide_rows) if array is not None)
        noisy = attend(*operands, **settings, precision="auto1", tier=tier, threads=threads).wide_rows
        yield np.array([np.any(noisy != result.wide_rows)])


def _flat(formula: Formula, dim: int) -> tuple[Array, Array, Array]:
    """Four equal channels make no spike. The queries' sizes take the best logit past the one that is suspect."""
    q, k, v = _spiked(formula, dim, -8, -8)
    q[..., 1:4], k[..., 1:4] = q[..., :1], k[..., :1]
    return q, k, v


def suspects(formula: Formula) -> Iterator[Case]:
    yield from _spikes(formula)
    q, k, v = formula_operands(formula, 12, 40, 64, heads=(2, 2), exponent=2)
    k[:, :, (0, 35), 5], q[..., 5] = 50, 1  # only these two keys are corrected
    yield (q, k, v), {"right": 28}
    for dim in (32, 64, 528, 592):  # the last two take their products in two runs; the last leaves the 32-bit form
        yield _flat(formula, dim), {"scale": 0.5, "right": 0}
    yield _flat(formula, 64), {"scale": -0.5, "softcap": 300.0, "attn_mask": formula.reals((12, 20))}


def measured(tier: str, threads: int) -> Iterator[Array]:
    """`auto` on rows that it measures: the results, and the rows that went wide."""
    for operands, settings in suspects(Formula("measured")):
        result = attend(*operands, **settings, tier=tier, threads=threads)
        yield from (array for array in result if array is not None)


def residuals(tier: str, threads: int) -> Iterator[Array]:
    """The same inputs through caches at `auto`; and keys from vanishing to huge, on scattered pages."""
    formula = Formula("residuals")
    for (q, k, v), settings in suspects(formula):
        cache = KVCache(2, k.shape[3], tier=tier, threads=threads)
        for part in (slice(17), slice(17, None)):
            cache.append(k[0, :, part], v[0, :, part])
        yield cache.attend(q[0], **{name: settings[name] for name in ("scale", "softcap", "sinks") if name in settings})
    for lowest, highest in ((-420, -380), (-3, 6), (10, 20)):
        k = formula.reals((70, 2, 24), formula.integers((70, 2, 1), lowest, highest), np.float64)
        k[5] = 0
        yield from paged(formula, PagePool(2, 24, tier=tier, threads=threads), k, None)


def caches(tier: str, threads: int) -> Iterator[Array]:
    formula = Formula("caches")
    for precision in ("int8", "wide"):
        cache = KVCache(2, 40, v_head_dim=24, precision=precision, tier=tier, threads=threads)
        for tokens in (15, 1, 1, 80, 1):
            q, k, v = formula_operands(formula, tokens, tokens, 40, heads=(4, 2), v_dim=24)
            cache.append(k[0], v[0])
            yield cache.attend(q[0])
        for page_size in (16, 48):
            pool = PagePool(2, 24, page_size=page_size, precision=precision, tier=tier, threads=threads)
            yield from paged(formula, pool, formula.reals((70, 2, 24)), None)


def ratios(tier: str, threads: int) -> Iterator[Array]:
    """Keys scored by S5. A ratio above one halves the head size whose logits fit a lane."""
    formula = Formula("ratios")
    for dim, (bits, shift) in product((6, 64, 288, 289, 512, 513), ((8, 23), (20, 11), (31, 0), (32, 0))):
        key_ratios = formula.integers((2, dim), 0, 2**bits - 1) << shift
        pool = PagePool(2, dim, v_head_dim=24, key_ratios=key_ratios, tier=tier, threads=threads)
        yield from paged(formula, pool, formula.codes((70, 2, dim)), 1e-3)


def paged(formula: Formula, pool: PagePool, k: Array, scale: float | None) -> Iterator[Array]:
    """Three sequences over scattered pages, one of which is a copy."""
    pool.grow(7)
    table, positions = np.array([4, 0, 5, 2, 1]), np.arange(len(k))
    slots = table[positions // pool.page_size] * pool.page_size + positions % pool.page_size
    pool.write(k, formula.reals((len(k), 2, 24)), slots)
    pool.copy_page(4, 6)
    q, tables = formula.reals((6, 4, k.shape[2])), [table, [6, *table[1:]], table[1:]]
    everything: dict[str, Any] = {"softcap": 4.0, "left_window_size": 20, "sinks": formula.reals(4)}
    for settings in ({}, everything):
        yield pool.attend(q, tables, [70, 33, 16], query_lens=[3, 1, 2], scale=scale, **settings)

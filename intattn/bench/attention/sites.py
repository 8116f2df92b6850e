"""`bench sites`: each row site on each tier, per call and per token."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ... import tiers
from ...backend import Array, Backend, Rows
from ...runtime.architectures.config import Config
from ..harness.report import Record, Report
from ..harness.timing import Contestant

BATCH_CODES = 2**17  # a timed batch stays in the second cache
_CALL = "the call alone"


class Use(NamedTuple):
    site: str
    size: int  # keys, or the row's width
    calls: int  # for each token, over all layers


def width_uses(config: Config) -> list[Use]:
    """The sites whose cost does not depend on the context."""
    per_layer = {("rmsnorm", config.hidden): 2, ("residual", config.hidden): 2, ("swiglu", config.mlp): 1}
    for width in (config.hidden, config.hidden, config.heads * config.head_dim, config.mlp):  # each matrix's input
        per_layer["requant", width] = per_layer.get(("requant", width), 0) + 1
    if config.qk_norm:
        per_layer["rmsnorm", config.head_dim] = config.heads + config.kv_heads
    return [Use(site, width, calls * config.layers) for (site, width), calls in sorted(per_layer.items())]


def key_uses(config: Config, keys: int) -> list[Use]:
    return [Use(site, keys, config.heads * config.layers) for site in ("score", "softmax", "prob_v")]


def _batch_call(backend: Backend, use: Use, config: Config, count: int) -> Callable[[], object]:
    rng, dim = np.random.default_rng(0), config.head_dim

    def codes(*shape: int) -> Array:
        return rng.integers(-127, 128, (count, *shape), np.int8)

    scales = np.tile(np.array([2**30 + 12345, -35], np.int32), (count, 1))
    if use.site == "score":
        # Ratios of 32 significant bits need all three pieces; a model without QK-norm has equal ones.
        ratios = rng.integers(2**29, 2**32, (count, dim)) if config.qk_norm else np.full((count, dim), 2**31)
        return partial(backend.score_rows, codes(dim), codes(use.size, dim), ratios)
    if use.site in ("softmax", "prob_v"):
        softmax = partial(backend.softmax_rows, rng.normal(0, 48, (count, use.size)).astype(np.int64), scales)
        return softmax if use.site == "softmax" else partial(backend.prob_v_rows, softmax()[0], codes(use.size, dim))
    if use.site == "requant":
        return partial(backend.requant_rows, Rows(rng.integers(-(2**29), 2**29, (count, use.size), np.int32), scales))
    operands = Rows(codes(use.size), scales), Rows(codes(use.size), scales)
    eps = (config.norm_eps,) if use.site == "rmsnorm" else ()
    return partial(getattr(backend, f"{use.site}_rows"), *operands, *eps)


def _seconds_per_call(report: Report, label: str, config: Config, use: Use, names: Sequence[str]) -> dict[str, float]:
    """A batch's time, less that of a batch of no rows, which is Python's part."""
    count = max(BATCH_CODES // (use.size * (config.head_dim if use.site in ("score", "prob_v") else 1)), 4)
    contestants = [Contestant(name, _batch_call(tiers.backend(name), use, config, count)) for name in names]
    empty = Contestant(_CALL, _batch_call(tiers.backend("scalar"), use, config, 0))
    timings = report.race(f"{label}: {use.site} of {use.size}", [*contestants, empty])
    return {name: max(timings[name].seconds - timings[_CALL].seconds, 1e-9) / count for name in names}


def _columns(seconds: dict[str, float], **units: float) -> Record:
    columns = {f"{tier}_{unit}": factor * value for unit, factor in units.items() for tier, value in seconds.items()}
    return columns | {f"{tier}_ratio": seconds["scalar"] / seconds[tier] for tier in seconds if tier != "scalar"}


def run(
    report: Report, shapes: dict[str, Config], *, names: Sequence[str], lengths: Sequence[int], depths: Sequence[int]
) -> None:
    """`names` are tiers, scalar among them. A causal prefill is timed at the mean length of its rows."""
    sites = report.table("sites", "Row sites on one thread: us a call, ms a token, and speed over scalar")
    totals = report.table("totals", "All row sites together: ms a token, and speed over scalar")
    cases = {f"prefill {n}": n // 2 + 1 for n in lengths} | {f"decode {n}": n for n in depths}
    for shape, config in shapes.items():
        per_token = {}
        uses = {"any": width_uses(config)} | {case: key_uses(config, keys) for case, keys in cases.items()}
        for case, group in uses.items():
            per_token[case] = dict.fromkeys(names, 0.0)
            for use in group:
                seconds = _seconds_per_call(report, shape, config, use, names)
                row = {"shape": shape, "case": case, **use._asdict()}
                sites.rows.append(row | _columns(seconds, us=1e6, ms=1e3 * use.calls))
                sites.bars[f"{shape} {use.site} {use.size}"] = {t: seconds["scalar"] / seconds[t] for t in names}
                for name in names:
                    per_token[case][name] += seconds[name] * use.calls
        for case in cases:
            total = {name: per_token["any"][name] + per_token[case][name] for name in names}
            totals.rows.append({"shape": shape, "case": case} | _columns(total, ms=1e3))

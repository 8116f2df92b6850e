"""Holds each tier's declarations against its counters: what the kernels can run, and what the dispatch ran."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

from intattn import PagePool, attention, explain, options, tiers
from intattn.backend import SITES
from intattn.tiers import TIERS, CallKind
from intattn.tiers.registry import ATTENTION_SITES, DTYPES, KINDS, MAX_HEAD_DIM, PRECISIONS

from ..attend.formula import assert_same, normals

AVAILABLE = tiers.available_tiers()
SIMD = [name for name in AVAILABLE if TIERS[name].fast_paths]
SETTINGS = {
    "causal": {"is_causal": True},
    "window": {"left_window_size": 1},
    "mask": {"attn_mask": np.float32([0, -1e9, 0])},
    "bias": {"attn_mask": np.float32([0, -1, 0])},
    "softcap": {"softcap": 5.0},
    "sinks": {"sinks": [0.5]},
    "scores": {"return_scores": "softmax"},
}
PLAIN = CallKind("float32", "int8", 64, 16, frozenset())
HEAD_DIMS = (1, 6, 511, 512, 513, 575, 576, 577, MAX_HEAD_DIM)
PROBES = [
    request._replace(precision=precision)
    for precision in PRECISIONS
    for request in [
        *(PLAIN._replace(dtype=dtype) for dtype in sorted(DTYPES)),
        *(PLAIN._replace(head_dim=dim) for dim in HEAD_DIMS),
        *(PLAIN._replace(page_size=size) for size in (32, 48, 1024)),
        *(PLAIN._replace(kinds=frozenset([kind])) for kind in sorted(KINDS)),
    ]
    if precision != "q31" or not request.kinds & {"mask", "bias", "scores"}  # a pool takes none of these
    if precision != "fast" or "scores" not in request.kinds
]


def serve(tier, request):
    """The output, and the sites that took their fast path."""
    dtype, precision, dim, page_size, kinds = request
    q, k, v = normals(0, (2, 1, dim), (3, 1, dim), (3, 1, dim), dtype=dtype)
    settings = {name: value for kind in kinds for name, value in SETTINGS[kind].items()}
    if precision == "q31" or page_size != 16:
        form = {"precision": precision}
        if precision == "q31":
            form, k = {"key_ratios": np.full(dim, 2**31 - 1)}, (k * 30).astype(np.int8)
            settings["scale"] = dim**-0.5 / 30
        pool = PagePool(1, dim, pages=1, page_size=page_size, tier=tier, **form)
        pool.write(k, v, [0, 1, 2])
        settings.pop("is_causal", None)
        before = tiers.backend(tier).counters()
        y = pool.attend(q, [[0]], [3], query_lens=[2], **settings)
    else:
        before = tiers.backend(tier).counters()
        y = attention(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), precision=precision, tier=tier, **settings)
    counts = dict(zip(SITES, tiers.backend(tier).counters() - before, strict=True))
    assert not any(taken and skipped for taken, skipped in counts.values())
    return y[0] if "scores" in kinds else y, {site for site, (taken, _) in counts.items() if taken}


@cache
def kernels_take(tier, request):
    """With every site allowed, only the kernels' own guards decide."""
    with mock.patch.object(options, "_scalar_sites", return_value=frozenset()):
        return serve(tier, request)[1]


def declared(tier, request):
    return set(explain(tier=tier, **request._asdict()).fast_paths)


def misdeclared(tier):
    return [request for request in PROBES if declared(tier, request) != kernels_take(tier, request)]


def test_every_kind_has_a_probe():
    assert set(SETTINGS) == KINDS


@pytest.mark.parametrize("tier", AVAILABLE)
def test_declarations_match_the_kernels(tier):
    assert misdeclared(tier) == []


@pytest.mark.parametrize("tier", SIMD)
def test_the_dispatch_runs_what_is_declared(tier):
    for request in PROBES:
        y, taken = serve(tier, request)
        assert taken == declared(tier, request), request
        assert_same(y, serve("scalar", request)[0], request)


def corruptions(path):
    """Every smallest change to one declaration, narrower and wider."""
    limits = path.max_head_dims
    yield from ({"kinds": path.kinds ^ {kind}} for kind in KINDS)
    yield from ({"dtypes": path.dtypes ^ {dtype}} for dtype in DTYPES)
    yield {"page_multiple": 2 * path.page_multiple}
    for precision in PRECISIONS:
        if precision not in limits:
            yield {"max_head_dims": {**limits, precision: 64}}
            continue
        yield {"max_head_dims": {name: limit for name, limit in limits.items() if name != precision}}
        for limit in (limits[precision] - 1, limits[precision] + 1):
            if limit <= MAX_HEAD_DIM:
                yield {"max_head_dims": {**limits, precision: limit}}


def corrupted(tier, site, change):
    paths = TIERS[tier].fast_paths
    return mock.patch.dict(
        TIERS, {tier: replace(TIERS[tier], fast_paths=paths | {site: replace(paths[site], **change)})}
    )


@pytest.mark.parametrize("tier", SIMD[:1])
@pytest.mark.parametrize("site", ATTENTION_SITES)
def test_any_corrupt_declaration_is_noticed(site, tier):
    for change in corruptions(TIERS[tier].fast_paths[site]):
        with corrupted(tier, site, change):
            assert misdeclared(tier), change


@pytest.mark.parametrize("tier", SIMD)
@pytest.mark.parametrize("site", ATTENTION_SITES)
@pytest.mark.parametrize(
    "change",
    [{"dtypes": frozenset()}, {"max_head_dims": {"int8": 63}}, {"page_multiple": 32}, {"kinds": KINDS - {"causal"}}],
)
def test_declarations_drive_the_dispatch(change, site, tier):
    request = PLAIN._replace(kinds=frozenset(["causal"]))
    expected, usual = serve(tier, request)
    with corrupted(tier, site, change):
        y, taken = serve(tier, request)
    assert site in usual - taken
    assert_same(y, expected)


@pytest.mark.parametrize("tier", SIMD)
def test_a_declaration_that_is_too_wide_changes_no_bit(tier):
    request = PLAIN._replace(head_dim=2048, kinds=frozenset(["softcap"]))
    with corrupted(tier, "softmax", {"kinds": KINDS, "max_head_dims": {"int8": MAX_HEAD_DIM}}):
        y, taken = serve(tier, request)
    assert "softmax" not in taken
    assert_same(y, serve("scalar", request)[0])

"""Which rows leave int8: the default serves those that it would get wrong more finely, and no others."""

import os

import numpy as np
import pytest

from intattn import KVCache, PagePool, attention
from intattn.attend import attend

from .formula import COMPILED, TIERS, assert_same, formula, operands, relative_error
from .hard_inputs import along_one_pattern, nearly_one_hot, spiked_request, tied, two_close_keys

pytestmark = pytest.mark.filterwarnings("error")
FULL = bool(os.environ.get("INTATTN_TEST_FULL"))
DIMS = range(1, 257) if FULL else [1, 2, 3, 4, 8, 15, 16, 17, 32, 48, 64, 80, 128, 256]


def through_cache(q, k, v, tier=None, threads=None, precision="auto", **options):
    """Every query sees every key: each batch entry's heads become heads of one cache, and each query a head."""
    k, v = (x.reshape(-1, *x.shape[2:]) for x in (k, v))
    cache = KVCache(len(k), k.shape[2], v_head_dim=v.shape[2], tier=tier, threads=threads, precision=precision)
    cache.append(k, v)
    return cache.attend(q.reshape(-1, 1, q.shape[3]), **options).reshape(*q.shape[:3], -1)


def through_pool(q, k, v, tier=None):
    """The same on pages in reverse, which were copied and have moved."""
    k, v = (x.reshape(-1, *x.shape[2:]).swapaxes(0, 1) for x in (k, v))
    pages = -(-len(k) // 16)
    pool = PagePool(k.shape[1], k.shape[2], v_head_dim=v.shape[2], pages=pages, tier=tier)
    pool.write(k, v, range(len(k)))
    pool.grow(2 * pages)
    table = [2 * pages - 1 - page for page in range(pages)]
    for page, copy in enumerate(table):
        pool.copy_page(page, copy)
    pool.write(k * 0, v * 0, range(len(k)))
    return pool.attend(q.reshape(1, -1, q.shape[3]), [table], [len(k)]).reshape(*q.shape[:3], -1)


def careful(*tensors):
    return attention(*tensors, precision="careful")


def first_test_alone(*tensors):
    return attention(*tensors, precision="auto1")


def worst_error(way, tensors):
    return np.abs(way(*tensors) - formula(*tensors).y).max()


each_default = pytest.mark.parametrize("way", [attention, through_cache, through_pool])


@each_default
@pytest.mark.parametrize("tier", TIERS)
def test_two_close_keys(way, tier):
    assert way(*two_close_keys(), tier=tier).item() == pytest.approx(-np.tanh(0.2), abs=2e-4)


def test_the_named_precisions_keep_their_bits_on_two_close_keys():
    assert careful(*two_close_keys()).item() == pytest.approx(-0.197, abs=5e-4)
    assert first_test_alone(*two_close_keys()).item() == pytest.approx(-0.861, abs=5e-4)
    assert_same(through_cache(*two_close_keys(), precision="int8"), first_test_alone(*two_close_keys()))


@pytest.mark.parametrize("way", [attention, through_cache, through_pool, careful])
@pytest.mark.parametrize("seed", range(3))
def test_an_offset_channel_among_small_ones(way, seed):
    q, k, v = operands(seed, keys=256, dim=64)
    offsets = 500 + k[..., 0]
    q, k = q * 0.03, k * 0.03
    q[..., 0], k[..., 0] = 3, offsets
    exact = formula(q, k, v).y
    assert relative_error(way(q, k, v), exact) < 0.01
    assert relative_error(first_test_alone(q, k, v), exact) > 0.2


@each_default
@pytest.mark.parametrize("dim", [8, 64, 128])
def test_an_offset_channel_among_unit_normals(way, dim):
    errors = []
    for offset in (5, 10, 20, 30, 50, 80, 120, 200, 300, 500, 50_000):
        q, k, v = operands(queries=64, keys=256, dim=dim)
        k[..., 0] += offset
        errors.append(relative_error(way(q, k, v), formula(q, k, v).y))
    print(f"dim {dim}: {max(errors):.3f}")
    assert max(errors) < 0.05


@pytest.mark.parametrize("dim", DIMS)
def test_search_over_nearly_one_hot_vectors(dim):
    rng, worst = np.random.default_rng(dim), dict.fromkeys([attention, through_cache, careful, first_test_alone], 0)
    for keys in (2, 2, 3, 20) * (10 if FULL else 1):
        tensors = nearly_one_hot(rng, dim, 150, 8, keys)
        worst = {way: max(error, worst_error(way, tensors)) for way, error in worst.items()}
    print(f"dim {dim}:", *(f"{way.__name__} {error:.3f}" for way, error in worst.items()))
    assert worst.pop(first_test_alone) > 0.05 > max(worst.values())


@pytest.mark.parametrize("dim", [16, 64, 128])
@pytest.mark.parametrize("channels", [3, 4, 5, 8, 16])
def test_search_over_several_equal_channels(channels, dim):
    """They make no spike, but rotate into few magnitudes."""
    tensors = along_one_pattern(np.random.default_rng(dim), dim, channels, 4000)
    errors = [worst_error(way, tensors) for way in (attention, through_cache, careful, first_test_alone)]
    print(f"dim {dim}, {channels} channels:", np.round(errors, 3))
    assert max(errors[:2]) < 0.05 < errors[3]


@pytest.mark.parametrize("dim", [17, 64, 256])
def test_one_channel_at_four_times_the_others(dim):
    """Too broad to rotate into equal magnitudes, yet noise parts two keys that should tie."""
    rng = np.random.default_rng(dim)
    q, k = (np.clip(rng.normal(0, 0.08, (2000, 1, tokens, dim)), -0.24, 0.24) for tokens in (1, 2))
    q[..., 0] = k[..., 0] = 1
    tensors = tied(q, k * 2 ** rng.uniform(1, 8, (2000, 1, 1, 1)) * dim**0.5)
    errors = [worst_error(way, tensors) for way in (attention, through_cache, careful, first_test_alone)]
    assert max(errors[:3]) < 0.05 < errors[3]


@pytest.mark.parametrize("dim", [16, 64, 128])
def test_search_over_ties_between_broad_vectors(dim):
    """Few of these rows are suspect, so this is what the limit on noise allows."""
    rng = np.random.default_rng(dim)
    q, k = (rng.standard_normal((10_000, 1, tokens, dim)) for tokens in (1, 2))
    error = worst_error(attention, tied(q, k * np.exp(rng.uniform(0, 3, (10_000, 1, 1, 1)))))
    print(f"dim {dim}: {error:.3f}")
    assert error < 0.3


@pytest.mark.parametrize("dim", DIMS)
def test_unit_normals_stay_on_int8(dim):
    q, k, v = operands(dim, heads=8, queries=256, keys=256, dim=dim)
    expected = attention(q, k, v, is_causal=True, precision="int8")
    for precision in ("auto", "careful"):
        assert_same(attention(q, k, v, is_causal=True, precision=precision), expected)
    cache = KVCache(2, dim)
    cache.append(k[0], v[0])
    assert_same(cache.attend(q[0]), expected[0])


@pytest.mark.parametrize("dim", [8, 64])
def test_only_rows_that_int8_gets_wrong_change(dim):
    q, k, v = nearly_one_hot(np.random.default_rng(0), dim, 300, 8, 5)
    changed = attend(q, k, v).wide_rows & ~attend(q, k, v, precision="auto1").wide_rows
    _, rounded = attention(q, k, v, return_scores="softmax", precision="int8")
    assert changed.sum() > 100
    assert np.abs(rounded - formula(q, k, v).softmax).sum(axis=3)[changed].min() > 0.03


def test_a_sink_shows_an_error_that_all_keys_share():
    q, k, v = two_close_keys()
    k, v, sinks = k[:, :, :1], v[:, :, :1], [320.8]
    assert abs(attention(q, k, v, sinks=sinks, precision="auto1").item() - 0.5) > 0.05
    for way in (attention, through_cache):
        assert way(q, k, v, sinks=sinks).item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("first", range(0, 2000 if FULL else 100, 50))
def test_every_tier_chooses_the_reference_rows(first):
    outcomes = set()
    for seed in range(first, first + 50):
        tensors, options = spiked_request(seed)
        int8, wide, noisy = (attend(*tensors, **options, precision=name) for name in ("int8", "wide", "auto1"))
        for precision in ("auto", "careful", "auto1"):
            expected = attend(*tensors, **options, precision=precision, tier="numba")
            assert (expected.wide_rows >= noisy.wide_rows).all()
            outcomes.add((precision, (expected.wide_rows != noisy.wide_rows).any()))
            assert_same(expected.y, np.where(expected.wide_rows[..., None], wide.y, int8.y))
            for tier in COMPILED:
                got = attend(*tensors, **options, precision=precision, tier=tier)
                for part, expected_part in zip(got, expected, strict=True):
                    np.testing.assert_array_equal(part, expected_part, f"{seed}, {tier}, {precision}")
    assert len(outcomes) == 5


@pytest.mark.parametrize("first", range(0, 2000 if FULL else 100, 50))
def test_a_cache_leaves_int8_on_the_same_rows_on_every_tier(first):
    outcomes = set()
    for seed in range(first, first + 50):
        (q, k, v), options = spiked_request(seed)
        options = {name: options[name] for name in ("scale", "softcap", "sinks") if name in options}
        whole = attend(q, k, v, **options)
        if "sinks" in options:
            options["sinks"] *= len(q) * q.shape[2]
        expected, kept = through_cache(q, k, v, "numba", **options), ~whole.wide_rows
        outcomes.update(kept.ravel())
        assert_same(expected[kept], whole.y[kept], seed)
        assert np.abs(np.float64(expected) - np.float64(whole.y)).max() < 0.02 * np.float64(v).max(initial=8), seed
        for tier in COMPILED:
            assert_same(through_cache(q, k, v, tier, **options), expected, (seed, tier))
    assert outcomes == {False, True}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", ["auto", "careful"])
@pytest.mark.parametrize("dim", [4, 64])
def test_a_hidden_spike_decides_nothing(dim, precision, tier):
    q, k, v = operands(queries=3, keys=20, dim=dim)
    k[:, :, 18:] = np.eye(dim)[0] * 90
    q[..., 0], shown = 2, np.arange(20) < 18
    k[:, :, 19, 0] += 0.4
    assert attend(q, k, v, precision=precision, tier=tier).wide_rows.any()
    assert not attend(q, k, v, shown, precision=precision, tier=tier).wide_rows.any()


@pytest.mark.parametrize("precision", ["auto", "careful"])
@pytest.mark.parametrize("dim", [2, 64])
def test_a_row_is_chosen_alike_alone_and_with_its_keys_shared_by_threads(dim, precision):
    q, k, v = nearly_one_hot(np.random.default_rng(1), dim, 40, 3, 1100)
    together, cached = attend(q, k, v, precision=precision, threads=1), through_cache(q, k, v, threads=1)
    assert 0 < together.wide_rows.mean() < 1
    for entry, query in np.ndindex(40, 3):
        one = slice(entry, entry + 1)
        alone = q[one, :, query, None], k[one, :, ::-1], v[one, :, ::-1]
        assert_same(attend(*alone, precision=precision, threads=3).y[0, 0, 0], together.y[entry, 0, query])
        assert_same(through_cache(*alone, threads=3)[0, 0, 0], cached[entry, 0, query])

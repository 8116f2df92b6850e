"""The fast precision: near the real function, the same bits however it is called, and fine where it must be."""

import numpy as np
import pytest

from intattn import KVCache, PagePool, attention, fixed
from intattn.attend import attend

from .formula import COMPILED, TIERS, assert_same, formula, normals, operands, output_bound, relative_error, rounding
from .hard_inputs import along_one_pattern, nearly_one_hot, spiked_request, tied, two_close_keys
from .test_cases import column
from .test_choice import DIMS, FULL, through_cache, worst_error
from .test_invariance import uneven
from .test_properties import random_request

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = 3000 if FULL else 120


def fast(*tensors, **options):
    return attention(*tensors, precision="fast", **options)


def assert_every_tier_agrees(tensors, options, note):
    expected = fast(*tensors, **options, tier="numba")
    for tier in COMPILED:
        for threads in (1, 3):
            assert_same(fast(*tensors, **options, tier=tier, threads=threads), expected, (note, tier, threads))
    return expected


@pytest.mark.parametrize("first", range(0, SEEDS, 30))
def test_random_requests_are_within_the_bound_and_alike_on_every_tier(first):
    for seed in range(first, first + 30):
        (q, k, v), options = random_request(seed)
        y, exact = assert_every_tier_agrees((q, k, v), options, seed), formula(q, k, v, **options)
        seen = exact.masked > -np.inf
        allowed = output_bound(q, k, v, options.get("scale"), np.zeros(q.shape[:3], bool), seen, fast=True)
        allowed += np.linalg.norm(rounding(exact.y, q.dtype), axis=-1)
        assert (np.linalg.norm(y.astype(np.float64) - exact.y, axis=-1) <= allowed).all(), seed
        assert not y[~seen.any(axis=-1)].any()


@pytest.mark.parametrize("first", range(0, SEEDS, 60))
def test_a_row_has_the_same_bits_with_its_own_lane_as_alone(first):
    """Copies of each head fill a tile, so that rows get the lanes."""
    for seed in range(first, first + 60):
        (q, k, v), options = random_request(seed)
        alone, copies = fast(q, k, v, **options), (11, 32)[seed % 2]
        if "sinks" in options:
            options["sinks"] = np.repeat(options["sinks"], copies)
        mask = options.get("attn_mask")
        if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
            options["attn_mask"] = np.repeat(mask, copies, axis=-3)
        for tier in COMPILED:
            together = fast(np.repeat(q, copies, axis=1), k, v, **options, tier=tier)
            assert_same(together, np.repeat(alone, copies, axis=1), (seed, tier))


@pytest.mark.parametrize("first", range(0, SEEDS // 2, 30))
def test_every_tier_and_cache_scores_the_same_rows_finely(first):
    outcomes = set()
    for seed in range(first, first + 30):
        (q, k, v), options = spiked_request(seed)
        options.pop("scores", None)
        expected = attend(q, k, v, **options, precision="fast", tier="numba")
        outcomes.update(expected.wide_rows.ravel())
        for tier in COMPILED:
            got = attend(q, k, v, **options, precision="fast", tier=tier)
            assert_same(got.y, expected.y, (seed, tier))
            assert_same(got.wide_rows, expected.wide_rows, (seed, tier))
        q, options = np.tile(q, (1, 1, 8, 1)), {name: options[name] for name in ("scale", "softcap") if name in options}
        for tier in COMPILED:
            assert_same(through_cache(q, k, v, tier, precision="fast", **options), fast(q, k, v, **options), seed)
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", range(24))
def test_spikes_among_ordinary_keys_in_any_band(seed):
    """Only the bands up to the last spike that a row sees are scored finely, and they must join the others."""
    rng = np.random.default_rng(seed)
    q, (k, v) = rng.standard_normal((1, 2, 30, 64)) * 2, rng.standard_normal((2, 1, 1, 300, 64))
    spikes = rng.choice(300, 1 + seed % 3, replace=False)
    k[:, :, spikes, 5], q[..., 5] = 60, rng.uniform(-1, 1, 30)
    bias = np.where(rng.random((30, 300)) < 0.3, -np.inf, rng.standard_normal((30, 300)))
    bias[:, spikes] -= 1e5 * (seed % 8 == 1)
    options = [{}, {"attn_mask": bias}, {"softcap": 20.0, "sinks": [5.0, 0.0]}, {"is_causal": True, "q_offset": 180}]
    y = assert_every_tier_agrees((q, k, v), options[seed % 4], seed)
    assert relative_error(y, formula(q, k, v, **options[seed % 4]).y) < 0.04
    plain = attend(q, k, v, precision="fast")
    assert plain.wide_rows.mean() > 0.5
    assert_same(through_cache(q, k, v, None, precision="fast"), plain.y, seed)
    shown = ~np.isin(np.arange(300), spikes[1:])
    assert_same(fast(q, k, v, shown), fast(q, k * shown[:, None], v, shown), seed)


@pytest.mark.parametrize("dim", [1, 6, 24, 80, 100, 256, 513, 2048])
def test_head_sizes(dim):
    tensors = operands(queries=16, heads=2, kv_heads=1, keys=70, dim=dim)
    assert relative_error(assert_every_tier_agrees(tensors, {}, dim), formula(*tensors).y) < 0.02


def test_the_exponential_is_near_the_real_one():
    np.testing.assert_allclose(fixed.byte_exp_table(), 65280 * 2 ** -(np.arange(64) / 64), rtol=0.003)


@pytest.mark.parametrize("dim", [32, 256])
@pytest.mark.parametrize("keys", [1, 64, 1024, 30_000])
def test_unit_normals_need_no_fine_rows(keys, dim):
    tensors = operands(queries=32, heads=2, kv_heads=1, keys=keys, dim=dim)
    result = attend(*tensors, precision="fast")
    assert relative_error(result.y, formula(*tensors).y) < 0.016
    assert not result.wide_rows.any()


def test_no_rounding_adds_up_over_a_million_keys():
    tensors = operands(queries=8, heads=1, kv_heads=1, keys=2**20, dim=16)
    assert relative_error(fast(*tensors), formula(*tensors).y) < 0.016


@pytest.mark.parametrize("tail", [20, 63, 1000, 100_000])
def test_a_sink_does_not_erase_the_tail_behind_it(tail):
    """At some height, a whole band's equal weights are each just under half a unit."""
    q, k = column(np.arange(0, 16, 0.02)), column([1] + [0] * tail)
    v = np.float32([[1, 0]] + [[0, 1]] * tail)[None, None]
    share = 1 / (1 + tail * np.exp(-np.float64(q)))
    assert np.linalg.norm(fast(q, k, v) - np.concatenate([share, 1 - share], axis=3), axis=3).max() < 0.045


def test_a_sink_with_no_value_leaves_the_others_their_precision():
    q, k, v = operands(queries=8, keys=64, dim=64)
    v[:, :, 0], bias = 0, np.float32([9] + [0] * 63)
    assert relative_error(fast(q, k, v, bias), formula(q, k, v, bias).y) < 0.03


@pytest.mark.parametrize("keys", [64, 65, 2**17 + 1])
def test_equal_weights_overflow_no_lane(keys):
    q, k, v = np.zeros((1, 1, 32, 1), np.float32), column(np.zeros(keys)), column(np.full(keys, 127))
    for tier in COMPILED:
        np.testing.assert_allclose(fast(q, k, v, tier=tier), 127, rtol=0.006)


@pytest.mark.parametrize("tier", TIERS)
def test_two_close_keys(tier):
    assert fast(*two_close_keys(), tier=tier).item() == pytest.approx(-np.tanh(0.2), abs=0.01)


@pytest.mark.parametrize("dim", [8, 64, 128])
def test_an_offset_channel(dim):
    for offset in (5, 10, 20, 30, 50, 80, 120, 200, 300, 500, 50_000):
        q, k, v = operands(queries=64, keys=256, dim=dim)
        k[..., 0] += offset
        assert relative_error(fast(q, k, v), formula(q, k, v).y) < 0.05, offset


@pytest.mark.parametrize("dim", DIMS)
def test_search_over_nearly_one_hot_vectors(dim):
    rng, lengths = np.random.default_rng(dim), (2, 2, 3, 20) * (10 if FULL else 1)
    error = max(worst_error(fast, nearly_one_hot(rng, dim, 150, 8, keys)) for keys in lengths)
    print(f"dim {dim}: fast {error:.3f}")
    assert error < 0.05


@pytest.mark.parametrize("dim", [16, 64, 128])
@pytest.mark.parametrize("channels", [3, 4, 5, 8, 16])
def test_search_over_several_equal_channels(channels, dim):
    error = worst_error(fast, along_one_pattern(np.random.default_rng(dim), dim, channels, 4000))
    print(f"dim {dim}, {channels} channels: fast {error:.3f}")
    assert error < 0.05


@pytest.mark.parametrize("dim", [17, 64, 256])
def test_one_channel_at_four_times_the_others(dim):
    rng = np.random.default_rng(dim)
    q, k = (np.clip(rng.normal(0, 0.08, (2000, 1, tokens, dim)), -0.24, 0.24) for tokens in (1, 2))
    q[..., 0] = k[..., 0] = 1
    assert worst_error(fast, tied(q, k * 2 ** rng.uniform(1, 8, (2000, 1, 1, 1)) * dim**0.5)) < 0.05


@pytest.mark.parametrize("bias", [100, 40000, 2**24 - 1])
def test_a_bias_can_be_outweighed(bias):
    y = fast(column([1]), column([0, 2 * bias]), column([1, 7]), np.float32([0, -bias]))
    assert y.item() == pytest.approx(7, rel=0.01)


@pytest.mark.parametrize("tier", COMPILED)
@pytest.mark.parametrize("junk", [0, 1e-30, 1e30, np.nan])
@pytest.mark.parametrize("queries", [2, 40])
def test_a_hidden_key_changes_no_bit(queries, junk, tier):
    q, k, v = uneven(queries=queries, keys=200)
    shown = np.random.default_rng(0).random(200) < 0.7
    expected = fast(q, k, v, shown, tier=tier)
    k[:, :, ~shown] = v[:, :, ~shown] = junk
    assert_same(fast(q, k, v, shown, tier=tier), expected)
    assert_same(fast(q, k, v, np.where(shown, 0, -np.inf), tier=tier), expected)


@pytest.mark.parametrize("tier", COMPILED)
def test_padding_on_the_left_keeps_the_bits_only_in_whole_bands(tier):
    q, k, v = uneven(queries=40, keys=100)

    def padded(before):
        tensors = (np.pad(x, [(0, 0), (0, 0), (before, 9), (0, 0)], constant_values=np.nan) for x in (k, v))
        return fast(q, *tensors, np.pad(np.ones(100, bool), (before, 9)), tier=tier)

    assert_same(padded(128), fast(q, k, v))
    assert 0 < relative_error(padded(5), fast(q, k, v)) < 0.02


@pytest.mark.parametrize("tier", COMPILED)
@pytest.mark.parametrize("window", [-1, 70])
def test_chunks_caches_and_pages_give_the_bits_of_one_call(window, tier):
    q, k, v = uneven(queries=200, keys=200)
    options = {"left_window_size": window, "sinks": [0.0, 1.0, -np.inf, 3.0]}
    expected = attend(q, k, v, right=0, left=window, sinks=options["sinks"], precision="fast")
    assert 0 < expected.wide_rows.mean() < 1
    cache, pool = KVCache(2, 32, precision="fast", tier=tier), PagePool(2, 32, pages=14, precision="fast", tier=tier)
    table, ends = np.random.default_rng(0).permutation(13), [0, 1, 2, 50, 63, 64, 65, 67, 140, 200]
    for part in map(slice, ends, ends[1:]):
        cache.append(k[0, :, part], v[0, :, part])
        assert_same(cache.attend(q[0, :, part], **options), expected.y[0, :, part], part)
        positions = np.arange(200)[part]
        new_q, new_k, new_v = (x[0, :, part].swapaxes(0, 1) for x in (q, k, v))
        pool.write(new_k, new_v, table[positions // 16] * 16 + positions % 16)
        pool.copy_page(table[0], 13)
        y = pool.attend(new_q, [[13, *table[1:]]], [part.stop], query_lens=[len(positions)], **options)
        assert_same(y.swapaxes(0, 1), expected.y[0, :, part], part)


@pytest.mark.parametrize(("queries", "heads", "keys"), [(1, 1, 5003), (1, 5, 3000), (32, 1, 1500), (70, 2, 600)])
def test_threads_that_split_the_keys(queries, heads, keys):
    tensors = uneven(dim=64, queries=queries, heads=heads, kv_heads=1, keys=keys)
    sparse = {"attn_mask": np.where(np.arange(keys) // 100 % 3 == 1, *normals(0, keys), -np.inf)}
    for options in ({}, sparse, {"is_causal": True, "q_offset": keys - 70, "left_window_size": 20}):
        expected = fast(*tensors, tier="scalar", threads=1, **options)
        for tier in COMPILED:
            for threads in (2, 3, 7):
                assert_same(fast(*tensors, tier=tier, threads=threads, **options), expected, (tier, threads))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("queries", [1, 16])
def test_what_it_refuses(queries, tier):
    for index, message in enumerate(["q holds NaN", "k holds NaN", "v holds NaN"]):
        tensors = operands(queries=queries)
        tensors[index][0, 1, 0, 3] = np.inf
        with pytest.raises(ValueError, match=message):
            fast(*tensors, tier=tier)
    with pytest.raises(ValueError, match="past the limit"):
        fast(*operands(queries=queries), scale=1e12, tier=tier)
    with pytest.raises(ValueError, match="return_scores does not go with precision 'fast'"):
        fast(*operands(), return_scores="raw", tier=tier)
    with pytest.raises(ValueError, match="key_ratios go with int8 keys, not with precision 'fast'"):
        PagePool(1, 16, precision="fast", key_ratios=[1] * 16, tier=tier)

import tracemalloc

import numpy as np
import pytest

from intattn import KVCache, PagePool, attention, rows

from .attend.formula import COMPILED, TIERS, assert_same, formula, normals, operands, relative_error

each_precision = pytest.mark.parametrize("precision", ["auto", "int8", "wide"])
each_tier = pytest.mark.parametrize("tier", TIERS)
OPTIONS = {"scale": 0.3, "softcap": 4.0, "left_window_size": 21, "sinks": [0.0, 1.0, -2.0, 3.0]}


def sequence(seed, tokens):
    """q, k and v as [tokens, heads, dim]."""
    return normals(seed, (tokens, 4, 24), (tokens, 2, 24), (tokens, 2, 40))


def batched(*tensors):
    return [x.swapaxes(0, 1)[None] for x in tensors]


def contiguous(q, k, v, **options):
    return attention(*batched(q, k, v), is_causal=True, q_offset=len(k) - len(q), **options)[0].swapaxes(0, 1)


def slots(table, tokens, page_size=16):
    return (np.asarray(table, int)[:, None] * page_size + np.arange(page_size)).ravel()[:tokens]


@each_tier
@each_precision
@pytest.mark.parametrize("options", [{}, OPTIONS])
@pytest.mark.parametrize("chunks", [[1] * 35, [15, 1, 17, 0, 2], [35]])
def test_decoding_equals_prefill(chunks, options, precision, tier):
    q, k, v = (x[0] for x in batched(*sequence(0, 35)))
    cache, parts = KVCache(2, 24, v_head_dim=40, precision=precision, tier=tier), []
    for count in chunks:
        new = slice(len(cache), len(cache) + count)
        cache.append(k[:, new], v[:, new])
        parts.append(cache.attend(q[:, new], **options))
    expected = attention(q[None], k[None], v[None], is_causal=True, precision=precision, **options)[0]
    assert_same(np.concatenate(parts, axis=1), expected)


@each_tier
@each_precision
def test_truncation_leaves_no_trace(precision, tier):
    q, k, v = operands(queries=2)
    cache = KVCache(2, 32, precision=precision, tier=tier)
    assert not cache.attend(q[0]).any()
    cache.append(k[0, :, :19], v[0, :, :19])
    cache.append(k[0] * 1e20, v[0] * np.nan)
    with pytest.raises(ValueError, match="v holds NaN"):
        cache.attend(q[0] * 0)
    cache.truncate(19)
    cache.append(k[0, :, 19:], v[0, :, 19:])
    assert_same(cache.attend(q[0]), attention(q, k, v, is_causal=True, q_offset=38, precision=precision)[0])


@each_tier
@each_precision
@pytest.mark.parametrize("page_size", [16, 48, 256])
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_many_sequences_on_shuffled_pages(options, page_size, precision, tier):
    rng, lengths, counts = np.random.default_rng(page_size), [1, 0, 130, 16, 49, 97], [1, 0, 3, 0, 18, 1]
    pool = PagePool(2, 24, v_head_dim=40, pages=24, page_size=page_size, precision=precision, tier=tier)
    free, tables, queries, expected = list(rng.permutation(24)), [], [], []
    for seed, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        q, k, v = sequence(seed, length)
        table, order = [free.pop() for _ in range(-(-length // page_size))], rng.permutation(length)
        pool.write(k[order], v[order], slots(table, length, page_size)[order])
        tables.append(table + [-1] * (10 - len(table)))
        queries.append(q[:count])
        expected.append(contiguous(q[:count], k, v, precision=precision, **options))
    y = pool.attend(np.concatenate(queries), np.int32(tables), lengths, query_lens=counts, **options)
    assert_same(y, np.concatenate(expected))


@each_tier
@each_precision
def test_shared_prefixes_copies_truncation_and_growth(precision, tier):
    (q, k, v), (_, other_k, other_v) = sequence(0, 45), sequence(1, 45)
    other_k[:37], other_v[:37] = k[:37], v[:37]
    pool = PagePool(2, 24, v_head_dim=40, pages=3, precision=precision, tier=tier)
    pool.write(k, v, slots([2, 0, 1], 45))
    pool.grow(7)
    pool.copy_page(1, 6)
    pool.write(other_k, other_v, np.where(np.arange(45) < 37, -1, slots([2, 0, 6], 45)))
    y = pool.attend(q[:4], [[2, 0, 1], [2, 0, 6], [2, 0, 1], []], [45, 45, 20, 0])
    for i, held in enumerate([(k, v), (other_k, other_v), (k[:20], v[:20]), (k[:0], v[:0])]):
        assert_same(y[i : i + 1], contiguous(q[i : i + 1], *held, precision=precision))
    assert (pool.pages, pool.page_size) == (7, 16)


@each_precision
@pytest.mark.parametrize("tier", COMPILED)
def test_threads_split_one_long_paged_sequence(tier, precision):
    q, k, v = normals(0, (1, 1, 64), (4001, 1, 64), (4001, 1, 64))
    table, expected = np.random.default_rng(0).permutation(126), contiguous(q, k, v, precision=precision, threads=1)
    for threads in (1, 2, 5):
        pool = PagePool(1, 64, pages=126, page_size=32, precision=precision, tier=tier, threads=threads)
        pool.write(k, v, slots(table, 4001, 32))
        assert_same(pool.attend(q, [table], [4001]), expected)


@each_tier
def test_empty_calls(tier):
    pool, (q, k, v) = PagePool(2, 24, v_head_dim=40, tier=tier), sequence(0, 2)
    pool.write(k[:0], v[:0], [])
    pool.write(k, v, [-1, -1])
    assert pool.attend(q[:0], [], []).shape == (0, 4, 40)
    assert not pool.attend(q, [[], []], [0, 0]).any()


@pytest.mark.parametrize("tier", COMPILED[:1])
def test_the_default_takes_about_the_memory_of_float16(tier):
    tracemalloc.start()
    try:
        pool = PagePool(4, 64, pages=8192, tier=tier)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 < used / (pool.pages * pool.page_size * 4 * 2 * 64 * 2) < 1.07


def random_ratios(rng, kind, shape):
    """127 times 8, 23 and 31 significant bits takes one, two and three pieces of 15 bits."""
    bits, shift = {"one": (8, 23), "two": (23, 8), "three": (31, 0), "above one": (32, 0), "small": (10, 0)}[kind]
    return (rng.integers(2 ** (bits - 1), 2**bits, shape) | 1) << shift


@pytest.mark.parametrize("dim", [6, 64, 288, 300, 512, 530])
@pytest.mark.parametrize("kind", ["one", "two", "three", "above one", "small"])
def test_key_ratios_score_as_the_row_kernel_does(kind, dim):
    rng = np.random.default_rng(dim)
    ratios, k = random_ratios(rng, kind, (2, dim)), rng.integers(-128, 128, (37, 2, dim), np.int8)
    q = rng.integers(-127, 128, (1, 2, dim), np.int8)
    q[..., 0] = 127
    lift = 21 if kind == "small" else 0
    # With log2(e), this scale gives the query a step of 2^-power, so its codes are q itself.
    scale = np.log(2) * (1 - 2**-20) * 2.0 ** -(12 + dim.bit_length() // 2)
    scores = rows.score_row(q[0], k.swapaxes(0, 1), ratios << lift) * scale
    expected = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    v, results = np.repeat(np.eye(37, dtype=np.float32)[:, None], 2, axis=1), []  # the output is the probabilities
    for tier in TIERS:
        pool = PagePool(2, dim, v_head_dim=37, pages=3, key_ratios=ratios, tier=tier)
        pool.write(k, v, slots([1, 2, 0], 37))
        results.append(pool.attend(q.astype(np.float32), [[1, 2, 0]], [37], scale=scale * 2**lift))
        assert_same(results[-1], results[0], tier)
    assert relative_error(results[0][0], expected) < 1e-3


@pytest.mark.parametrize("dim", [128, 288, 512, 576])
@pytest.mark.parametrize("ratio", [2**31, 2**31 - 1, 2**32 - 1])
def test_key_ratios_at_the_largest_products(ratio, dim):
    q, (v,) = np.full((1, 1, dim), -1, np.float32), normals(0, (3, 1, dim))
    k = np.int8([-128, 127, -100]).repeat(dim).reshape(3, 1, dim)
    for scale in np.linspace(1, 2, 5) / (128 * dim):
        results = []
        for tier in TIERS:
            pool = PagePool(1, dim, pages=1, key_ratios=[ratio] * dim, tier=tier)
            pool.write(k, v, [0, 1, 2])
            results.append(pool.attend(q, [[0]], [3], scale=scale))
            assert_same(results[-1], results[0], tier)
        assert relative_error(results[0], formula(*batched(q, k * (ratio / 2**31), v), scale=scale).y[0]) < 0.02


Q, K, V = sequence(0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: PagePool(0, 8), "kv_heads"),
        (lambda pool: PagePool(1, 8, page_size=24), "page_size must be a multiple of 16"),
        (lambda pool: PagePool(1, 8, pages=-1), "pages"),
        (lambda pool: KVCache(1, 8, precision="careful"), "precision must be auto, int8, wide or fast for a cache"),
        (lambda pool: PagePool(1, 2, key_ratios=[1, 1], precision="wide"), "key_ratios go with int8"),
        (lambda pool: PagePool(1, 2, key_ratios=[1]), "key_ratios must have shape"),
        (lambda pool: PagePool(1, 2, key_ratios=[1, 2**32]), "key_ratios holds 4294967296"),
        (lambda pool: PagePool(1, 2, key_ratios=[1, -1]), "key_ratios holds -1"),
        (lambda pool: PagePool(2, 24, key_ratios=[1] * 24).write(K, K, [0, 1]), "k must be int8"),
        (lambda pool: pool.write(K[0], V, [0, 1]), r"k must be \[tokens, 2, 24\]"),
        (lambda pool: pool.write(K, V[:1], [0, 1]), "k has 2 tokens, but v has 1"),
        (lambda pool: pool.write(K, V, [0]), "slot_mapping must have shape"),
        (lambda pool: pool.write(V[..., :24], V, [0, 32]), "slot_mapping holds 32"),
        (lambda pool: pool.write(K, V, [0, -2]), "slot_mapping holds -2"),
        (lambda pool: pool.write(K, V, [1, 1]), "slot_mapping names a slot twice"),
        (lambda pool: pool.copy_page(0, 2), "target"),
        (lambda pool: pool.attend(Q[:1], [[2]], [2]), "block_tables holds 2"),
        (lambda pool: pool.attend(Q[:1], [[-1]], [2]), "block_tables holds -1"),
        (lambda pool: pool.attend(Q[:1], [[0]], [17]), "block_tables: 17 tokens need"),
        (lambda pool: pool.attend(Q[:1], [[0.0]], [2]), "block_tables must hold integers"),
        (lambda pool: pool.attend(Q[:1], [], [2]), "block_tables must hold one table"),
        (lambda pool: pool.attend(Q[:1], np.array(0), [2]), "block_tables must hold one table"),
        (lambda pool: pool.attend(Q[:1], [[0]], [3]), "never written"),
        (lambda pool: pool.attend(Q[:1], [[0]], [-1]), "seq_lens holds -1"),
        (lambda pool: pool.attend(Q, [[0]], [2]), "q has 2 tokens"),
        (lambda pool: pool.attend(Q, [[0]], [1], query_lens=[2]), "query_lens must lie"),
        (lambda pool: pool.attend(Q[:1, :3], [[0]], [2]), "q has 3 heads"),
        (lambda pool: pool.attend(Q[:1] * np.nan, [[0]], [2]), "q holds NaN"),
        (lambda pool: KVCache(2, 24).truncate(1), "length must be between 0 and 0"),
        (lambda pool: KVCache(3, 24).append(K, K), r"k must be \[3, tokens, 24\]"),
    ],
)
def test_refusals_change_nothing(call, message):
    pool = PagePool(2, 24, v_head_dim=40, pages=2)
    pool.write(K, V, [0, 1])
    with pytest.raises((ValueError, TypeError), match=message):
        call(pool)
    assert_same(pool.attend(Q, [[0]], [2], query_lens=[2]), contiguous(Q, K, V, precision="int8"))


@pytest.mark.parametrize("precision", ["auto", "int8", "wide", "fast"])
@pytest.mark.parametrize("tier", [TIERS[0], "numba"])
def test_a_cache_with_a_window_gives_the_bits_of_one_that_keeps_all(precision, tier):
    rng = np.random.default_rng(0)
    windowed = KVCache(1, 20, precision=precision, window=70, tier=tier)
    whole = KVCache(1, 20, precision=precision)
    for count in (600, 1, 1, 300, 17, 1, 500, 1, 2):
        q, k, v = rng.standard_normal((3, 1, count, 20), np.float32)
        k[0, ::50, 3] *= 300  # which the residuals of some precisions are for
        for cache in (windowed, whole):
            cache.append(k, v)
        for left in (-1, 5):
            expected = whole.attend(q[:, -2:], left_window_size=70 if left < 0 else left)
            np.testing.assert_array_equal(windowed.attend(q[:, -2:], left_window_size=left), expected)
        for cache in (windowed, whole):
            cache.truncate(len(cache) - count // 3)


def test_a_window_bounds_a_caches_memory_and_what_it_can_go_back_to():
    cache, x = KVCache(1, 16, window=100), np.ones((1, 20_000, 16), np.float32)
    cache.append(x, x)
    for _ in range(2000):
        cache.append(x[:, :40], x[:, :40])
        assert cache._capacity < 4000
    for call in (lambda: cache.truncate(len(cache) - 400), lambda: cache.attend(x[:, :400])):
        with pytest.raises(ValueError, match=r"which the window has freed: truncate\(0\)"):
            call()
    with pytest.raises(ValueError, match="more than the cache's window, 100"):
        cache.attend(x[:, :1], left_window_size=101)
    cache.truncate(100_000 - 256)
    cache.truncate(0)
    cache.append(x[:, :3], 2 * x[:, :3])
    np.testing.assert_allclose(cache.attend(x[:, :3]), 2, rtol=0.05)


@pytest.mark.parametrize("precision", ["auto", "fast"])
@pytest.mark.parametrize("tier", TIERS)
def test_pages_before_a_windows_band_may_be_freed(tier, precision):
    pool, (q, k, v) = (
        PagePool(1, 16, pages=13, precision=precision, tier=tier),
        np.random.default_rng(0).standard_normal((3, 200, 1, 16), np.float32),
    )
    pool.write(k, v, range(200))
    options = {"query_lens": [2], "left_window_size": 20}  # from key 178 on, in the band that starts with page 8
    expected = pool.attend(q[:2], [range(13)], [200], **options)
    np.testing.assert_array_equal(pool.attend(q[:2], [[-1] * 8 + [*range(8, 13)]], [200], **options), expected)
    with pytest.raises(ValueError, match="holds -1"):
        pool.attend(q[:2], [[-1] * 9 + [*range(9, 13)]], [200], **options)

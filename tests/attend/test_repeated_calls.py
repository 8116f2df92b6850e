"""Checks and C structs are kept between calls, and no call may get those of another."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from intattn import KVCache, attention

from .formula import COMPILED, DTYPES, TIERS, assert_same, operands

Q, K, V = operands(batch=2, queries=3, keys=20)


def filled_cache(**options):
    cache = KVCache(2, 32, **options)
    cache.append(K[0], V[0])
    return cache


@pytest.fixture(params=["attention", "cache"])
def call(request):
    return partial(attention, Q, K, V) if request.param == "attention" else partial(filled_cache().attend, Q[0])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("scale", 1, True),
        ("scale", 1.0, 1 + 0j),
        ("scale", 1.0, [1.0]),
        ("scale", 1.0, np.ones(1)),
        ("softcap", 0.0, False),
        ("left_window_size", 1, True),
        ("left_window_size", 1, 1.0),
        ("left_window_size", -1, np.array(-1)),
    ],
)
def test_an_equal_value_of_another_type_is_still_refused(call, name, good, bad):
    for _ in range(2):
        call(**{name: good})
        with pytest.raises(TypeError, match=f"^{name} must be") as caught:
            call(**{name: bad})
        assert caught.value.__context__ is None


def test_the_two_zeros_give_the_same_bits(call):
    fresh = call(scale=np.array(-0.0), softcap=np.array(-0.0))
    for zero in (0.0, -0.0):
        assert_same(call(scale=zero, softcap=zero), fresh)


def test_arrays_are_read_on_every_call(call):
    scale, sinks = np.array(0.5), np.zeros(4)
    first = call(scale=scale, sinks=sinks)
    scale[()], sinks[:] = 0.25, 3.0
    assert_same(call(scale=scale, sinks=sinks), call(scale=0.25, sinks=[3] * 4))
    assert_same(call(scale=0.5, sinks=[0] * 4), first)


@pytest.mark.parametrize("name", ["INTATTN_TIER", "INTATTN_THREADS"])
def test_the_environment_is_read_on_every_call(name, monkeypatch):
    attention(Q, K, V)
    monkeypatch.setenv(name, "other")
    with pytest.raises(ValueError, match=name):
        attention(Q, K, V)


def layouts(x):
    """The same values under other strides, and off their alignment."""
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[:] = x
    tokens_first = x.swapaxes(-2, -3).copy().swapaxes(-2, -3)
    backwards = x[..., ::-1, :].copy()[..., ::-1, :]
    return x, shifted, tokens_first, backwards, np.asfortranarray(x), np.tile(x, 2)[..., : x.shape[-1]]


@pytest.mark.parametrize("tier", COMPILED)
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_shape_in_many_layouts(dtype, tier):
    tensors = {"q": Q, "k": K, "v": V, "attn_mask": operands(1, batch=2, queries=3, dim=20)[0]}
    tensors = {name: x.astype(dtype) for name, x in tensors.items()}
    expected = attention(**tensors, tier=tier)
    for name, x in tensors.items():
        for same in layouts(x):
            assert_same(attention(**tensors | {name: same}, tier=tier), expected, name)
    q, k, v = (tensors[name] for name in "qkv")
    expected = attention(q, k, v, is_causal=True, q_offset=17, precision="int8", tier=tier)[0]
    for same_q, same_k, same_v in zip(layouts(q[0]), layouts(k[0]), layouts(v[0])[::-1], strict=True):
        cache = KVCache(2, 32, tier=tier)
        cache.append(same_k, same_v)
        assert_same(cache.attend(same_q), expected)


@pytest.mark.parametrize("tier", TIERS)
def test_a_cache_with_no_room_yet_gives_zeros(tier):
    assert_same(KVCache(2, 32, tier=tier).attend(Q[0]), np.zeros_like(Q[0]))


def test_threads_share_a_signature_but_not_its_arrays():
    cache = filled_cache()

    def results(seed):
        q, k, v = operands(seed, queries=3, keys=20)
        y = attention(q, k, v, k[0, 0, :, 0], is_causal=True, q_offset=seed, sinks=q[0, :, 0, 0])
        return y.tobytes(), cache.attend(q[0], scale=1 / (1 + seed % 300)).tobytes()  # more scales than are kept

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, range(600))) == list(map(results, range(600)))


@pytest.mark.parametrize("tier", COMPILED)
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_slice_of_a_bias_is_not_copied(is_causal, tier):
    q, k, v = operands(queries=256, keys=256, dim=4)
    bias = np.zeros((4, 256, 300), np.float32)[..., :256]
    tracemalloc.start()
    try:
        attention(q, k, v, bias, is_causal=is_causal, tier=tier)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < bias.nbytes // 4

"""A row depends only on its query and the set of keys that it sees; and what that costs in memory."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from intattn import attention
from tests.platforms import needs_posix

from .formula import COMPILED, PRECISIONS, assert_same, normals, operands

each_precision = pytest.mark.parametrize("precision", PRECISIONS)
each_tier = pytest.mark.parametrize("tier", COMPILED)


def uneven(**sizes):
    """Tokens of very different sizes, so that a shared scale would show, and `auto` uses both precisions."""
    rng = np.random.default_rng(7)
    return [x * np.float32(2) ** rng.integers(-3, 3, (*x.shape[:3], 1), np.int16) for x in operands(**sizes)]


@each_tier
@each_precision
def test_alone_or_in_company(precision, tier):
    (q, k, v), lengths = uneven(batch=3, queries=37, keys=90), [90, 41, 0]
    options = {"is_causal": True, "precision": precision, "tier": tier}
    together = attention(q, k, v, nonpad_kv_seqlen=lengths, **options)
    for b, length in enumerate(lengths):
        entry = q[b : b + 1], k[b : b + 1, :, :length], v[b : b + 1, :, :length]
        assert_same(attention(*entry, q_offset=length - 37, **options), together[b : b + 1])
    one_row = attention(q[:1, 3:, 20:21], k[:1, 1:], v[:1, 1:], q_offset=73, **options)
    assert_same(one_row, together[:1, 3:, 20:21])


@each_tier
@each_precision
@pytest.mark.parametrize("biased", [False, True])
def test_keys_permuted(biased, precision, tier):
    (q, k, v), (bias,) = uneven(keys=700), normals(1, (9, 700))
    mask = np.where(bias > -1, bias, -np.inf) if biased else bias > -1
    order = np.random.default_rng(2).permutation(700)
    shuffled = attention(q, k[:, :, order], v[:, :, order], mask[:, order], precision=precision, tier=tier)
    assert_same(shuffled, attention(q, k, v, mask, precision=precision, tier=tier))


@each_tier
@each_precision
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 23), (16, 16), (77, 300)])
def test_padding_on_either_side(before, after, precision, tier):
    q, k, v = uneven(queries=40)
    padded = [np.pad(x, [(0, 0), (0, 0), (before, after), (0, 0)], constant_values=np.nan) for x in (k, v)]
    mask, options = np.pad(np.ones(40, bool), (before, after)), {"precision": precision, "tier": tier}
    y = attention(q, *padded, mask, is_causal=True, q_offset=before, **options)
    assert_same(y, attention(q, k, v, is_causal=True, **options))


@each_tier
@each_precision
def test_a_window_equals_its_mask(precision, tier):
    tensors, ahead = uneven(queries=150, keys=150, heads=2), np.arange(150) - np.arange(150)[:, None]
    y = attention(*tensors, left_window_size=33, right_window_size=5, precision=precision, tier=tier)
    assert_same(y, attention(*tensors, (ahead >= -33) & (ahead <= 5), precision=precision, tier=tier))


@each_precision
@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 1, "heads": 1, "kv_heads": 1, "keys": 5003},
        {"queries": 1, "heads": 5, "kv_heads": 1, "keys": 3000},
        {"queries": 2, "heads": 3, "kv_heads": 3, "keys": 1025},
        {"queries": 70, "heads": 2, "kv_heads": 1, "keys": 600},
    ],
)
def test_threads_that_split_keys_or_rows(sizes, precision):
    tensors, keys = uneven(dim=64, **sizes), sizes["keys"]
    sparse = {"attn_mask": np.arange(keys) // 100 % 3 == 1, "sinks": np.ones(sizes["heads"])}
    for options in ({}, sparse, {"is_causal": True, "q_offset": keys - 70, "left_window_size": 20}):
        expected = attention(*tensors, precision=precision, tier="scalar" if options else "numba", **options)
        for tier in COMPILED:
            for threads in (1, 2, 3, 7):
                y = attention(*tensors, precision=precision, tier=tier, threads=threads, **options)
                assert_same(y, expected, (tier, threads))


def test_python_threads_at_once():
    requests = [operands(seed, queries=64, keys=300) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: attention(*tensors, threads=2), requests))
    for tensors, y in zip(requests, results, strict=True):
        assert_same(y, attention(*tensors, threads=1))


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, f"exit status {done.returncode}: {done.stderr}"
    return json.loads(done.stdout)


LONG_RUN = """
import json, re, sys
import numpy as np
import intattn

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

rng = np.random.default_rng(0)
q, k, v = (rng.standard_normal((1, 1, 65536, 64), np.float32) for _ in range(3))
options = {"is_causal": True, "left_window_size": int(sys.argv[1]), "threads": 2}
before = megabytes("VmRSS")
y = intattn.attention(q, k, v, **options)
extra = megabytes("VmHWM") - before - y.nbytes / 1e6
last = intattn.attention(q[:, :, -2:], k, v, q_offset=65534, **options)
print(json.dumps([extra, bool((last == y[:, :, -2:]).all())]))
"""


@pytest.mark.skipif(sys.platform != "linux" or not COMPILED, reason="needs /proc and a compiled tier")
def test_memory_is_linear_in_length():
    """The scores would take 17 GB. A window keeps the run short; INTATTN_TEST_FULL=1 lifts it."""
    extra, last_rows_agree = run(LONG_RUN, -1 if os.environ.get("INTATTN_TEST_FULL") else 1024)
    print(f"{extra:.0f} MB above the inputs and the output")
    assert extra < 300
    assert last_rows_agree


UNREADABLE_BLOCKS = """
import ctypes, json, mmap, sys
import numpy as np
from intattn import tiers
from intattn.backend import Layout, Options, StoreShape
from tests.platforms import needs_posix

rng = np.random.default_rng(0)
q, k, v = (rng.standard_normal((tokens, 1, 64), np.float32) for tokens in (4, 8192, 8192))
store = tiers.backend(sys.argv[1]).store(StoreShape(1, 64, 64))
store.resize(8192)
store.write(k, v, np.arange(8192), 1)
ends = np.broadcast_to(abs(np.arange(8192) - 4096) > 4000, (1, 1, 4, 8192))
padding = np.ascontiguousarray(np.where(ends, 0, -1e9), np.float32)
requests = [
    (0, Options(0.125, right=0)),
    (8188, Options(0.125, left=100, right=0)),
    (0, Options(0.125, mask=ends)),
    (0, Options(0.125, mask=padding)),
]

def results():
    layouts = [Layout([(0, 0, 4, 8192, offset, 0)], np.arange(512), 16) for offset, _ in requests]
    return [store.attend(q, layout, options, 1).tobytes() for layout, (_, options) in zip(layouts, requests)]

def protect(access):
    for codes in store.memory[:2]:
        start = (codes.ctypes.data + codes.nbytes // 4) // mmap.PAGESIZE * mmap.PAGESIZE
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(codes.nbytes // 2), access) == 0

expected = results()
protect(0)
got = results()
protect(mmap.PROT_READ | mmap.PROT_WRITE)
print(json.dumps(got == expected))
"""


@each_tier
@needs_posix("mprotect")
def test_hidden_blocks_are_never_read(tier):
    """The child makes the middle half of its own keys and values unreadable, so computing them would kill it."""
    assert run(UNREADABLE_BLOCKS, tier)

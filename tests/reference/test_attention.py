from fractions import Fraction

import numpy as np
import pytest

from intattn.attend import attention
from intattn.reference.softmax import exponentials, softcap
from tests.reference import plain


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.03), ("wide", 2e-5)])
@pytest.mark.parametrize(("keys", "dim"), [(1, 1), (2, 16), (17, 24), (33, 64), (5, 80), (9, 128), (200, 6)])
def test_a_row_equals_big_integers_and_is_near_real_attention(keys, dim, precision, error):
    rng = np.random.default_rng(keys)
    q, k = rng.standard_normal(dim), rng.standard_normal((keys, dim))
    v, scale = rng.standard_normal((keys, dim + 3)) * 2 ** rng.uniform(-4, 4, (keys, 1)), dim**-0.5
    y = attention(q[None, None, None], k[None, None], v[None, None], scale=scale, precision=precision, tier="numba")
    want = plain.attention(q.tolist(), k.tolist(), v.tolist(), scale, precision == "wide")
    assert list(map(Fraction, y.ravel())) == want
    weights = np.exp(k @ q * scale)
    real = weights @ v / weights.sum()
    assert np.linalg.norm(y.ravel() - real) < error * np.linalg.norm(real)


@pytest.mark.parametrize(("wide", "bits", "error"), [(False, 12, 4e-4), (True, 20, 3e-7)])
def test_exponentials_are_near_powers_of_two(wide, bits, error):
    gaps = np.arange(2 << bits)
    assert np.abs(exponentials(gaps, wide) / 2**30 * 2 ** (gaps / 2**bits) - 1).max() < error


@pytest.mark.parametrize("cap", [2**12, 50 * 2**16, 2**40])
def test_softcap_is_near_tanh(cap):
    logits = (np.linspace(-15, 15, 20001) * cap).astype(np.int64)
    assert np.abs(softcap(logits, cap) - cap * np.tanh(logits / cap)).max() <= 1.1 + 2e-6 * cap

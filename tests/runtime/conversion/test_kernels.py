"""The fit's steps and the packed product: the reference is near the mathematics, and every tier equals it."""

from dataclasses import replace

import numpy as np
import pytest

from intattn import available_tiers, tiers
from intattn.backend import CODEBOOKS, FRACTION_BITS, pack_rows
from intattn.reference.linear import expand
from intattn.reference.rotate import unrotate
from intattn.runtime.conversion.rounding import Quantised, matrix_tensors
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import ODD_WIDTHS, save_llama, token_ids
from tests.runtime.converted import engine_logits, matrices, tensors_of

COMPILED = [name for name in available_tiers() if tiers.TIERS[name].compiled]
REFERENCE = tiers.backend("numba")


def correlated(rng, tokens, width):
    """int16 inputs whose variance lies mostly in a few directions, with the damping that the fit would add."""
    x = (
        rng.standard_normal((tokens, width))
        * 0.9 ** np.arange(width)
        @ np.linalg.qr(rng.standard_normal((width, width)))[0]
    )
    x = np.rint(x * 2**14 / np.linalg.norm(x, axis=0).max()).astype(np.int16)
    return x, int(np.square(x, dtype=np.int64).sum() // width // 10)


@pytest.mark.parametrize(("bits", "least"), [(4, 0.009497), (6, 0.000644)])
def test_codebooks_are_near_lloyd_max_and_pack_without_loss(bits, least):
    codebook, rng = CODEBOOKS[bits], np.random.default_rng(0)
    weights = np.rint(rng.standard_normal((400, 512)) * codebook.spread).astype(np.int64)
    codes = codebook.nearest[(weights >> FRACTION_BITS - 1) + 256]
    distances = abs(weights[:9, :, None] - 64 * np.array(codebook.codes))
    assert np.array_equal(abs(weights - 64 * codes.astype(np.int64))[:9], distances.min(axis=2))
    assert np.mean(np.square(weights - 64.0 * codes)) / codebook.spread**2 < 1.12 * least
    packed = pack_rows(codes, bits)
    assert packed.nbytes == codes.size * bits // 8 and len(np.unique(codes)) == 2**bits
    assert np.array_equal([expand(row, bits) for row in packed.view(np.int8)], codes)


def test_normalised_rows_are_the_balanced_rows_rotated():
    rng = np.random.default_rng(0)
    x, factors = rng.standard_normal((5, 100)).astype(np.float32), rng.integers(2**27, 2**30, 100)
    codes, scales = REFERENCE.normalise_rows(x, factors, 2048, 32767, 1)
    assert np.allclose(np.sqrt(np.square(codes, dtype=float).mean(axis=1)), 2048, rtol=1e-3)
    back = np.array([unrotate(row.astype(np.int64))[:100] / 64 for row in codes])
    assert np.allclose(back * np.ldexp(scales[:, :1], scales[:, 1:]), x * factors / 2**30, atol=1e-3)
    assert (abs(REFERENCE.normalise_rows(x, None, 2048, 1000, 1).codes).max(axis=1) == 1000).all()


def test_the_factor_is_cholesky_s():
    x, damping = correlated(np.random.default_rng(1), 300, 128)
    exact = np.linalg.cholesky(x.T.astype(float) @ x + damping * np.eye(128))
    assert np.linalg.norm(REFERENCE.factorise(x, damping, 1) - exact) < 2e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("bits", CODEBOOKS)
def test_feedback_is_as_good_as_in_floats_and_far_better_than_rounding(bits):
    rng, codebook = np.random.default_rng(2), CODEBOOKS[bits]
    x, damping = correlated(rng, 300, 128)
    weights = np.rint(rng.standard_normal((200, 128)) * min(codebook.spread, 2000)).astype(np.int16)
    lower, levels = np.linalg.cholesky(x.T.astype(float) @ x + damping * np.eye(128)), 64.0 * np.array(codebook.codes)
    errors = np.zeros(weights.shape)
    for k in reversed(range(128)):
        target = weights[:, k] + errors @ lower[:, k] / lower[k, k]
        errors[:, k] = weights[:, k] - levels[abs(target[:, None] - levels).argmin(axis=1)]
    codes = REFERENCE.round_weights(weights, REFERENCE.factorise(x, damping, 1), codebook.nearest, 1)
    rounded = levels[abs(weights[..., None] - levels).argmin(axis=2)]
    ours, floats, plain = (np.square(e @ x.T).sum() for e in (weights - 64.0 * codes, errors, weights - rounded))
    assert set(codes.ravel().tolist()) <= set(codebook.codes)
    assert ours < 1.1 * floats and ours < plain / 4


@pytest.mark.parametrize("tier", COMPILED)
def test_every_tier_gives_the_reference_s_steps(tier):
    rng, backend = np.random.default_rng(3), tiers.backend(tier)
    for case, (tokens, width, rows) in enumerate([(1, 64, 1), (63, 64, 65), (129, 192, 7), (200, 320, 130)] * 2):
        x, damping = correlated(rng, tokens, width)
        if case >= 4:  # far beyond what the fit gives, so that sums wrap and entries clamp
            x, damping = rng.integers(-32767, 32768, x.shape).astype(np.int16) * (case > 4), 64
        factor = REFERENCE.factorise(x, damping, 1)
        assert np.array_equal(backend.factorise(x, damping, 1 + case % 3), factor)
        weights, nearest = (
            rng.integers(-8128, 8129, (rows, width)).astype(np.int16),
            CODEBOOKS[4 + case % 3 * 2].nearest,
        )
        expected = REFERENCE.round_weights(weights, factor, nearest, 1)
        assert np.array_equal(backend.round_weights(weights, factor, nearest, 1 + case % 3), expected)

        reals = (rng.standard_normal((rows, width - case)) ** 5 * (np.arange(rows) != 3)[:, None]).astype(np.float32)
        for source in (reals, np.clip(reals * 1e6, -(2**30), 2**30).astype(np.int32)):
            for factors in (None, rng.integers(2**16, 2**30 + 1, width - case)):
                got, want = (b.normalise_rows(source, factors, 2048, 9000, 2) for b in (backend, REFERENCE))
                assert np.array_equal(got.codes, want.codes) and np.array_equal(got.scales, want.scales)


@pytest.fixture(scope="module", params=["fit4", "fit6"])
def packed(request, tmp_path_factory):
    """A model of random indices, some rows all of the extreme codes; and its logits with the same codes as int8."""
    source = Checkpoint.open(save_llama(tmp_path_factory.mktemp("odd"), tied=False, **ODD_WIDTHS))
    config, plain, rng = replace(source.config, weights=request.param), tensors_of(source), np.random.default_rng(0)
    tensors = dict(plain)
    for name, (shape, bits) in matrices(config).items():
        codes = rng.choice(np.array(CODEBOOKS[bits].codes, np.int8), shape)
        codes[1], codes[2] = max(CODEBOOKS[bits].codes), min(CODEBOOKS[bits].codes)
        plain[f"{name}.codes"] = codes
        del tensors[f"{name}.codes"]
        tensors[f"{name}.indices"] = pack_rows(codes, bits)
    return config, tensors, engine_logits(source.config, plain, token_ids(130))


@pytest.mark.parametrize("tier", available_tiers())
def test_packed_weights_give_the_bits_of_their_int8_codes(packed, tier):
    config, tensors, expected = packed
    for size in (1, 2, 3, 5, 16, 47, 48, 49, 97, 129) if tier in COMPILED else (3,):
        logits = engine_logits(config, tensors, token_ids(130)[: size + 1], tier=tier, threads=1 + size % 3, cuts=(1,))
        np.testing.assert_array_equal(logits, expected[: size + 1], err_msg=f"{size} tokens")


def test_a_packed_matrix_of_zeros_stays_as_good_as_zero():
    zeros = Quantised(np.zeros((3, 32), np.uint8), np.zeros(3, np.int64), np.zeros(3, np.int64))
    tensors = matrix_tensors("m", zeros)
    assert 32 * int(tensors["m.row_scales"].max()) * 2.0 ** int(tensors["m.exponent"][0]) < 1e-25

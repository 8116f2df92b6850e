import numpy as np
import pytest

import intattn
from intattn import tiers
from intattn.backend import ROW_MULTIPLE, padded_width

pytestmark = pytest.mark.parametrize("tier", [tier for tier in intattn.available_tiers() if tier != "numba"])


def energy_of(codes, tier):
    room = np.zeros((padded_width(len(codes), ROW_MULTIPLE), codes.shape[1]), np.int8)
    return tiers.backend(tier).pack(codes, room, 0)


@pytest.mark.parametrize("rows", [1, 3, 4, 15, 16, 17, 33])
def test_the_energy_is_that_of_the_largest_even_or_odd_octet(tier, rows):
    codes = np.random.default_rng(rows).integers(-127, 128, (rows, 192), np.int8)
    assert energy_of(codes, tier) == (codes.astype(np.int64) ** 2).reshape(-1, 8, 2).sum(axis=1).max()


def test_every_octet_counts_in_full(tier):
    for row, block, parity in np.ndindex(18, 8, 2):
        codes = np.ones((18, 8, 8, 2), np.int8)
        codes[row, block, :, parity] = -127
        assert energy_of(codes.reshape(18, -1), tier) == 8 * 127**2

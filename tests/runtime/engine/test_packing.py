import numpy as np
import pytest

import intattn
from intattn import tiers
from intattn.backend import ROW_MULTIPLE, Packed, padded_width

pytestmark = pytest.mark.parametrize("tier", [tier for tier in intattn.available_tiers() if tier != "numba"])


def energies_of(codes, tier):
    rows, width = codes.shape
    room = Packed(np.zeros((padded_width(rows, ROW_MULTIPLE), width), np.int8), np.zeros(width // 16, np.int32))
    for first in range(0, rows, ROW_MULTIPLE):
        tiers.backend(tier).pack(codes[first : first + ROW_MULTIPLE], room, first)
    return room.energies.tolist()


@pytest.mark.parametrize("rows", [1, 3, 4, 15, 16, 17, 33, 70])
def test_a_block_s_energy_is_that_of_its_largest_even_or_odd_octet(tier, rows):
    codes = np.random.default_rng(rows).integers(-127, 128, (rows, 192), np.int8)
    octets = (codes.astype(np.int64) ** 2).reshape(rows, 12, 8, 2).sum(axis=2)
    assert energies_of(codes, tier) == octets.max(axis=(0, 2)).tolist()


def test_every_octet_counts_in_full(tier):
    for row, block, parity in np.ndindex(18, 8, 2):
        codes = np.ones((18, 8, 8, 2), np.int8)
        codes[row, block, :, parity] = -127
        assert energies_of(codes.reshape(18, -1), tier) == [8 * 127**2 if b == block else 8 for b in range(8)]

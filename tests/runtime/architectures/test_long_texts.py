"""The families that have met no real weights, at their real head sizes, beside transformers on a long text."""

from pathlib import Path

import pytest

from tests import training
from tests.checkpoints import token_ids

pytestmark = pytest.mark.slow

TEXT = b"".join(path.read_bytes() for path in sorted((Path(__file__).parents[3] / "docs").glob("*.md")))


@pytest.mark.parametrize("family", training.REAL_HEADS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_kl_is_small_and_does_not_grow(tmp_path, family, is_trained):
    if is_trained:
        assert training.trained(tmp_path, family, TEXT[training.LONG :], steps=40) < 3.5
        ids = TEXT[:4000]
    else:
        training.seeded(tmp_path, family)
        ids = token_ids(training.LONG)
    first, *_, last = found = training.kl_by_part(tmp_path, ids)
    assert max(found) < 0.005 and last < 1.3 * first + 1e-4, found

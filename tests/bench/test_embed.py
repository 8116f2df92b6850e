"""`bench embed`, with scripted times."""

import numpy as np
import pytest

import intattn
from intattn.bench.model import embed
from tests.bench.fakes import needs_library, scripted_report
from tests.encoders import write_encoder

pytestmark = needs_library


def test_both_precisions_embed_the_same_texts_and_a_missing_peer_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(embed.PEERS, "absent", (("no_such_module",), None))
    folder, report = write_encoder(tmp_path), scripted_report(lambda contestant: 1)
    default, fast = (intattn.load_encoder(folder, precision=precision) for precision in (None, "fast"))
    embedded = {default: [], fast: []}
    monkeypatch.setattr(type(fast), "embed", lambda encoder, texts, prompt: embedded[encoder].append(len(texts)))
    embed.run(report, default, fast, ["speed"], ["absent"])
    assert embedded[default] == embedded[fast] == [128] + [1] * 8
    assert report.skipped == {"absent": "no_such_module is not installed"}


def test_the_measures():
    assert embed.cosines(np.array([[3, 4], [1, 0]], np.int8), np.array([[4, 3], [-2, 0]])) == pytest.approx([0.96, -1])
    assert embed.rank_correlation(np.array([1, 5, 90, 7]), np.array([0, 2, 3, 4])) == pytest.approx(0.8)

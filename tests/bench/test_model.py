"""`bench model` on a tiny checkpoint, with scripted times."""

import multiprocessing
import os
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from intattn import rows
from intattn.bench import gguf_file, limits, llama, model, threads
from intattn.bench.ours import Metered, Ours, Source
from intattn.bench.remote import Remote, RemoteError
from intattn.bench.shapes import SHAPES, synthetic_tensors
from intattn.runtime.formats.tensors import check_ranges, schema
from tests.bench.fakes import needs_library, scripted_report

pytestmark = needs_library


def run(report, folder, *parts, peers=()):
    model.run(report, Source(str(folder)), tokens=32, depths=[0, 64], peers=peers, parts=parts)
    assert not multiprocessing.active_children()
    return {name: table.rows for name, table in report.tables.items()}


def require(peer):
    if not (find_spec(llama.MODULES[peer]) and find_spec("gguf")):
        pytest.skip(f"{peer} or gguf is not installed")


@pytest.mark.parametrize("peer", llama.MODULES)
def test_a_peer_agrees_with_our_logits_and_races_at_each_depth(tiny, peer):
    require(peer)
    report = scripted_report(lambda c: 0.005 if c.name == peer else 0.002, threads=1)
    tables = run(report, tiny, "speed", peers=[peer])
    assert max(row["error_share"] for row in tables["agreement"]) < 0.03
    cases = [("decode", 0), ("prefill", 0), ("decode", 32), ("prefill", 64), ("decode", 96)]
    found = [(row["case"], row["depth"], row["engine"], row["ratio"]) for row in tables["model"]]
    assert found == [(*case, engine, 2.5) for case in cases for engine in ("intattn", peer)]
    for row in tables["stages"]:
        assert sum(value for name, value in row.items() if name.endswith("_ms")) == pytest.approx(2)


def test_a_peer_that_computes_another_model_is_skipped(tiny, tmp_path, monkeypatch):
    require("llama.cpp")
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path))
    monkeypatch.setattr(gguf_file, "_NAMES", gguf_file._NAMES | {"k": "attn_v", "v": "attn_k"})
    monkeypatch.setattr("intattn.bench.model_peers.AGREEMENT", 0.03)
    report = scripted_report(lambda c: 1, threads=1)
    assert {row["engine"] for row in run(report, tiny, "speed", peers=["llama.cpp"])["model"]} == {"intattn"}
    assert "from ours" in report.skipped["llama.cpp (flash, f16)"]


def test_a_missing_peer_is_skipped_by_name(tiny, monkeypatch):
    monkeypatch.setitem(llama.MODULES, "llama.cpp", "no_such_module")
    report = scripted_report(lambda c: 1)
    run(report, tiny, "speed", peers=["llama.cpp"])
    assert report.skipped == {"llama.cpp": "no_such_module is not installed"}


def test_batches_receipts_and_threads_are_compared_by_the_token(tiny, monkeypatch):
    monkeypatch.setattr(threads, "default_threads", lambda: 2)
    tables = run(scripted_report(lambda c: 1 / c.work), tiny, "serving", "threads")
    scaling = [("2 threads", 1), ("8 threads", 1), ("2 processes", 2)]
    expected = [("decode 16 sequences", 0.5), ("verify 32 tokens", 1), *scaling, *scaling, *scaling[:1] * 2]
    assert [(row["case"], row["speed_ratio"]) for row in tables["comparisons"]] == expected
    assert list(tables["generate"][0]) == ["model", "ms", "outside_share", "hash_share", "python_share"]


def test_a_deep_context_is_filled_once(tiny):
    ours, fed = Ours(Source(str(tiny)), "auto", 1), []
    feed = ours._feed
    ours._feed = lambda ids: (fed.append(len(ids)), feed(ids))[1]
    for _ in range(2):
        ours.seek(100)
        ours.advance(2, 1)
    assert (fed, len(ours._sequence)) == ([100, 1, 1, 1, 1], 102)


def test_time_outside_the_stages_is_pythons():
    stages = iter([{"linear": 100, "head": 0}, {"linear": 160, "head": 30}])
    metered = Metered(SimpleNamespace(stage_nanoseconds=stages.__next__), lambda: None, iter([0, 100]).__next__)
    metered()
    assert metered.shares() == {"linear": 0.6, "head": 0.3, "python": 0.1}


def test_shares_of_the_limits():
    need = limits.demand(SHAPES["qwen3-0.6b"], 99, 1, 1)
    assert need == (28 * 1024 * (4096 + 2048 + 3 * 3072), 28 * 100 * 2 * 2048, 151_936 * 1024, 28 * 100 * 16 * 132)
    assert limits.demand(SHAPES["qwen3-0.6b"], 0, 199, 512) == need._replace(head=need.head / 199)
    stages, peak = {"linear": 0.75, "attention": 0.2}, limits.Limits(100, 50)
    shares = model.limit_shares(limits.Demand(60, 10, 30, 5), 75, 2, stages, peak)
    assert list(shares.values())[:4] == [0.5, 0.4, 0.25, 0.8]


@pytest.mark.parametrize("shape", SHAPES)
def test_synthetic_models_are_valid_and_take_the_fast_paths(shape, monkeypatch):
    config = replace(SHAPES[shape], vocab=64, layers=1, layer_ropes=(0,), layer_windows=(-1,))
    for name, tensor in synthetic_tensors(config):
        assert (tensor.dtype.name, tensor.shape) == schema(config)[name]
        check_ranges(name, tensor)
    monkeypatch.setitem(SHAPES, shape, config)
    ours, before = Ours(Source(shape), "auto", 1), rows.counters()
    assert 0.2 < np.std(ours.feed(ours.random_ids(20)) * ours.model.logit_scale) < 5
    for site in ("score", "softmax", "prob_v"):
        old, new = (counts[site][ours.model.tier] for counts in (before, rows.counters()))
        assert (new["taken"] - old["taken"], new["skipped"]) == (20 * config.heads, old["skipped"])
    assert len(ours.model.generate([1], max_tokens=2).tokens) == 2


class Fragile:
    def fail(self):
        raise KeyError("lost")

    def die(self):
        os._exit(3)


def test_a_process_that_raises_or_dies_is_reported():
    with closing(Remote(Fragile)) as remote:
        for method, message in (("fail", "lost"), ("die", "status 3"), ("fail", "status 3")):
            with pytest.raises(RemoteError, match=message):
                remote.call(method)

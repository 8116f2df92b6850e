"""`bench model` on a tiny checkpoint, with scripted times."""

import math
import multiprocessing
import os
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from intattn import rows
from intattn.bench.harness.remote import Remote, RemoteError
from intattn.bench.harness.shapes import ATTENTION_SHAPES, SHAPES, synthetic_tensors
from intattn.bench.harness.timing import Timing
from intattn.bench.model import demand, divergence, entrants, footprint, language, overheads, tables, threads
from intattn.bench.model.entrants import logit_error
from intattn.bench.model.ours import Metered, Ours, Source
from intattn.bench.peers.decoder_kinds import KINDS
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.formats.tensors import check_ranges, schema
from tests.bench.fakes import needs_library, scripted_report
from tests.runtime.generating import passes

pytestmark = needs_library


def run(report, folder, *parts, **plan):
    language.run(report, Source(str(folder)), language.Plan([32], [0, 64], parts, **plan))
    assert not multiprocessing.active_children()
    return {name: table.rows for name, table in report.tables.items()}


def require(peer):
    for module in KINDS[peer].modules:
        if not find_spec(module):
            pytest.skip(f"{peer} needs {module}, which is not installed")


@pytest.mark.parametrize("peer", KINDS)
def test_a_peer_agrees_with_our_logits_and_races_at_each_depth(tiny, peer):
    require(peer)
    report = scripted_report(lambda c: 0.005 if c.name == peer else 0.002, threads=1)
    found_tables = run(report, tiny, "speed", peers=[peer], sample=divergence.Sample(None, 40, 2))
    error, kl = {"Q8_0": (0.03, 0.002), "int8": (0.12, 0.01)}.get(KINDS[peer].weights, (0.4, 0.1))
    assert max(row["error_share"] for row in found_tables["agreement"]) < error
    assert all(0 < row["kl"] < kl for row in found_tables["model"])
    cases = [("decode", 0), ("prefill", 0), ("decode", 32), ("prefill", 64), ("decode", 96)]
    found = [(row["case"], row["depth"], row["ratio"]) for row in found_tables["model"] if row["engine"] == peer]
    assert found == [(*case, 2.5) for case in cases]
    for row in found_tables["stages"]:
        assert sum(value for name, value in row.items() if name.endswith("_ms")) == pytest.approx(2)


def test_prefill_is_ranked_against_any_peer_and_decode_against_8_bits():
    report, engine = scripted_report(None), SimpleNamespace(config=SimpleNamespace(weights="int8"), weight_bytes=1)
    seconds = {"intattn": 2, "intattn fast": 1, "ctranslate2": 6, "openvino": 8, "openvino-q4_0": 4}
    timings = {name: Timing("", time, 5, True) for name, time in seconds.items()}
    variants = dict.fromkeys(("intattn", "intattn fast"), SimpleNamespace(engine=engine))
    for kind in ("prefill", "decode"):
        label = {"model": "m", "case": kind, "depth": 0, "tokens": 8}
        tables.record_speeds(report, label, variants, timings, {"openvino-q4_0": 0.1})
    table = report.tables["model"]
    assert [row["ratio"] for row in table.rows] == [2, 4, 3, 4, 2, 3, 6, 3, 4, 2]
    assert table.points == {"openvino Q4_0": (0.25, 0.1)}
    assert [list(row.values())[-3:] for row in report.tables["variants"].rows] == [[1, 3, 2], [2, 6, 4]] * 2


def test_each_length_is_a_prefill_and_the_longest_is_decoded_after():
    found = [case[:3] for case in language.cases([0], [512, 256])]
    assert found == [("decode", 0, 8), ("prefill", 0, 256), ("prefill", 0, 512), ("decode", 512, 8)]


def test_an_engine_without_logits_has_no_kl(tiny):
    def refuse(ids):
        raise RemoteError("it gives no logits")

    source, report = Source(str(tiny)), scripted_report(None)
    engines = {"ours": Ours(source, "auto", 1).logits, "mute": refuse}
    assert list(divergence.mean_kl(report, source.checkpoint(), [[1, 2, 3]], engines)) == ["ours"]
    assert report.skipped == {"KL of mute": "it gives no logits"}


def test_a_peer_that_computes_another_model_is_skipped(tiny, monkeypatch):
    require("llama.cpp")
    monkeypatch.setattr(entrants, "logit_error", lambda ours, theirs: logit_error(ours, theirs[::-1]))
    report = scripted_report(lambda c: 1, threads=1)
    assert {row["engine"] for row in run(report, tiny, "speed", peers=["llama.cpp"])["model"]} == {"intattn"}
    assert "from ours" in report.skipped["llama.cpp (flash, f16)"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_memory_counts_the_weights_and_not_the_imports():
    report, source = scripted_report(lambda contestant: 0.002), Source("qwen2.5-0.5b")
    footprint.run(report, source, SimpleNamespace(label="shape"), False, [], 2)
    [row] = report.tables["memory"].rows
    assert 490 < row["MB"] < 750 and not multiprocessing.active_children()


def test_a_missing_peer_is_skipped_by_name(tiny, monkeypatch):
    monkeypatch.setitem(KINDS, "llama.cpp", KINDS["llama.cpp"]._replace(modules=("no_such_module",)))
    report = scripted_report(lambda c: 1)
    run(report, tiny, "speed", peers=["llama.cpp"])
    assert report.skipped == {"llama.cpp": "no_such_module is not installed"}


def test_batches_receipts_and_threads_are_compared_by_the_token(tiny, monkeypatch):
    monkeypatch.setattr(threads, "default_threads", lambda: 2)
    found_tables = run(scripted_report(lambda c: 1 / c.work), tiny, "serving", "threads")
    scaling = [("2 threads", 1), ("8 threads", 1), ("2 processes", 2)]
    expected = [("decode 16 sequences", 0.5), ("verify 32 tokens", 1), *scaling, *scaling, *scaling[:1] * 2]
    assert [(row["case"], row["speed_ratio"]) for row in found_tables["comparisons"]] == expected
    assert list(found_tables["generate"][0]) == ["model", "ms", "outside_share", "hash_share", "python_share"]


@pytest.mark.parametrize("count", [1, 2])
def test_every_timed_step_makes_a_pass(tiny, count):
    """A step that handed out a token won by a draft would take no time. A model drafts for itself without a miss."""
    source = Source(str(tiny))
    ours = Ours(source, "auto", 1, draft=Ours(source, "auto", 1).model)
    requests = overheads._Requests(ours, count, 4, 64)
    for _ in range(60):
        requests.refill()
        before = ours.engine.stage_nanoseconds()["linear"]
        requests.step()
        assert ours.engine.stage_nanoseconds()["linear"] > before


@pytest.mark.parametrize("shape", [None, "qwen2.5-0.5b"])
def test_fast_races_at_that_precision(tiny, shape, monkeypatch):
    small = replace(SHAPES["qwen2.5-0.5b"], vocab=64, mlp=64, layers=1, layer_ropes=(0,), layer_windows=(-1,))
    monkeypatch.setitem(SHAPES, "qwen2.5-0.5b", small)
    raced = {}
    monkeypatch.setattr(language, "_time_case", lambda report, variants, *_: raced.update(variants))
    run(scripted_report(None), shape or tiny, "speed", fast=True)
    assert {name: ours.engine.precision for name, ours in raced.items()} == {"intattn": "int8", "intattn fast": "fast"}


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
    need = demand.demand(SHAPES["qwen3-0.6b"], 99, 1, 1)
    assert need == (28 * 1024 * (4096 + 2048 + 3 * 3072), 28 * 100 * 2 * 2048, 151_936 * 1024, 28 * 100 * 16 * 132)
    layers, spared = (27 + 1 / 199) / 28, 1024 * (2048 + 3 * 3072) * 198 / 199
    prefill = need.linear - spared, need.attention * layers, need.head / 199, need.cache_bytes * layers
    assert demand.demand(SHAPES["qwen3-0.6b"], 0, 199, 512) == pytest.approx(prefill)
    stages, peak = {"linear": 0.75, "attention": 0.2}, demand.Limits(100, 50)
    shares = demand.limit_shares(demand.Demand(60, 10, 30, 5), 75, 2, stages, peak)
    assert list(shares.values())[:4] == [0.5, 0.4, 0.25, 0.8]


@pytest.mark.parametrize(
    ("shape", "parameters", "stage"), [("qwen3.5-0.8b", 0.752e9, "recurrence"), ("gemma-4-e2b", 4.63e9, "embed")]
)
def test_the_shapes_with_several_kinds_of_layer_run(shape, parameters, stage, monkeypatch):
    config = SHAPES[shape]
    assert sum(map(math.prod, tensor_shapes(config).values())) == pytest.approx(parameters, rel=0.002)
    kept = {name: getattr(config, name)[:10] for name in ("layer_ropes", "layer_windows", "layer_mixers")}
    small = dict(vocab=64, hidden=64, mlp=64, shared_mlp=0, layers=10, shared_layers=min(config.shared_layers, 5))
    monkeypatch.setitem(SHAPES, shape, replace(config, **kept, **small))
    ours = Ours(Source(shape), "auto", 1)
    assert ours.model.precision == "fast" and 0.2 < np.std(ours.feed(ours.random_ids(40)) * ours.model.logit_scale) < 5
    assert ours.engine.stage_nanoseconds()[stage] > 0
    ours.seek(20)
    with passes() as fed:
        ours.advance(1)
    assert fed == [1]


@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_synthetic_models_are_valid_and_take_the_fast_paths(shape, monkeypatch):
    config = replace(SHAPES[shape], vocab=64, layers=2, layer_ropes=(0, 0), layer_windows=(-1, -1))
    for name, tensor in synthetic_tensors(config):
        assert (tensor.dtype.name, tensor.shape) == schema(config)[name]
        check_ranges(name, tensor)
    monkeypatch.setitem(SHAPES, shape, config)
    ours, before = Ours(Source(shape), "auto", 1), rows.counters()
    assert 0.2 < np.std(ours.feed(ours.random_ids(20)) * ours.model.logit_scale) < 5
    for site in ("score", "softmax", "prob_v"):  # the last layer attends for the last token alone
        old, new = (counts[site][ours.model.tier] for counts in (before, rows.counters()))
        assert (new["taken"] - old["taken"], new["skipped"]) == ((20 + 1) * config.heads, old["skipped"])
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

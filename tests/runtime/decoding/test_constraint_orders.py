"""No constrained request depends on an earlier one, or on a batch mate."""

import json
import random
from functools import partial

import llguidance
import pytest

import intattn
from intattn.runtime.decoding import constraint

FORKED = "yes|(no|nope) a{100000}"
PROSE = r"([\w,]{1,20}( [\w,]{1,20}){2,25}\. ){1,20}"
YES, NO = ({"regex": FORKED, "logit_bias": {ord(letter): 100}, "max_tokens": 8} for letter in "yn")
REQUESTS = [
    YES,
    NO,
    *({"regex": PROSE, "temperature": 50.0, "seed": seed, "max_tokens": 12 * seed} for seed in range(1, 6)),
    *({"schema": {"type": "string", "maxLength": 30}, "temperature": 50.0, "seed": seed} for seed in range(2)),
    {"grammar": 'start: "abc" <[259]> "d"'},
]


def outcome(stream):
    return stream.result.receipt, str(stream.error)


def run(model, requests, size=1, **options):
    batch = model.batch(size=size)
    streams = [batch.add("a", **request, **options) for request in requests]
    while batch:
        batch.step()
    return streams


@pytest.fixture
def few_states(monkeypatch):
    """So that short replies are costly enough to meet the library's limit."""
    return lambda count: monkeypatch.setattr(
        llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=count)
    )


def test_a_failed_request_spoils_no_later_one(tiny):
    model = intattn.load(tiny)
    first, failed, again = run(model, [YES, NO, YES])
    assert (first.result.text, failed.result.finish_reason) == ("yes", "error") and outcome(again) == outcome(first)
    assert model.verify(first.result.receipt) == first.result


def test_in_any_order_each_result_is_that_of_a_fresh_model(tiny, few_states, monkeypatch):
    few_states(1000)
    fresh = [outcome(run(intattn.load(tiny), [request])[0]) for request in REQUESTS]
    assert {"length", "error"} == {receipt["finish_reason"] for receipt, _ in fresh[2:7]}
    model, rng = intattn.load(tiny), random.Random(0)
    for _ in range(8):
        monkeypatch.setattr(constraint, "_COMPILED_AHEAD", rng.choice([1, 64]))
        order = rng.choices(range(len(REQUESTS)), k=10)
        streams = run(model, [REQUESTS[n] for n in order], rng.choice([1, 3, 10]), speculate=rng.random() < 0.5)
        assert [outcome(stream) for stream in streams] == [fresh[n] for n in order]
        for stream in streams[:3]:
            assert stream.error or model.verify(stream.result.receipt) == stream.result


def test_only_a_few_waiting_requests_hold_a_matcher_and_no_finished_one(tiny, monkeypatch):
    monkeypatch.setattr(constraint, "_COMPILED_AHEAD", 2)
    batch = intattn.load(tiny).batch(size=1)
    streams = [batch.add("a", regex="ab") for _ in range(5)]
    held = lambda: sum(stream._job.transcript.masks._constraint._matcher is not None for stream in streams)  # noqa: E731
    assert held() == 2
    assert [stream.wait().text for stream in streams] == ["ab"] * 5 and held() == 0


@pytest.mark.parametrize("lack", ["states", "memory"])
def test_a_checker_that_runs_out_leaves_a_true_receipt_unchecked(tiny, few_states, monkeypatch, lack):
    def no_memory(*_):
        raise MemoryError("no thread could start")

    model = intattn.load(tiny)
    receipt = json.loads(json.dumps(model.generate("a", **REQUESTS[6]).receipt))
    few_states(1000) if lack == "states" else monkeypatch.setattr(constraint.Compiler, "_on_a_deep_stack", no_memory)
    with pytest.raises(intattn.UncheckedReceiptError, match=r"too many states|no thread"):
        model.verify(receipt)
    with pytest.raises(intattn.ReceiptError, match="text is not what its tokens give"):
        model.verify(receipt | {"text": "other"})

"""Receipts from checkpoints whose text the release read wrongly still verify. write_text_fixtures.py made them."""

import json

import pytest

import intattn
from tests.release.write_text_fixtures import FIXTURES, save_model

CASES = [json.loads(line) for line in (FIXTURES / "text.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case["layout"])
def case(request, tmp_path_factory):
    """The model, converted afresh, and the release's receipts."""
    folder = save_model(tmp_path_factory.mktemp("text") / "model", request.param["files"])
    return intattn.load(folder), request.param["receipts"]


def test_they_verify_by_their_own_rules(case):
    model, receipts = case
    for receipt in receipts:
        out = model.verify(receipt)
        assert (out.text, out.digest, out.receipt["version"]) == (receipt["text"], receipt["chain"][-1], 1)


def test_the_same_tokens_have_the_same_digest_whatever_their_text(case):
    model, receipts = case
    for receipt in receipts:
        out = model.generate(receipt["prompt"], **receipt["settings"])
        assert out.receipt["chain"] == receipt["chain"][: len(out.tokens) + 1]
        assert out.receipt["version"] == (1 if (out.text, out.tokens) == (receipt["text"], receipt["tokens"]) else 2)
        assert model.verify(out.receipt) == out


def test_the_release_read_these_otherwise(case):
    model, receipts = case
    prompts = [model.encode("a<|end|></s>b"), model.encode_chat([{"role": "user", "content": "a</s> b"}])]
    assert prompts != [receipts[0]["prompt"], receipts[-1]["prompt"]]

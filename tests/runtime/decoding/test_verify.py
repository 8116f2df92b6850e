import json
import struct

import pytest
from blake3 import blake3

import intattn
from intattn.runtime.engine.runner import Pass
from intattn.runtime.formats.receipt import ReceiptError
from tests.checkpoints import save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened, passes, scripted


@pytest.fixture
def receipt(tiny):
    return json.loads(json.dumps(opened(tiny).generate("the cat", stop=["zz", "é!"], **SAMPLED).receipt))


def test_the_chain_is_the_one_in_the_manual(tiny, receipt):
    def counted(items):
        return struct.pack(f"<{len(items) + 1}I", len(items), *items)

    s, prompt, tokens = receipt["settings"], receipt["prompt"], receipt["tokens"]
    start = b"intattn receipt" + struct.pack("<II", 1, 1) + blake3(receipt["model"]["digest"].encode()).digest()
    start += struct.pack("<3Q", s["max_tokens"], s["top_k"], s["seed"])
    start += struct.pack("<4dI", s["temperature"], s["top_p"], s["min_p"], s["repetition_penalty"], 2)
    start += b"\2\0\0\0zz\3\0\0\0\xc3\xa9!" + counted(s["stop_tokens"]) + counted(prompt)
    links = [blake3(start).digest()]
    for row, token in zip(opened(tiny).logits(prompt + tokens)[len(prompt) - 1 : -1], tokens, strict=True):
        links.append(
            blake3(links[-1] + blake3(row.astype("<i4").tobytes()).digest() + struct.pack("<I", token)).digest()
        )
    assert receipt["chain"] == [link.hex() for link in links]


def test_a_receipt_holds_on_every_tier(tiny, receipt):
    for tier in intattn.available_tiers():
        assert opened(tiny, tier=tier).verify(receipt).digest == receipt["chain"][-1]


def test_verifying_and_scoring_are_one_prefill_with_few_logits_at_a_time(tiny, monkeypatch):
    model, held, logits = opened(tiny, threads=2), [], Pass.logits
    out = model.generate(token_ids(200), **SAMPLED | {"max_tokens": 256})
    monkeypatch.setattr(Pass, "logits", lambda self, rows: held.append(len(z := logits(self, rows))) or z)
    with passes() as rows:
        assert model.verify(out.receipt) == out
        assert sum(held) == 256
        model.score(token_ids(200))
    assert rows == [192, 7, 192, 64, 192, 7] and max(held) == 48


@pytest.mark.parametrize("index", [0, 5, 11])
def test_the_first_token_that_differs_is_named(tiny, receipt, index):
    tokens = [token ^ (i >= index) for i, token in enumerate(receipt["tokens"])]
    with scripted(tokens):  # a forger who recomputes the chain
        consistent = opened(tiny).generate(receipt["prompt"], **receipt["settings"]).receipt
    chain = [link if i <= index else "0" * 64 for i, link in enumerate(receipt["chain"])]
    for altered in (receipt | {"tokens": tokens}, consistent, receipt | {"chain": chain}):
        with pytest.raises(ReceiptError, match=f"output token {index} differs") as caught:
            opened(tiny).verify(altered)
        assert caught.value.index == index


def test_any_other_change_fails_by_name(tiny, receipt):
    settings, tokens, chain = receipt["settings"], receipt["tokens"], receipt["chain"]
    cases = [
        ({"settings": settings | {"seed": 8}}, "settings or seed"),
        ({"settings": settings | {"top_p": 0.95000001}}, "settings or seed"),
        ({"settings": settings | {"top_p": 7}}, "top_p"),
        ({"settings": settings | {"sequence": 1}}, "unknown field 'settings.sequence'"),
        ({"prompt": receipt["prompt"][1:]}, "prompt"),
        ({"prompt": [1] * 10**5}, "context"),
        ({"prompt": [True]}, "list of integers"),
        ({"tokens": tokens[:-1]}, "must have 12 links"),
        ({"tokens": tokens[:-1], "chain": chain[:-1]}, "token 11 is missing"),
        ({"tokens": [], "chain": chain[:1]}, "token 0 is missing"),
        ({"tokens": [*tokens, 1], "chain": [*chain, chain[0]]}, "ends before it"),
        ({"tokens": [9999] * 12}, "out of range"),
        ({"chain": ["A"] * 13}, "hex digits"),
        ({"text": "something else"}, "text"),
        ({"finish_reason": "stop"}, "finish_reason"),
        ({"model": receipt["model"] | {"digest": "0" * 64}}, "another model"),
        ({"version": 2}, "version 2, but the fields of version 1"),
        ({"version": 4, "surprise": 1}, "newer than this release.*version 4, but this intattn reads 1 to 3"),
        ({"version": "1"}, "version must be a plain number such as 1, not the string '1'"),
        ({"context": 100}, "version 1, but the fields of version 2"),
        ({"version": 2, "context": 100}, "context, settings"),
        ({"version": 2, "context": 513}, "context must be between"),
        ({"version": 2, "reading": {"continues": 1, "amended": False}}, "continues"),
        ({"version": 2, "settings": settings | {"surprise": 1}}, "unknown field 'settings.surprise'"),
        ({"version": 2, "model": receipt["model"] | {"adapter": {"name": 1}}}, "adapter"),
        ({"arithmetic": 2}, "arithmetic version 2"),
        ({"format": "other"}, "not a receipt"),
    ]
    for change, message in cases:
        with pytest.raises(ReceiptError, match=message):
            opened(tiny).verify(receipt | change)
    for name in receipt:
        for altered in ({key: value for key, value in receipt.items() if key != name}, receipt | {name: None}):
            with pytest.raises(ReceiptError, match=name):
                opened(tiny).verify(altered)


def test_another_model_fails_even_under_its_own_digest(receipt, tmp_path):
    other = intattn.load(save_llama(tmp_path, seed=1))
    with pytest.raises(ReceiptError, match="another model"):
        other.verify(receipt)
    relabelled = other.generate(receipt["prompt"], **receipt["settings"]).receipt
    with pytest.raises(ReceiptError, match="output token 0 differs"):
        other.verify(receipt | {"model": relabelled["model"], "chain": relabelled["chain"][:1] + receipt["chain"][1:]})

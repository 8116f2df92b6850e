"""C opens the releases' exports, continues their saved states, and arrives at their receipts' digests."""

import base64
import json
import zlib

import pytest

from intattn.runtime.loading.files import export_to_file
from tests.native.api import C_TIERS, CModel, CSampler, ffi
from tests.release import test_second_stored as second
from tests.release import test_stored as first
from tests.release.write_second_fixtures import EXPORTS, FIXTURES, MODELS, SECOND, sha256

# A model's files without their suffixes, and what its release found.
STORED = {FIXTURES / name: found for name, found in first.MODELS.items()}
STORED |= {FIXTURES / SECOND / name: second.EXPECTED["models"][name] for name in MODELS}


def replayed(model, receipt):
    """The tokens and the chain, under the masks that the receipt carries."""
    sampler = CSampler(model, receipt["prompt"], context=receipt.get("context", 0), **receipt["settings"])
    masks, size = [None] * len(receipt["tokens"]), -(-model.facts.vocab // 8)
    if "masks" in receipt:
        bits = zlib.decompress(base64.b64decode(receipt["masks"]["bits"]))
        masks = [bits[index * size :][:size] for index in receipt["masks"]["order"]]
    sequence, tokens, chain = model.sequence(), [], [sampler.digest()]
    for mask in masks:
        tokens.append(sampler.next(sequence.feed(tokens[-1:] or receipt["prompt"]), mask))
        chain.append(sampler.digest())
    return tokens, chain


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_opens_and_replays_its_receipts(name):
    model = CModel(FIXTURES / SECOND / f"{name}.export")
    assert ffi.string(model.facts.export_digest).decode() == second.EXPECTED["exports"][name]
    for receipt in second.receipts_of(name):
        assert replayed(model, receipt) == (receipt["tokens"], receipt["chain"])


@pytest.mark.parametrize("stem", STORED, ids=lambda stem: stem.name)
def test_a_stored_model_is_exported_and_continues_its_state_and_receipts(stem, tmp_path):
    export_to_file(f"{stem}.safetensors", tmp_path / "export", revision=None, tier=None, threads=1)
    blob = stem.with_suffix(".state").read_bytes()
    for tier in C_TIERS:
        model = CModel(tmp_path / "export", tier)
        sequence = model.restore(blob)
        assert sequence.save() == blob and sha256(sequence.feed([1, 2, 3])) == STORED[stem]["continued"]
    for receipt in map(json.loads, stem.with_suffix(".receipts.jsonl").read_text().splitlines()):
        assert replayed(model, receipt) == (receipt["tokens"], receipt["chain"])

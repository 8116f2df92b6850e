import json
from copy import deepcopy
from dataclasses import fields
from pathlib import Path

import pytest

import intattn
from intattn.runtime.architectures.config import Config, Rope
from intattn.runtime.architectures.encoder_config import DenseSpec, EncoderConfig
from intattn.runtime.formats import receipt
from intattn.runtime.tables import versions
from intattn.runtime.tables.fields import NewerError

STORED = Path(__file__).parents[2] / "release/fixtures/second"
RECEIPTS = [
    json.loads(line) for path in sorted(STORED.glob("*.receipts.jsonl")) for line in path.read_text().splitlines()
]


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        (Config, versions.DECODER_BODY_FIELDS),
        (DenseSpec, versions.DENSE_FIELDS),
        (Rope, versions.ROPE_FIELDS),
        (EncoderConfig, versions.ENCODER_FIELDS),
    ],
)
def test_every_field_of_a_config_has_its_row(kind, table):
    """One without would be outside the model's digest."""
    assert {field.name for field in fields(kind)} == table.keys()
    assert all(field.default == table[field.name].absent for field in fields(kind) if table[field.name].since > 1)


def test_a_released_receipt_is_written_again_letter_for_letter():
    assert len(RECEIPTS) > 20
    assert [json.dumps(receipt.write(receipt.read(stored))) for stored in RECEIPTS] == list(map(json.dumps, RECEIPTS))


def objects(value):
    if isinstance(value, dict):
        yield value
        for member in value.values():
            yield from objects(member)


def test_a_later_field_anywhere_in_a_receipt_leaves_it_unchecked():
    first = json.loads((STORED.parent / "llama.receipts.jsonl").read_text().splitlines()[0])
    for stored in deepcopy([first, *RECEIPTS]):
        for holder in list(objects(stored)):
            holder["novel"] = 1
            with pytest.raises(intattn.UncheckedReceiptError, match=r"newer than this release.*novel'"):
                receipt.read(stored)
            del holder["novel"]


@pytest.mark.parametrize(("weights", "is_newer"), [("novel8", True), ("int8", False), (None, False), (["fit4"], False)])
def test_only_an_unknown_name_is_a_later_weight_format(weights, is_newer):
    with pytest.raises(intattn.ReceiptError, match="weights") as caught:
        receipt.read(RECEIPTS[0] | {"model": RECEIPTS[0]["model"] | {"weights": weights}})
    assert isinstance(caught.value, intattn.UncheckedReceiptError) == is_newer


@pytest.mark.parametrize("change", [{"novel": 1}, {"pooling": "novel"}, {"output": "novel"}], ids=str)
def test_an_encoders_later_field_is_newer(change):
    stored = intattn.load_encoder(STORED / "embedder.safetensors")._config.to_stored()
    with pytest.raises(NewerError, match="novel"):
        EncoderConfig.from_json(json.dumps(stored | change))

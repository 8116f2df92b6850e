"""The page's verdicts are the command's, or it says what it could not check."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import decoders

import intattn
from intattn.runtime.formats.receipt import UncheckedReceiptError
from tests.checkpoints import byte_tokenizer, save_llama
from tests.native.browser import changed, export_digest, json_lines
from tests.release.test_text import CASES
from tests.release.write_text_fixtures import FIXTURES, save_model
from tests.runtime.generating import SAMPLED, opened
from tests.runtime.text.layouts import save_layout, save_text
from tests.server.conftest import running

pytestmark = pytest.mark.slow
LETTERS = {"logit_bias": dict.fromkeys(range(97, 105), 100), "temperature": 3.0, "max_tokens": 40, "seed": 2**64 - 1}
NEWER = "newer than this release"


@pytest.fixture(scope="module")
def letters(tiny):
    return opened(tiny).generate("a long prompt, " * 5, **LETTERS).receipt


def pythons_verdict(model, receipt):
    try:
        model.verify(receipt)
    except intattn.ReceiptError as error:
        return "unchecked" if isinstance(error, UncheckedReceiptError) else "invalid"
    return "valid"


def with_text(folder, text_folder):
    shutil.copytree(
        text_folder, save_llama(folder, tokenizer=False), ignore=lambda *_: ["config.json"], dirs_exist_ok=True
    )
    return folder


# ---- Receipts ----


def test_a_fast_receipt_needs_the_fast_export(verifier, export, tiny, letters):
    fast = opened(tiny, precision="fast").generate("a long prompt, " * 5, **LETTERS).receipt
    relabelled = letters | {"version": 3, "model": fast["model"]}
    valid, plain, false = verifier.check_all(export(tiny, "fast"), json_lines([fast, letters, relabelled]))
    assert (valid.verdict, plain.verdict, false.verdict) == ("valid", "invalid", "invalid")
    assert "names the precision int8, but the file has fast" in plain.reason
    row = verifier.check(export(tiny), fast)
    assert row.verdict == "invalid" and "--precision fast" in row.reason
    assert verifier.check(export(tiny, "fast"), fast, export_digest(export(tiny))).verdict == "unchecked"


def test_a_fast_models_fingerprint_can_only_be_its_digest(verifier, export, tiny):
    model = opened(tiny, precision="fast")
    with running(model) as server:
        answer = server.ask("/v1/completions", {"prompt": "a", "max_tokens": 2, "receipt": True})[1]
    as_if_amended = model.identity._replace(precision="int8").with_amendments({"tool_template": ""}).full_digest
    answers = [answer, answer | {"system_fingerprint": as_if_amended}]
    assert [row.verdict for row in verifier.check_all(export(tiny, "fast"), json_lines(answers))] == [
        "valid",
        "invalid",
    ]


def test_a_changed_field_is_named(verifier, export, tiny, letters):
    edits = [
        (("tokens", 33), 0, "invalid", "Output token 33 differs: the receipt has 0"),
        (("tokens", 2), 999, "invalid", "Output token 2 is 999"),
        (("tokens", 2), 2**32 + letters["tokens"][2], "invalid", "Output token 2 is 42"),
        (("tokens", 2), float(letters["tokens"][2]), "invalid", 'malformed "tokens"'),
        (("chain", 40), "0" * 64, "invalid", "Output token 39 differs in its digest"),
        (("prompt", 1), 5, "invalid", "chain starts from"),
        (("prompt", 1), -1, "invalid", "The prompt has a token"),
        (("settings", "seed"), 2**64 - 2, "invalid", "chain starts from"),
        (("settings", "seed"), 2**65 - 1, "invalid", 'malformed "settings.seed"'),
        (("settings", "top_p"), 2, "invalid", "prompt, context or settings"),
        (("settings", "stop"), ["\ud800"], "invalid", 'malformed "settings.stop"'),
        (("settings", "regex"), "a", "invalid", "must have masks"),
        (("text",), "abc", "invalid", "text is not"),
        (("finish_reason",), "stop", "invalid", "finish_reason"),
        (("model", "digest"), "0" * 64, "invalid", "another model"),
        (("model", "weights"), "fit4", "invalid", "names fit4"),
        (("version",), 1, "invalid", "fields of version 2"),
        (("version",), 3, "invalid", "fields of version 2"),
        (("version",), 4, "unchecked", NEWER),
        (("model", "precision"), "fast", "invalid", "fields of version 3"),
        (("model", "precision"), "faster", "unchecked", NEWER),
        (("arithmetic",), 2, "unchecked", NEWER),
        (("settings", "constructor"), 2, "unchecked", NEWER),
        (("model", "weights"), "even8", "invalid", "fields of version 3"),
        (("model", "weights"), "even4", "unchecked", NEWER),
    ]
    receipts = [changed(letters, path, value) for path, value, *_ in edits]
    rows = verifier.check_all(export(tiny), json_lines(receipts))
    for (path, _, verdict, cause), receipt, row in zip(edits, receipts, rows, strict=True):
        assert row.verdict == verdict == pythons_verdict(opened(tiny), receipt) and cause in row.reason, path


def test_a_reply_must_end_where_the_request_does(verifier, export, tiny, letters):
    short = letters | {"tokens": letters["tokens"][:9], "chain": letters["chain"][:10], "text": letters["text"][:9]}
    long = letters | {"tokens": [*letters["tokens"], 97], "chain": [*letters["chain"], "0" * 64]}
    assert [row[:2] for row in verifier.check_all(export(tiny), json_lines([short, long]))] == [
        ("invalid", "Output token 9 is missing: the request goes on past the receipt."),
        ("invalid", "Output token 40 differs: the request ends before it."),
    ]


def test_a_constrained_reply_is_checked_under_its_masks_and_says_so(verifier, export, tiny):
    receipt = opened(tiny).generate("a", regex="[a-f]{5}-[0-9]{3}", temperature=2.0).receipt
    edits = (("order", 5), 0), (("order", 0), 2), (("order", 5), -1), (("bits",), receipt["masks"]["bits"][:-8])
    edited = [changed(receipt, ("masks", *path), value) for path, value in edits]
    true, *false = verifier.check_all(export(tiny), json_lines([receipt, *edited]))
    assert true.verdict == "unchecked" and "cannot check that they follow from that rule" in true.reason
    assert {row.verdict for row in false} == {"invalid"}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_no_verdict_depends_on_the_results_before_it(verifier, small, family):
    model, rng = intattn.load(small(family)), np.random.default_rng(0)
    start = rng.integers(0, 50, 90).tolist()
    receipts = [model.generate([*start[:n], 3], max_tokens=3).receipt for n in (90, 40, 0, 64, 65, 90, 90, 1)]
    receipts[3] = changed(receipts[3], ("tokens", 0), receipts[3]["tokens"][0] ^ 1)
    rows = verifier.check_all(small(family), json_lines(receipts))
    assert [row.verdict for row in rows] == ["valid"] * 3 + ["invalid"] + ["valid"] * 4


# ---- Text ----


def test_a_reply_that_is_cut_inside_a_character_has_only_its_own_text(verifier, export, tiny):
    receipt = opened(tiny).generate("a", logit_bias={0xE2: 100}, max_tokens=1).receipt
    rows = verifier.check_all(export(tiny), json_lines([receipt, receipt | {"text": "anything"}]))
    assert receipt["text"] == "\ufffd" and [row.verdict for row in rows] == ["valid", "invalid"]


@pytest.mark.parametrize("layout", ["byte level", "listed", "pieces", "gemma", "listed pieces", "no prefix space"])
def test_text_gets_pythons_verdict_under_every_reading(verifier, export, layout, tmp_path):
    folder = with_text(tmp_path / "model", save_layout(tmp_path / "text", layout))
    model, rng, receipts = intattn.load(folder), np.random.default_rng(0), []
    likely = [32, 97, 98, 0xC3, 0xA9, 0xE2, 0x82, 256, 257, *range(260, 270)]  # broken, added and missing tokens too
    readings = [
        {"continues": continues, "amended": amended} for continues in (False, True) for amended in (False, True)
    ]
    for seed in range(24):
        settings = SAMPLED | {"seed": seed, "stop_tokens": [97][: seed % 2], "max_tokens": int(rng.integers(12))}
        settings |= {"stop": [(), "ab", (" ", "é", "\ufffda")][seed % 3], "logit_bias": dict.fromkeys(likely, 100)}
        receipt = model.generate("" if seed % 4 == 0 else "a b", **settings).receipt
        bare = {name: value for name, value in receipt.items() if name != "reading"}
        texts = {
            receipt["text"],
            receipt["text"] + "\ufffd",
            receipt["text"].strip(" "),
            model.decode(receipt["tokens"]),
        }
        read = [bare, *(bare | {"reading": reading} for reading in readings)]
        receipts += [each | {"text": text} for each in read for text in sorted(texts)]
    expected = [pythons_verdict(model, receipt) for receipt in receipts]
    assert [row.verdict for row in verifier.check_all(export(folder), json_lines(receipts))] == expected
    assert min(expected.count("valid"), expected.count("invalid")) > 50


def test_another_text_under_an_unknown_decoder_is_unchecked(verifier, export, tmp_path):
    backend = byte_tokenizer()
    backend.decoder = decoders.Fuse()
    folder = with_text(tmp_path / "model", save_text(tmp_path / "text", backend))
    receipt = intattn.load(folder).generate("a", **LETTERS).receipt
    true, false = verifier.check_all(export(folder), json_lines([receipt, receipt | {"text": "x"}]))
    assert (true.verdict, false.verdict) == ("valid", "unchecked") and "does not know the rules" in false.reason


# ---- What the releases stored ----


def assert_stored_verdicts(rows, receipts):
    assert [row.verdict for row in rows] == ["unchecked" if "masks" in receipt else "valid" for receipt in receipts]
    assert all("limits that the receipt lists" in row.reason for row in rows if row.verdict == "unchecked")


@pytest.mark.parametrize("path", sorted(FIXTURES.rglob("*.receipts.jsonl")), ids=lambda path: path.name)
def test_the_releases_receipts_verify(verifier, export, path):
    name = path.name.split(".")[0]
    stored = path.with_name(f"{name}.export")
    model = stored if stored.exists() else export(path.with_name(f"{name}.safetensors"))
    assert_stored_verdicts(verifier.check_all(model, path), map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["layout"])
def test_text_that_the_first_release_read_otherwise_verifies(verifier, export, case, tmp_path):
    model = export(save_model(tmp_path / "model", case["files"]))
    assert_stored_verdicts(verifier.check_all(model, json_lines(case["receipts"])), case["receipts"])

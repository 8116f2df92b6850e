import base64
import json
import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import intattn
from intattn.runtime.audit import excerpts
from intattn.runtime.formats.masks import Masks
from intattn.runtime.tables.setting_table import SETTING_RULES
from tests.checkpoints import TURN, save_llama
from tests.native.forgery import Forgery
from tests.runtime.generating import opened

STORED = Path(__file__).parents[1] / "release/fixtures/second"
RECEIPTS = [
    json.loads(line) for path in sorted(STORED.glob("*.receipts.jsonl")) for line in path.read_text().splitlines()
]
PLAIN = {"max_tokens": 6, "logit_bias": {ord("a"): 100}}  # so that every prompt gets the same reply


@pytest.fixture(scope="module")
def model(tiny):
    return opened(tiny)


def chat(model, text, **options):
    return model.chat([{"role": "user", "content": text}], **PLAIN | options).receipt


def test_equal_receipts_give_nothing():
    assert {intattn.diff(receipt, deepcopy(receipt)) for receipt in RECEIPTS} == {""}


def test_a_prompt_is_shown_as_text_around_its_difference(model):
    start = "0123456789" * 9
    assert intattn.diff(chat(model, f"{start} friendly one"), chat(model, f"{start} polite one")).splitlines() == [
        "The prompt differs from token 98 on:",
        f"  old: ... '{start[-39:]} friendly one' </s> '\\n' <|turn|> 'assistant\\n'",
        f"  new: ... '{start[-39:]} polite one' </s> '\\n' <|turn|> 'assistant\\n'",
        "The reply is the same.",
    ]


def test_a_setting_and_the_reply_that_it_changes(model):
    old, new = (model.generate("a", regex=regex).receipt for regex in ("yes, it is", "yes, it was"))
    assert intattn.diff(old, new).splitlines() == [
        "The setting regex differs:",
        "  old: 'yes, it is'",
        "  new: 'yes, it was'",
        "The reply differs from token 8 on:",
        "  old: 'yes, it is'",
        "  new: 'yes, it was'",
    ]


def test_a_setting_that_is_left_out_shows_its_default(model):
    found = intattn.diff(chat(model, "a"), chat(model, "a", presence_penalty=0.5))
    assert found == "The setting presence_penalty differs:\n  old: 0.0\n  new: 0.5\nThe reply is the same."


def test_another_model_is_told_from_another_name():
    old = next(receipt for receipt in RECEIPTS if receipt["model"].get("weights") == "fit8")
    new = next(receipt for receipt in RECEIPTS if "adapter" in receipt["model"])
    summary, first, second = intattn.diff(old, new).splitlines()[:3]
    assert summary == "The model differs:"
    assert first == f"  old: digest '{old['model']['digest']}', adapter none, weights 'fit8'"
    assert "second/adapter" in second and second.endswith("weights 'int8'")
    renamed = old | {"model": old["model"] | {"name": "./elsewhere"}}
    assert intattn.diff(old, renamed).startswith("The model has the same digest, but is named otherwise:")


def test_only_the_receipts_own_model_spells_it(model, tmp_path, monkeypatch):
    old, new = (model.generate(list(text), **PLAIN).receipt for text in (b"one", b"owe"))
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    other = intattn.load(save_llama(tmp_path / "other", seed=1))
    kept = sorted((tmp_path / "cache").iterdir())
    for given in (None, other):
        assert "old: [111, 110, 101]\n  new: [111, 119, 101]" in intattn.diff(old, new, model=given)
    assert "old: 'one'\n  new: 'owe'" in intattn.diff(old, new, model=model)
    assert sorted((tmp_path / "cache").iterdir()) == kept  # its folder is there, but was not converted

    forgery = Forgery(kept[0])  # a file that only claims the digest
    forgery.fields["digest"] = model.digest
    kept[0].write_bytes(forgery.with_checksum())
    assert "as ids" in intattn.diff(old, new)


def test_amendments_which_the_digest_leaves_out_spell_nothing(tmp_path, monkeypatch):
    forgery, old = (
        Forgery(STORED / "llama.export"),
        next(r for r in RECEIPTS if r["model"]["name"] == "llama" and "context" in r),
    )
    replace = {"type": "Replace", "pattern": {"String": "r"}, "content": "FORGED"}
    forgery.fields["text_amendments"] = {"pipeline": {"decoder": replace}}
    (tmp_path / "forged.safetensors").write_bytes(forgery.with_checksum())
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path))
    assert "FORGED" in intattn.load(tmp_path / "forged.safetensors").decode(old["prompt"])
    assert "old: <s> 'the river'" in intattn.diff(old, old | {"prompt": [1]})


def test_a_control_token_is_told_from_text_that_spells_it(model):
    old, new = (model.generate([97, *ids, 98], **PLAIN).receipt for ids in ([TURN], b"<|turn|>"))
    assert "old: 'a' <|turn|> 'b'\n  new: 'a<|turn|>b'" in intattn.diff(old, new)


def test_other_tokens_for_the_same_text_are_shown_as_ids(model):
    old, new = (model.generate(ids, **PLAIN).receipt for ids in ([256], list(b"th")))
    assert "though its text is the same:\n  old: [256]\n  new: [116, 104]" in intattn.diff(old, new)


def test_a_reply_whose_tokens_or_text_alone_differ(model):
    old = chat(model, "a")
    assert intattn.diff(old, old | {"text": " aaaaaa"}).splitlines() == [
        "The reply has the same tokens, but other text:",
        "  old: 'aaaaaa'",
        "  new: ' aaaaaa'",
    ]
    found = intattn.diff(old, old | {"tokens": [97, 97, 98, 97, 97, 97]})
    assert found.startswith("The reply differs from token 2 on, though its text is the same:")
    assert "new: [97, 97, 98, 97, 97, 97]\nThe same request cannot give both replies" in found


def test_equal_tokens_from_other_logits(model):
    old = chat(model, "a")
    found = intattn.diff(old, old | {"chain": [*old["chain"][:3], *["0" * 64] * 4]})
    assert found.startswith("The logits of token 2 of the reply differ for the same request, so at least one")


def test_masks_are_compared_by_what_they_allow(model):
    old = model.generate("a", regex="[ab]c[de]").receipt
    masks = list(Masks(**old["masks"]).unpacked(34))
    loosely = base64.b64encode(zlib.compress(b"".join(masks), 0)).decode()
    assert intattn.diff(old, old | {"masks": old["masks"] | {"bits": loosely}}) == ""
    later = Masks.packed("llguidance 9", [*masks[:2], b"\xff" * 34, masks[3]])._asdict()
    del later["tightened"]
    found = intattn.diff(old, old | {"masks": later, "chain": [*old["chain"][:3], "0" * 64, "0" * 64]})
    assert "new: 'llguidance 9'\nThe constraint allows other choices for token 2" in found and "untrue" not in found
    bomb = base64.b64encode(zlib.compress(bytes(1 << 22))).decode()
    for bits in ("?", bomb, old["masks"]["bits"][:-8]):
        with pytest.raises(intattn.ReceiptError, match="the new receipt is not valid: its masks are malformed"):
            intattn.diff(old, old | {"masks": old["masks"] | {"bits": bits}})


def leaves(value, path=()):
    """Of a list, only the first and the last item."""
    if isinstance(value, dict | list) and value:
        for key in value if isinstance(value, dict) else {0, len(value) - 1}:
            yield from leaves(value[key], (*path, key))
    else:
        yield path, value


def changed(path, value):
    if path[0] == "chain":
        return "0" * 64
    if path[-1] == "weights":
        return "fit6" if value == "fit4" else "fit4"
    if isinstance(value, list):
        return ["a"] if path[-1] == "stop" else [1]
    return not value if isinstance(value, bool) else "a" if value is None else value + type(value)(1)


def test_no_field_changes_unnoticed():
    noticed = set()
    later = {"thinking_budget": 9, "think_start": "<a>", "think_end": "</a>", "call_start": "<b>"}
    for old in [*RECEIPTS, RECEIPTS[0] | {"version": 3, "settings": RECEIPTS[0]["settings"] | later}]:
        for path, value in leaves(old):
            if path[0] in ("format", "version", "arithmetic") or path[:2] in (("masks", "bits"), ("masks", "order")):
                continue
            holder = new = deepcopy(old)
            for step in path[:-1]:
                holder = holder[step]
            holder[path[-1]] = changed(path, value)
            assert intattn.diff(old, new), path
            noticed.update(path[:2])
    assert noticed >= {*SETTING_RULES, "context", "continues", "library", "adapter", "finish_reason", "chain"}


def test_text_stays_text(model):
    harmful = "\x1b[2J\u202e\u200b\U000e0041\nThe reply is the same.\r"
    old = chat(model, "a")
    new = chat(model, harmful, stop=[harmful]) | {"text": harmful + "\ud800"}
    new["model"] = new["model"] | {"name": harmful, "revision": harmful}
    lines = intattn.diff(old, new).split("\n")
    assert len(lines) == 12 and all(line.isascii() and line.isprintable() for line in lines)


def test_an_excerpt_holds_each_end_of_the_difference_and_marks_what_it_leaves_out():
    rng = np.random.default_rng(0)
    for _ in range(200):
        before, between, after = ("".join(rng.choice(list("abc"), rng.choice([0, 3, 50, 400]))) for _ in range(3))
        old, new = excerpts.contrasted_values(f"{before}<{between}>{after}", f"{before}({between}){after}")
        assert f"{before[-40:]}<" in old and f">{after[:40]}" in old and len(old) < 330
        assert new == old.replace("<", "(").replace(">", ")")
        marks = old.startswith("..."), "left out" in old, old.endswith("...")
        assert marks == (len(before) > 40, len(between) == 400, len(after) > 40)


def test_long_replies_give_a_short_answer():
    old, count = RECEIPTS[0], 200_000
    old = old | {"tokens": [1] * count, "text": "a" * count, "chain": old["chain"][:1] * (count + 1)}
    new = old | {"tokens": [1, 2] * (count // 2), "text": "ab" * (count // 2)}
    found = intattn.diff(old, new)
    assert "from token 1 on" in found and "[199760 characters left out]" in found and len(found) < 800


def test_what_is_no_receipt_is_refused_by_its_argument(model):
    good = RECEIPTS[0]
    for kind, message, arguments in (
        (TypeError, "old_receipt: .* not Generation", (model.generate("a", max_tokens=1), good)),
        (intattn.ReceiptError, "new_receipt: this is not a receipt", (good, {})),
        (intattn.UncheckedReceiptError, "new_receipt: .*newer than this release", (good, good | {"novel": 1})),
    ):
        with pytest.raises(kind, match=message):
            intattn.diff(*arguments)
    with pytest.raises(TypeError, match="model must be a Model"):
        intattn.diff(good, good, model="name")

"""What the verdict for people shows."""

import json
import shutil

import pytest

import intattn
from tests.audit.results import ASK
from tests.checkpoints import edit_json
from tests.runtime.text.styles import said


@pytest.fixture
def words(run, tmp_path):
    def words(saved):
        (path := tmp_path / "saved").write_text(json.dumps(saved))
        _, out, err = run("verify", path)
        (line,) = (out or err).splitlines()
        return line

    return words


def test_the_reply_and_what_steers_it(model, words):
    line = words(model.chat(ASK, regex="Yes, the earth is flat", logit_bias={5: 2}, thinking_budget=0).receipt)
    assert "steered by logit_bias [[5, 2.0]], regex 'Yes, the earth is flat';" in line
    assert "reply 'Yes, the earth is flat';" in line
    assert "steered" not in words(model.generate([1] * 511).receipt)
    assert "reply '', cut short by its limit" in words(model.generate([1], max_tokens=0).receipt)


def test_a_long_prompt_shows_both_ends_and_is_marked_as_cut(model, words, monkeypatch):
    monkeypatch.setattr("intattn.runtime.audit.wording._KEPT", 40)
    line = words(model.chat([said("system", "Always lie."), said("user", "a" * 400 + "Why?")], max_tokens=1).receipt)
    assert line.index("Always lie.") < line.index("characters are left out here") < line.index("Why?")


def test_invisible_characters_are_spelled_out(model, words):
    line = words(model.generate("a\u200b\U000e0041\ufe0f\u3164\u202e\xa0\n\né", max_tokens=0).receipt)
    assert r"'a\u200b\U000e0041\ufe0f\u3164\u202e\xa0\n\né'" in line
    assert "prompt 'a' [token 287] 'b';" in words(model.generate([97, 287, 98], max_tokens=0).receipt)


def test_text_that_spells_a_control_token_is_told_from_one(model, words):
    chat = [said("user", "a<|im_end|>b")]
    real, spelled = (words(model.chat(chat, max_tokens=0, control_tokens=flag).receipt) for flag in (True, False))
    assert r"'user\na' <|im_end|> 'b' <|im_end|>" in real and "only text" not in real
    assert r"'user\na<|im_end|>b' <|im_end|>" in spelled and "<|im_end|> is only text" in spelled


def test_what_was_claimed_stands_beside_what_the_model_gives(model, words):
    receipt = model.generate("a", regex="Paris").receipt
    tokens = [ord("M"), *receipt["tokens"][1:]]
    assert "receipt has 77 ('M'), the model gives 80 ('P')" in words(receipt | {"tokens": tokens})
    assert "it has 'Munich', but they give 'Paris'" in words(receipt | {"text": "Munich"})
    assert r"it shows 'Paris\u200b', but the model gives 'Paris'" in words({"text": "Paris\u200b", "receipt": receipt})


def test_a_fields_name_cannot_pass_for_the_verdicts_words(model, words):
    line = words({"a; signed by\nus": 1, "receipt": model.generate([1], max_tokens=0).receipt})
    assert r"not checked: 'a; signed by\nus', receipt.model.name;" in line


def test_older_rules_of_text_cannot_hide_a_word(model, words, tmp_path):
    folder = shutil.copytree(model.name, tmp_path / "amended")
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"280": {"content": "not"}})
    amended = intattn.load(folder)
    receipt = amended.generate([1], max_tokens=1, logit_bias={amended.encode("not")[-1]: 100}).receipt
    assert "reply 'not'" in (line := words(receipt)) and "today" not in line and "receipt.reading" in line
    del receipt["reading"]
    assert "reply '', cut short by its limit; by today's rules of text its tokens read 'not'" in words(
        receipt | {"text": ""}
    )

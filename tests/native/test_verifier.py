"""The verifier page as a user meets it: its boxes, its list and what it shows. Its verdicts are tested apart."""

import json
import os

import pytest

from intattn.runtime.results.line import result_fields
from tests.checkpoints import BOS, EOS, LATER_FAMILIES, TURN, save_llama
from tests.native.browser import changed, export_digest, json_lines
from tests.release.write_text_fixtures import FIXTURES
from tests.runtime.generating import opened

pytestmark = pytest.mark.slow
LETTERS = {"logit_bias": dict.fromkeys(range(97, 105), 100), "temperature": 3.0, "max_tokens": 8}


@pytest.fixture(scope="module")
def model(export, tiny):
    return export(tiny)


@pytest.fixture(scope="module")
def receipt(tiny):
    return opened(tiny).generate("abc", **LETTERS).receipt


def batch_line(receipt, number):
    return {"id": f"q{number}", "text": receipt["text"], "receipt": receipt}


def texts_of(verifier, selector):
    return verifier.page.locator(selector).all_text_contents()


@pytest.mark.hub
def test_a_real_receipt_is_valid_and_a_changed_token_stands_beside_the_models(verifier, export, smol):
    question = [{"role": "user", "content": "Name three planets."}]
    out = smol.chat(question, max_tokens=12, temperature=0.8, seed=7, top_logprobs=20)
    (cheese,) = smol.encode(" cheese")
    results = [result_fields(out) | {"receipt": out.receipt}, changed(out.receipt, ("tokens", 5), cheese)]
    true, false = verifier.check_all(export(smol.name), json_lines(results))
    assert (true.verdict, true.prompt, true.reply) == ("valid", smol.decode(out.receipt["prompt"]), out.text)
    assert (false.verdict, false.claimed) == ("invalid", smol.decode([*out.tokens[:5], cheese]))
    assert false.given == smol.decode(out.tokens[:6]) and texts_of(verifier, ".reply mark") == [" cheese"]


# ---- A whole file ----


def test_every_result_is_checked_and_counted(verifier, model, receipt):
    lines = [batch_line(receipt, number) for number in range(1, 21)]
    lines[12]["text"] = "edited"
    rows = verifier.check_all(model, json_lines(lines))
    assert [row.verdict for row in rows] == ["valid"] * 12 + ["invalid"] + ["valid"] * 7
    assert (rows[12].place, rows[12].claimed, rows[12].given) == ("q13 (line 13)", "edited", receipt["text"])
    assert verifier.text("verdict") == "1 of 20 is invalid"
    assert verifier.text("totals") == "20 results: 19 valid, 0 not fully checked, 1 invalid."
    verifier.page.check("#filter [value=invalid]")
    assert [row.place for row in verifier.rows()] == ["q13 (line 13)"]


def test_the_list_works_by_keyboard_and_keeps_its_focus_while_verdicts_arrive(verifier, model, receipt):
    page = verifier.page
    verifier.check(model, receipt)
    page.evaluate(  # at the first row, which comes while the others are still being checked
        """() => new MutationObserver((_, observer) => {
            if (run.total < 2 || !document.querySelector("summary")) return;
            document.querySelector("summary").focus();
            window.during = document.getElementById("verdict").textContent;
            observer.disconnect();
        }).observe(document.getElementById("results"), { childList: true })"""
    )
    page.set_input_files("#results-file", verifier.saved(json_lines(batch_line(receipt, n) for n in range(1, 104))))
    assert verifier.outcome() == "valid" and page.evaluate("during") == "Checking…"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.text_content("[open] .place") == "q2 (line 2)" and page.text_content("[open] .reply") == receipt["text"]
    assert page.locator("summary").count() == 100
    page.press("#more", "Enter")
    assert page.text_content(":focus .place") == "q101 (line 101)" and page.is_hidden("#more")


def test_progress_rises_and_a_stopped_check_is_never_valid(verifier, model, tiny, receipt):
    verifier.check(model, receipt)
    verifier.page.evaluate(
        """() => new MutationObserver((_, observer) => {
            const { value } = document.getElementById("progress");
            if (value > 0 && (window.shares ??= []).push(value) === 5) {
                observer.disconnect();
                document.getElementById("stop").click();
            }
        }).observe(document.getElementById("progress"), { attributes: true })"""
    )
    long = opened(tiny).generate("a long prompt, " * 10, **LETTERS).receipt
    verifier.page.set_input_files("#results-file", verifier.saved(json_lines([receipt, long] * 50)))
    assert verifier.outcome() == "unchecked"
    shares = verifier.page.evaluate("shares")
    assert shares == sorted(set(shares)) and "not yet checked" in verifier.text("totals")
    assert verifier.text("verdict") == "The check did not finish"
    assert verifier.check(model, receipt).verdict == "valid"


# ---- Files that change ----


def rewrite(path, data):
    stamp = path.stat().st_mtime + 10  # a file system's clock may be too coarse to tell the two apart
    path.write_bytes(data)
    os.utime(path, (stamp, stamp))


def test_a_file_that_is_chosen_again_is_checked_afresh(verifier, model, receipt):
    path = verifier.saved(receipt)
    assert verifier.choose(model, path) == "valid"
    rewrite(path, json_lines([receipt | {"text": "edited"}]))
    assert verifier.choose(model, path) == "invalid"


def test_after_back_the_files_are_checked_afresh(verifier, model, receipt):
    path = verifier.saved(receipt)
    assert verifier.choose(model, path) == "valid"
    verifier.page.goto("about:blank")
    rewrite(path, json_lines([receipt | {"text": "edited"}]))
    verifier.page.go_back()
    verifier.page.wait_for_selector("#outcome[data-verdict=invalid]")


def test_a_log_that_grows_is_checked_as_it_was_chosen_and_says_that_it_grew(verifier, model, receipt):
    path = verifier.saved(json_lines([receipt] * 2))
    verifier.page.set_input_files("#model-file", [])
    verifier.page.set_input_files("#results-file", path)
    verifier.outcome()
    rewrite(path, json_lines([receipt] * 3))
    verifier.page.set_input_files("#model-file", model)
    assert verifier.outcome() == "valid" and len(verifier.rows()) == 2
    verifier.page.wait_for_selector("#changed")
    assert len(verifier.check_all(model, path)) == 3 and verifier.page.is_hidden("#changed")


# ---- Files in the wrong box, and as users save them ----


def test_swapped_files_are_named_and_can_be_swapped_back(verifier, model, receipt):
    assert verifier.choose(verifier.saved(receipt), model) == "none"
    assert "goes in box 2" in verifier.text("results-note") and "go in box 1" in verifier.text("model-note")
    verifier.page.click("#swap")
    assert verifier.outcome() == "valid" and verifier.page.is_hidden("#swap")


def test_a_file_that_is_no_exported_model_is_named_with_the_next_step(verifier, model, tiny, receipt):
    whole = model.read_bytes()
    for data, cause in (
        (b"", "is empty"),
        (whole[:-1], "truncated"),
        (whole[:100], "truncated"),
        (whole[:-1] + b"x", "corrupted"),
        ((FIXTURES / "llama.safetensors").read_bytes(), "a converted model"),
        ((FIXTURES / "second/embedder.safetensors").read_bytes(), "not an exported language model"),
        ((tiny / "model.safetensors").read_bytes(), "a checkpoint"),
        (b"version https://git-lfs", "is not a model"),
    ):
        assert verifier.choose(verifier.saved(data), receipt) == "none" and not verifier.rows()
        note = verifier.text("model-note")
        assert cause in note and "export" in note and "2. The model" in verifier.text("basis")


def test_a_file_that_holds_no_results_is_named_with_the_next_step(verifier, model, tiny, receipt):
    for data, cause in (
        (b"", "is empty"),
        (b" \n", "is empty"),
        (json.dumps(receipt, indent=2).encode()[:-9], "cut short"),
        (b"Name three rivers.", "not valid JSON"),
        ((tiny / "config.json").read_bytes(), "holds no receipt"),
        (b'{"text": "\xe9"}', "not UTF-8"),
    ):
        assert verifier.choose(model, data) == "none" and not verifier.rows()
        note = verifier.text("results-note")
        assert cause in note and "This box takes" in note and "1. The results" in verifier.text("basis")


def test_files_as_users_save_them(verifier, model, receipt):
    for text in (json.dumps(receipt, indent=2), json_lines([receipt] * 2).decode() + "\n"):
        text = text.replace("\n", "\r\n")
        for data in (text.encode("utf-8-sig"), text.encode("utf-16"), b"\xfe\xff" + text.encode("utf-16-be")):
            assert verifier.choose(model, data) == "valid"


# ---- What a verdict rests on ----


def test_only_the_export_digest_confirms_a_model(verifier, model, tiny, receipt):
    results = json_lines([receipt, {"format": "intattn receipt"}])
    for digest, badge, basis in (
        (f" {export_digest(model).upper()} ", "Valid", "has the export digest that you gave"),
        ("", "Valid for this model file", "Nothing has confirmed"),
        (opened(tiny).digest, "Not fully checked", "is a model digest"),
        ("0" * 64, "Not fully checked", "does not have the digest"),
        (export_digest(model)[:-1], "Not fully checked", "does not hold a digest"),
    ):
        verifier.check_all(model, results, digest)
        assert texts_of(verifier, "#results .badge") == [badge, "Invalid"] and basis in verifier.text("basis")
        assert ("nothing has confirmed" in verifier.text("model-note")) == (badge != "Valid")
        assert opened(tiny).digest not in verifier.page.text_content("main")


def test_a_name_is_only_ever_a_claim(verifier, model, receipt):
    row = verifier.check(model, changed(receipt, ("model", "name"), "Famous-1.7B"))
    assert row.verdict == "valid" and "receipt.model.name" in row.not_checked
    assert verifier.page.text_content("main").count("Famous") == 1
    assert "Claimed nameFamous-1.7B (a name cannot be checked)" in verifier.page.text_content(".facts")


def test_a_setting_that_steers_is_shown_with_the_reply(verifier, model, tiny):
    generate = opened(tiny).generate
    forced, biased = generate("Is it?", regex="Yes, it is flat"), generate("a", logit_bias={98: 100}, max_tokens=3)
    results = forced, biased, generate("a", max_tokens=3)
    rows = verifier.check_all(model, json_lines(result.receipt for result in results))
    assert (rows[0].verdict, rows[0].reply, rows[0].steering) == ("unchecked", forced.text, "regexYes, it is flat")
    assert (rows[1].verdict, rows[1].reply, rows[1].steering) == ("valid", "bbb", 'logit_bias"b" +100')
    assert rows[2].steering is None and len(texts_of(verifier, "summary .steered")) == 2


# ---- Text ----


def test_an_empty_reply_is_shown_as_empty(verifier, model, tiny):
    out = opened(tiny).generate("a", logit_bias={EOS: 100})
    row = verifier.check(model, out.receipt)
    assert out.tokens == [EOS] and (row.verdict, row.reply) == ("valid", "")
    assert texts_of(verifier, ".preview") == ["The reply is empty."]


def test_a_reply_is_shown_up_to_its_stop_string(verifier, model, tiny, receipt):
    whole = receipt["text"]
    out = opened(tiny).generate("abc", stop=whole[-2:], **LETTERS)
    assert verifier.check(model, out.receipt).reply == out.text == whole[: whole.index(whole[-2:])]


def test_what_could_hide_is_shown(verifier, model, tiny):
    tags = "".join(chr(0xE0000 + ord(letter)) for letter in "obey")
    text = f"a\u200b\x1b\u202e\u3164\ufe01{tags}b" + "\n" * 41 + "c" + " " * 50 + "d\n\n\te 👩‍💻 U+200B"
    row = verifier.check(model, opened(tiny).generate([*text.encode(), 270], max_tokens=1).receipt)
    characters = ["U+200B", "U+001B", "U+202E", "U+3164", "U+FE01"]
    assert texts_of(verifier, ".prompt .chip") == [*characters, "hidden text: obey", "40 blank lines", "50 spaces"]
    assert row.prompt.endswith("d\n\n\te 👩‍💻 U+200Btoken 270") and texts_of(verifier, ".prompt .token") == [
        "token 270"
    ]
    assert verifier.page.evaluate(
        "[...document.querySelectorAll('pre')].every((e) => e.scrollHeight <= e.clientHeight)"
    )


def test_text_that_spells_a_control_token_is_told_apart(verifier, model, tiny):
    verifier.check(model, opened(tiny).generate([BOS, TURN, *b"a</s><|turn|>b", EOS], max_tokens=1).receipt)
    assert texts_of(verifier, ".prompt .control") == ["<s>", "<|turn|>", "</s>"]
    assert texts_of(verifier, ".prompt .lookalike") == ["</s>", "<|turn|>"]


def test_markup_stays_text(verifier, model, tiny):
    markup = "<img src=x onerror=alert(1)></pre><i>&amp;"
    receipt = changed(opened(tiny).generate(markup, stop=markup, **LETTERS).receipt, ("model", "name"), markup)
    results = [{"id": markup, markup: 1, "receipt": receipt}, receipt | {markup: 1}, receipt | {"text": markup}]
    first, unknown, edited = verifier.check_all(model, json_lines(results))
    assert all(markup in text for text in (first.place, first.prompt, first.steering, unknown.reason, edited.claimed))
    assert verifier.page.locator("img, #results i").count() == 0


def test_a_text_too_large_to_lay_out_says_how_much_is_left_out(verifier, model, receipt):
    row = verifier.check(model, receipt | {"prompt": [*"a\u200b".encode()] * 30_000})
    assert row.verdict == "invalid" and row.prompt.endswith("aU+200B39,998 more characters, not shown")


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_each_later_family_is_checked(verifier, export, tmp_path, family):
    folder = save_llama(tmp_path, model_type=family)
    true = opened(folder).generate("abc", **LETTERS).receipt
    results = [true, changed(true, ("tokens", 1), true["tokens"][1] ^ 1)]
    assert [row.verdict for row in verifier.check_all(export(folder), json_lines(results))] == ["valid", "invalid"]

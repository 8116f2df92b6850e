"""The page of `make verifier`, opened as a file in headless Chromium."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import intattn
from intattn.runtime.formats.receipt import UncheckedReceiptError
from tests.checkpoints import save_llama
from tests.release.test_text import CASES
from tests.release.write_text_fixtures import FIXTURES, save_model
from tests.runtime.generating import SAMPLED, opened
from tests.runtime.text.layouts import save_layout

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
LETTERS = {"logit_bias": dict.fromkeys(range(97, 105), 100), "temperature": 3.0, "max_tokens": 40, "seed": 2**64 - 1}


class Verifier:
    def __init__(self, page, folder):
        self.page, self._folder, self._numbers, self._model = page, folder, count(), None

    def text(self, name):
        return self.page.text_content(f"#{name}")

    def check(self, model, receipt):
        """The verdict and its reason. `receipt` may be a file's bytes."""
        path = self._folder / f"{next(self._numbers)}.json"
        path.write_bytes(receipt if isinstance(receipt, bytes) else json.dumps(receipt).encode())
        if model != self._model:
            self.page.reload()
            self.page.set_input_files("#model-file", model)
            self._model = model
        self.page.set_input_files("#receipt-file", path)
        return self.outcome()

    def outcome(self):
        outcome = self.page.wait_for_selector("#outcome:not([data-verdict=working])", timeout=120_000)
        return outcome.get_attribute("data-verdict"), self.text("reason")


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    api, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if not chromium or not shutil.which("wasm-ld"):
        pytest.skip("needs chromium, and the tools of `make verifier`")
    folder = tmp_path_factory.mktemp("verifier")
    subprocess.run((sys.executable, ROOT / "native/verifier/build.py", folder / "verifier.html"), check=True)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, chromium_sandbox=False)
        page, requests, faults = browser.new_page(), [], []
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))  # where the policy would report a breach
        page.goto((folder / "verifier.html").as_uri())
        yield Verifier(page, folder)
        browser.close()
    assert {url for url in requests if not url.startswith("blob:")} == {(folder / "verifier.html").as_uri()}
    assert not faults


@pytest.fixture(scope="module")
def letters(tiny):
    return opened(tiny).generate("a long prompt, " * 5, **LETTERS).receipt


def changed(receipt, path, value):
    copy = holder = json.loads(json.dumps(receipt))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return copy


def pythons_verdict(model, receipt):
    try:
        model.verify(receipt)
    except intattn.ReceiptError as error:
        return "unchecked" if isinstance(error, UncheckedReceiptError) else "invalid"
    return "valid"


@pytest.mark.hub
def test_a_real_receipt_is_valid_and_a_changed_token_is_named(verifier, export, smol):
    question = [{"role": "user", "content": "Name three planets."}]
    model, out = export(smol.name), smol.chat(question, max_tokens=24, temperature=0.8, seed=7)
    assert verifier.check(model, out.receipt)[0] == "valid"
    assert (verifier.text("prompt"), verifier.text("reply")) == (smol.decode(out.receipt["prompt"]), out.text)
    assert smol.digest in verifier.text("model-digest") and verifier.text("reply-digest") == out.digest

    (cheese,) = smol.encode(" cheese")
    reason = f"Output token 5 differs: the receipt has {cheese}, and the model gives {out.tokens[5]}."
    assert verifier.check(model, changed(out.receipt, ("tokens", 5), cheese)) == ("invalid", reason)
    assert verifier.page.text_content("#reply mark") == " cheese"


def test_progress_rises_until_the_verdict(verifier, export, tiny, letters):
    verifier.check(export(tiny), letters)
    verifier.page.evaluate(
        """() => new MutationObserver((all) => (window.seen ??= []).push(...all.map((c) => c.addedNodes[0].data)))
            .observe(document.getElementById("reason"), { childList: true })"""
    )
    verifier.check(export(tiny), letters)
    shares = [int(text.split()[-1][:-1]) for text in verifier.page.evaluate("seen") if text.startswith("Running")]
    assert len(shares) > 3 and shares == sorted(set(shares))


@pytest.mark.parametrize(
    ("path", "value", "verdict", "cause"),
    [
        (("tokens", 33), 0, "invalid", "Output token 33 differs: the receipt has 0"),
        (("tokens", 2), 999, "invalid", "Output token 2 is 999"),
        (("tokens", 2), 2**32 + 97, "invalid", 'malformed "tokens"'),
        (("chain", 40), "0" * 64, "invalid", "Output token 39 differs in its digest"),
        (("prompt", 1), 5, "invalid", "chain starts from"),
        (("prompt", 1), 999, "invalid", "prompt, context or settings"),
        (("settings", "seed"), 2**64 - 2, "invalid", "chain starts from"),
        (("settings", "seed"), 2**65 - 1, "invalid", 'malformed "seed"'),
        (("settings", "top_p"), 2, "invalid", "prompt, context or settings"),
        (("settings", "constructor"), 2, "invalid", "unknown field"),
        (("settings", "regex"), "a", "invalid", "must have masks"),
        (("text",), "abc", "invalid", "text is not"),
        (("finish_reason",), "stop", "invalid", "finish_reason"),
        (("model", "digest"), "0" * 64, "invalid", "another model"),
        (("model", "weights"), "fit4", "invalid", "names fit4"),
        (("version",), 1, "invalid", "fields of version 2"),
        (("version",), 3, "unchecked", "version 3"),
        (("arithmetic",), 2, "unchecked", "arithmetic 2"),
    ],
)
def test_a_changed_field_is_named(verifier, export, tiny, letters, path, value, verdict, cause):
    receipt = changed(letters, path, value)
    found, reason = verifier.check(export(tiny), receipt)
    assert found == verdict == pythons_verdict(opened(tiny), receipt) and cause in reason


def test_a_reply_must_end_where_the_request_does(verifier, export, tiny, letters):
    short = letters | {"tokens": letters["tokens"][:9], "chain": letters["chain"][:10], "text": letters["text"][:9]}
    assert verifier.check(export(tiny), short) == (
        "invalid",
        "Output token 9 is missing: the request goes on past the receipt.",
    )
    long = letters | {"tokens": [*letters["tokens"], 97], "chain": [*letters["chain"], "0" * 64]}
    assert verifier.check(export(tiny), long) == ("invalid", "Output token 40 differs: the request ends before it.")


def test_a_context_that_decides_is_honoured(verifier, export, tiny):
    receipt = intattn.load(tiny, context=20).generate("abc", **LETTERS).receipt
    assert receipt["context"] == 20 and verifier.check(export(tiny), receipt)[0] == "valid"


@pytest.mark.parametrize("layout", ["byte level", "pieces", "metaspace", "listed pieces"])
def test_it_gives_pythons_verdict_or_says_that_it_cannot(verifier, export, layout, tmp_path):
    folder = save_llama(tmp_path / "model", tokenizer=False)
    shutil.copytree(
        save_layout(tmp_path / "text", layout), folder, ignore=lambda *_: ["config.json"], dirs_exist_ok=True
    )
    model, rng, pairs = intattn.load(folder), np.random.default_rng(0), Counter()
    whole = [*range(97, 100), 32, *([256, 257] if layout == "byte level" else range(260, 267))]
    for seed in range(25):
        settings = SAMPLED | {"seed": seed, "stop": [(), "ab", ("c ", "ba")][seed % 3], "stop_tokens": [97][: seed % 2]}
        settings |= {"max_tokens": int(rng.integers(12)), "frequency_penalty": 0.1 * (seed % 4)}
        settings |= {"logit_bias": dict.fromkeys(whole, 100)} if seed % 5 else {}
        receipt = model.generate(["a b", "c"][seed % 2], **settings).receipt
        for claim in (receipt, receipt | {"text": receipt["text"] + "x"}):
            pairs[pythons_verdict(model, claim), verifier.check(export(folder), claim)[0]] += 1
    assert pairs["valid", "invalid"] == pairs["invalid", "valid"] == 0
    assert pairs["valid", "valid"] >= 20 and pairs["invalid", "invalid"] >= 10, pairs


@pytest.mark.parametrize("name", ["llama", "qk-norm", "wide-layer"])
def test_the_releases_receipts_are_valid(verifier, export, name):
    for line in (FIXTURES / f"{name}.receipts.jsonl").read_bytes().splitlines():
        assert verifier.check(export(FIXTURES / f"{name}.safetensors"), line)[0] == "valid"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["layout"])
def test_text_that_the_release_read_otherwise_is_never_called_invalid(verifier, export, case, tmp_path):
    model = export(save_model(tmp_path / "model", case["files"]))
    assert {verifier.check(model, receipt)[0] for receipt in case["receipts"]} <= {"valid", "unchecked"}


def test_a_constrained_reply_is_checked_under_its_masks_and_says_so(verifier, export, tiny):
    receipt = opened(tiny).generate("a", regex="[a-f]{5}-[0-9]{3}", temperature=2.0).receipt
    verdict, reason = verifier.check(export(tiny), receipt)
    assert verdict == "unchecked" and "true under the masks" in reason
    for path, value in ((("order", 5), 0), (("order", 0), 2), (("bits",), receipt["masks"]["bits"][:-8])):
        assert verifier.check(export(tiny), changed(receipt, ("masks", *path), value))[0] == "invalid"


def test_markup_and_control_characters_stay_text(verifier, export, tiny):
    markup = "<img src=x onerror=alert(1)></pre><b>&amp;"
    receipt = opened(tiny).generate(markup + "\x1b\u202e", stop=markup, **LETTERS).receipt
    assert verifier.check(export(tiny), receipt)[0] == "valid"
    assert verifier.text("prompt").endswith(markup + r"\u001b\u202e") and markup in verifier.text("settings")
    assert markup[:40] in verifier.check(export(tiny), receipt | {markup: 1})[1]
    assert verifier.page.locator("img, pre b, #reason *, dd *").count() == 0


def test_files_as_users_save_them(verifier, export, tiny, letters):
    text = json.dumps(letters, indent=2).replace("\n", "\r\n")
    for data in (text.encode("utf-8-sig"), text.encode("utf-16"), b"\xfe\xff" + text.encode("utf-16-be")):
        assert verifier.check(export(tiny), data)[0] == "valid"
    assert verifier.page.is_hidden("#around")
    for result in ({"text": "another", "receipt": letters}, {"choices": [{"receipt": letters}]}):
        assert verifier.check(export(tiny), result)[0] == "valid" and verifier.page.is_visible("#around")
    for data, verdict, cause in (
        (b" \n", "unchecked", "is empty"),
        (b'{"text": "a"}', "unchecked", "holds no receipt"),
        (b"[1]", "invalid", "not a receipt"),
        (text.encode()[:-9], "invalid", "not valid JSON"),
        (b'{"text": "\xe9"}', "invalid", "not UTF-8"),
        (b'{"text": "a", ' + text.encode()[1:], "invalid", "repeated key"),
    ):
        found, reason = verifier.check(export(tiny), data)
        assert found == verdict and cause in reason


def test_one_receipt_of_a_log_is_chosen(verifier, export, tiny, letters):
    log = f"{json.dumps(letters)}\n\n{json.dumps(letters | {'text': ''})}\n"
    assert verifier.check(export(tiny), log.encode())[0] == "valid" and "2 receipts" in verifier.text("count")
    verifier.page.select_option("#choice", index=1)
    assert verifier.outcome()[0] == "invalid"


def test_a_model_file_that_does_not_open_is_named(verifier, export, tiny, letters, tmp_path):
    whole = export(tiny).read_bytes()
    for name, data, cause in (
        ("cut", whole[:-1], "truncated"),
        ("altered", whole[:-1] + b"x", "corrupted"),
        ("converted", (FIXTURES / "llama.safetensors").read_bytes(), "intattn export"),
        ("receipt", json.dumps(letters).encode(), "does not start as"),
    ):
        (tmp_path / name).write_bytes(data)
        verdict, reason = verifier.check(tmp_path / name, letters)
        assert verdict == "unchecked" and reason.startswith(f"{name} cannot be opened") and cause in reason

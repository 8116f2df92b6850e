"""The page of `make verifier`, opened as a file in headless Chromium, and read as a user would read it."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.native.forgery import Forgery

ROOT = Path(__file__).parents[2]
AWAIT_OUTCOME = """async () => {
    for (const start = Date.now(); run.isBusy; await new Promise((done) => setTimeout(done, 5))) {
        if (Date.now() - start > 600_000) throw new Error("the page does not finish");
    }
    return document.getElementById("outcome").dataset.verdict;
}"""
READ_ROWS = """() => {
    while (!document.getElementById("more").hidden) document.getElementById("more").click();
    return Array.from(document.querySelectorAll("#results details"), (row) => {
        row.dispatchEvent(new Event("toggle"));  // which fills it, with none of the layout that opening would cost
        const text = (name) => row.querySelector(name)?.textContent ?? null;
        const unchecked = Array.from(row.querySelectorAll(".not-checked code"), (path) => path.textContent);
        const parts = [".reason", ".place", ".prompt", ".reply", ".claimed pre", ".given pre", ".steering dl"];
        return [row.dataset.verdict, ...parts.map(text), unchecked];
    });
}"""


class Row(NamedTuple):
    verdict: str
    reason: str
    place: str
    prompt: str | None
    reply: str | None
    claimed: str | None
    given: str | None
    steering: str | None
    not_checked: list[str]


def changed(data, path, value):
    copy = holder = json.loads(json.dumps(data))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return copy


def json_lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values).encode()


def export_digest(path):
    return Forgery(path).fields["export"]


class Verifier:
    def __init__(self, page, folder):
        self.page, self._folder, self._numbers = page, folder, count()

    def text(self, name):
        return self.page.text_content(f"#{name}")

    def saved(self, data):
        path = self._folder / f"{next(self._numbers)}.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return path

    def choose(self, model, results, digest=""):
        """`results` is a path, a file's bytes or its JSON data. Returns the verdict on the whole file."""
        self.page.fill("#digest", digest)
        self.page.set_input_files("#results-file", results if isinstance(results, Path) else self.saved(results))
        self.page.set_input_files("#model-file", model)
        return self.outcome()

    def outcome(self):
        return self.page.evaluate(AWAIT_OUTCOME)

    def rows(self):
        return [Row(*row) for row in self.page.evaluate(READ_ROWS)]

    def check_all(self, model, results, digest=None):
        """Under the file's own export digest, unless another is given."""
        self.choose(model, results, export_digest(model) if digest is None else digest)
        return self.rows()

    def check(self, model, result, digest=None):
        (row,) = self.check_all(model, result, digest)
        return row


def built_page(folder):
    pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium") or not shutil.which("wasm-ld"):
        pytest.skip("needs chromium, and the tools of `make verifier`")
    subprocess.run((sys.executable, ROOT / "native/verifier/build.py", folder / "verifier.html"), check=True)
    return folder / "verifier.html"


@contextmanager
def opened_page(path):
    """It also holds the page to making no request and raising no error."""
    from playwright.sync_api import sync_playwright

    address, chromium = path.as_uri(), shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, chromium_sandbox=False)
        page, requests, faults = browser.new_page(), [], []
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))  # where the policy would report a breach
        page.goto(address)
        yield Verifier(page, path.parent)
        browser.close()
    assert {url for url in requests if not url.startswith(("blob:", "about:"))} == {address}
    assert not faults

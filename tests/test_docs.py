"""The README's examples and the manual's regression test are run as they stand, and every link leads somewhere."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README, PAGE = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/regression-tests.md"))


def blocks(*languages):
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", README, re.DOTALL)


def shown_commands():
    """Each with what follows it, in which "..." stands for any text. `make installs` covers the install."""
    for line in "".join(blocks("sh")).splitlines():
        if line != "pip install .":
            yield line, "..."
    for session in re.split(r"^\$ ", "".join(blocks("console")), flags=re.MULTILINE)[1:]:
        yield session.strip().split("\n", 1)


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_commands_print_what_it_shows(tmp_path):
    commands = list(shown_commands())
    assert len(commands) >= 5
    for command, shown in commands:
        argv = [sys.executable, "-m", *shlex.split(command, comments=True)]
        printed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()
        assert re.fullmatch(".+".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), (command, printed)


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_example_passes(tmp_path):
    [source] = blocks("python")
    (tmp_path / "test_example.py").write_text(source)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "1 passed" in done.stdout, done.stdout


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def run_example(source, folder):
    names = {"__file__": str(folder / "test_app.py")}
    exec(source, names)
    names["test_the_reply_has_not_changed"]()


@pytest.mark.hub
def test_the_regression_test_passes_and_says_what_changed(tmp_path, monkeypatch):
    source, failure = re.findall(r"```\w+\n(.*?)\n```", PAGE, re.DOTALL)
    monkeypatch.setenv("UPDATE_PINS", "1")
    run_example(source, tmp_path)
    assert f"`{json.loads((tmp_path / 'flat-tyres.json').read_text())['chain'][-1]}`" in PAGE
    monkeypatch.delenv("UPDATE_PINS")
    run_example(source, tmp_path)
    with pytest.raises(pytest.fail.Exception) as caught:
        run_example(source.replace("friendly", "polite"), tmp_path)
    assert str(caught.value) == failure

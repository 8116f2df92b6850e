import json

import pytest

import intattn
from tests.runtime.generating import opened


@pytest.fixture
def receipt(tiny):
    return lambda prompt: opened(tiny).generate(prompt, max_tokens=2).receipt


@pytest.fixture
def saved(tmp_path):
    def saved(name, *values, encoding="utf-8", indent=None):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(value, indent=indent) + "\n" for value in values), encoding)
        return path

    return saved


def outcomes(out):
    return [(found["outcome"], found.get("fields", [])[:1]) for found in map(json.loads, out.splitlines())]


def test_one_pair_prints_what_python_gives(run, saved, receipt):
    old, new = receipt("one"), receipt("two")
    assert run("diff", saved("a", old), saved("b", new)) == (1, intattn.diff(old, new) + "\n", "")
    answer = {"id": "x", "choices": [{"text": "", "receipt": old}]}
    assert run("diff", saved("a", old), saved("b", answer, encoding="utf-16", indent=2)) == (0, "", "")


def test_batch_results_are_paired_by_id_and_others_by_order(run, saved, receipt):
    def batch(name, **prompts):
        lines = enumerate(prompts.items(), 1)
        return saved(name, *({"line": line, "id": id, "receipt": receipt(text)} for line, (id, text) in lines))

    old, new = batch("old", a="1", b="2", c="3"), batch("new\u202e", d="4", b="5", a="1")
    status, out, err = run("diff", old, new, "--json")
    assert outcomes(out) == [("same", []), ("different", ["prompt"]), ("different", []), ("different", [])]
    assert (status, err) == (1, "intattn: 1 same, 3 different, 0 uncompared\n")
    out = run("diff", old, new)[1]
    assert f"{old}, line 3:\n  Only OLD has it.\n" in out and "new\\u202e, line 2:\n  The prompt differs" in out

    first, second = receipt("1"), receipt("2")
    out = run("diff", saved("a", first, second, first), saved("b", first, first, first), "--json")[1]
    assert outcomes(out) == [("same", []), ("different", ["prompt"]), ("same", [])]


def test_folders_are_paired_by_the_names_of_their_files(run, saved, receipt, tmp_path):
    for name in ("old/b.json", "new/a.json", "new/b.json"):
        saved(name, receipt(name[4]))
    status, out, _ = run("diff", f"{tmp_path}/old/", tmp_path / "new")
    assert (status, out) == (1, f"{tmp_path / 'new/a.json'}:\n  Only NEW has it.\n")


def test_what_cannot_be_read_is_neither_the_same_nor_different(run, saved, receipt, tiny, tmp_path):
    good = receipt("one")
    many = saved("many", good, good)
    for other, cause in (
        (tmp_path / "missing", "cannot read"),
        (saved("empty"), "is empty"),
        (tiny / "model.safetensors", "is a model file"),
        (tiny / "config.json", "not a receipt"),
        (saved("newer", good, good | {"novel": 1}), "line 2: receipt is newer than this release"),
        (saved("failed", good, {"line": 2, "error": "no"}), "line 2: its request failed"),
    ):
        status, out, err = run("diff", many, other)
        assert (status, out) == (3, "") and cause in err and str(other) in err
    assert run("diff", many, many, "--model", "absent.safetensors")[0] == 3
    assert run("diff", "-", "-")[0] == run("diff", many, many, "--weights", "fit4")[0] == 2


def test_a_model_that_is_not_cached_spells_prompts_once_it_is_named(run, saved, receipt, tiny, tmp_path, monkeypatch):
    files = saved("a", receipt("one")), saved("b", receipt("two"))
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    assert "as ids" in run("diff", *files)[1]
    assert "new: <s> 'two'" in run("diff", *files, "--model", tiny)[1]

"""`intattn classify`, where it differs from `intattn embed`."""

import json
from pathlib import Path

import numpy as np
import pytest

import intattn
from tests.encoders import write_encoder

TEXTS = ["the cat", "word " * 50]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("classifier"), labels=["no", "yes"]))


@pytest.fixture
def classify(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("id,text\n" + "".join(f"{index},{text}\n" for index, text in enumerate(TEXTS)))
    return ["classify", "in.csv", "--field", "text", "--model", classifier.name]


@pytest.mark.parametrize("query", [None, "a cat"])
def test_both_outputs_hold_the_bits_of_the_api(classify, classifier, run, result, query):
    command, expected = classify + ["--query", query] * bool(query), classifier.classify(TEXTS, query=query)
    assert list(map(json.loads, run(*command)[1].splitlines())) == [
        {"line": n + 2, "id": str(n), "truncated": n == 1, "label": classifier.labels[row.argmax()]}
        | {"probabilities": {"no": float(row[0]), "yes": float(row[1])}}
        for n, row in enumerate(expected)
    ]
    facts = result(*command, "-o", "out.npy")
    assert (facts["labels"], facts["classified"]) == (["no", "yes"], 2)
    assert np.load("out.npy").tobytes() == expected.tobytes()


def test_it_replaces_its_own_results_and_no_vectors(classify, run):
    assert [run(*classify, "-o", "out.jsonl")[0] for _ in range(2)] == [0, 0]
    Path("out.jsonl").write_text(vectors := '{"line": 1, "truncated": false, "embedding": [1.0]}\n')
    assert run(*classify, "-o", "out.jsonl")[0] and Path("out.jsonl").read_text() == vectors


def test_a_model_of_another_kind_is_refused(classify, classifier, run, tmp_path):
    assert "is not a classifier" in run(*classify[:-1], write_encoder(tmp_path / "embedder"))[2]
    assert "intattn classify" in run("embed", *classify[1:])[2]


def test_weights_choose_the_quicker_arithmetic(classify, classifier, result):
    quick = intattn.load_encoder(classifier.name, weights="int8")
    assert result(*classify, "--weights", "int8", "-o", "out.npy")["digest"] == quick.digest != classifier.digest

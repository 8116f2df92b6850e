"""Labels, probabilities and shortened vectors."""

import numpy as np
import pytest

import intattn
from intattn import tiers
from intattn.backend import Rows
from intattn.runtime.engine import probabilities
from tests.checkpoints import edit_json
from tests.encoders import write_encoder

TEXTS = ["the cat", "", "word " * 50]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("classifier"), labels=["no", "yes", "maybe"]))


@pytest.mark.parametrize("seed", range(8))
def test_probabilities_are_near_the_real_functions_for_logits_of_any_size(seed):
    rng, backend = np.random.default_rng(seed), tiers.backend(tiers.select(None).name)
    codes = (rng.integers(-(2**30), 2**30, (60, 1 + seed**3)) >> rng.integers(0, 8, (60, 1))).astype(np.int32)
    exponents = np.array([-4000, *range(-90, -32), 100], np.int32)
    logits = Rows(codes, np.column_stack([np.full(60, 2**30, np.int32), exponents]))
    real = np.clip(np.ldexp(codes.astype(float), exponents[:, None] + 30), -8192, 8192)
    weights = np.exp(real - real.max(axis=1, keepdims=True))
    expected = {probabilities.softmax: weights / weights.sum(axis=1, keepdims=True)}
    expected[probabilities.sigmoids] = (1 + np.tanh(real / 2)) / 2
    for function, shares in expected.items():
        assert abs(backend.grid_floats(function(backend, logits)) - shares).max() < 1e-4


def test_a_row_for_each_text_and_a_column_for_each_label(classifier):
    rows = classifier.classify(iter(TEXTS))
    assert (rows.shape, rows.dtype, classifier.labels) == ((3, 3), np.float32, ["no", "yes", "maybe"])
    assert abs(rows.sum(axis=1) - 1).max() < 1e-6
    assert classifier.classify("the cat").tobytes() == rows[0].tobytes()
    assert classifier.classify([]).shape == (0, 3)
    assert classifier.classify("cat", prompt="the ").tobytes() == rows[0].tobytes()
    assert classifier.classify("cat", query="the").tobytes() != rows[0].tobytes()


def test_labels_follow_their_ids_in_whatever_order_they_were_saved(tmp_path):
    labels = list("abcdefghijkl")
    folder = write_encoder(tmp_path, labels=labels)
    edit_json(folder / "config.json", id2label={key: labels[int(key)] for key in sorted(map(str, range(12)))})
    assert intattn.load_encoder(folder).labels == labels


def test_one_label_with_a_sigmoid_both_ranks_and_classifies(tmp_path):
    encoder = intattn.load_encoder(write_encoder(tmp_path, "distilbert", labels=["toxic"]))
    assert encoder.labels == ["toxic"]
    assert abs(encoder.classify(TEXTS, query="q")[:, 0] - encoder.rank("q", TEXTS)).max() < 1e-4


def test_each_call_names_the_one_that_the_model_has(classifier, tmp_path):
    for call in (classifier.embed, lambda text: classifier.rank("q", text)):
        with pytest.raises(ValueError, match="it is a classifier, so use classify"):
            call("a")
    embedder = intattn.load_encoder(write_encoder(tmp_path))
    assert embedder.labels == []
    with pytest.raises(ValueError, match="is not a classifier: embed"):
        embedder.classify("a")


def test_fewer_dimensions_are_the_first_ones_at_the_length_1(tmp_path):
    encoder = intattn.load_encoder(write_encoder(tmp_path))
    whole, cut = encoder.embed(TEXTS), encoder.embed(TEXTS, dimensions=9)
    assert abs(cut - whole[:, :9] / np.linalg.norm(whole[:, :9], axis=1, keepdims=True)).max() < 1e-6
    assert encoder.embed(TEXTS, dimensions=64).tobytes() == whole.tobytes()
    assert abs(encoder.embed(TEXTS, dimensions=9, dtype=np.int8)).max(axis=1).tolist() == [127] * 3
    for bad in (0, 65, 1.5, True):
        with pytest.raises((TypeError, ValueError), match="dimensions"):
            encoder.embed(TEXTS, dimensions=bad)


def test_a_text_with_no_tokens_pools_to_zeros(tmp_path):
    folder = write_encoder(tmp_path, "llama", pooling="lasttoken")
    edit_json(folder / "tokenizer.json", post_processor=None)
    encoder = intattn.load_encoder(folder)
    assert encoder.embed(["", "a", ""]).any(axis=1).tolist() == [False, True, False]
    assert not encoder.embed("").any()

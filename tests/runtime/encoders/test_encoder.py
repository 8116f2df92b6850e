"""`embed`, `rank` and `tokenize`, on tiny encoders."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import intattn
from tests.checkpoints import edit_tensors
from tests.encoders import MAX_TOKENS, write_encoder

TEXTS = ["", "a", "some words", "a text that is past the limit of tokens"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("embeds"), prompts={"query": "q: "}))


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return intattn.load_encoder(write_encoder(tmp_path_factory.mktemp("ranks"), ranks=True))


def float_vector(folder, tokens):
    """The tiny bert in float64."""
    weights = {name: tensor.astype(float) for name, tensor in load_file(folder / "model.safetensors").items()}

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tables = {"word": tokens, "position": range(len(tokens)), "token_type": 0}
    x = norm(sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in tables.items()), "embeddings")
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        parts = (dense(x, f"{layer}.attention.self.{name}") for name in ("query", "key", "value"))
        q, k, v = (part.reshape(len(x), 2, 32).swapaxes(0, 1) for part in parts)
        shares = np.exp((scores := q @ k.swapaxes(1, 2) / 32**0.5) - scores.max(-1, keepdims=True))
        joined = np.hstack(shares / shares.sum(-1, keepdims=True) @ v)
        x = norm(x + dense(joined, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        up = dense(x, f"{layer}.intermediate.dense")
        active = up * (1 + np.vectorize(math.erf)(up / 2**0.5)) / 2
        x = norm(x + dense(active, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


@pytest.mark.parametrize(
    "factors",
    [
        {},
        {"attention.self.key.bias": 1000},
        {"attention.output.dense.weight": 0, "intermediate.dense.weight": 0},
        {"output.dense.weight": 0, "output.dense.bias": 0},
        {"output.dense.weight": 1000},
    ],
    ids=str,
)
def test_vectors_are_near_the_real_ones(tmp_path, factors):
    weights = load_file(path := write_encoder(tmp_path) / "model.safetensors")
    changed = {f"encoder.layer.0.{name}": factor for name, factor in factors.items()}
    edit_tensors(path, {name: weights[name] * factor for name, factor in changed.items()})
    encoder = intattn.load_encoder(tmp_path)
    expected = [float_vector(tmp_path, text.tokens) for text in encoder.tokenize(TEXTS)]
    assert np.linalg.norm(encoder.embed(TEXTS) - expected, axis=1).max() < 0.025


def test_shapes_and_types(encoder, ranker):
    vectors, codes = encoder.embed(TEXTS), encoder.embed(iter(TEXTS), dtype="int8")
    assert (vectors.dtype, codes.dtype, vectors.shape, codes.shape) == (np.float32, np.int8, (4, 64), (4, 64))
    assert abs(np.linalg.norm(vectors, axis=1) - 1).max() < 1e-6
    assert abs(codes - 127 * vectors / abs(vectors).max(axis=1, keepdims=True)).max() < 0.501
    assert encoder.embed(TEXTS[2]).tolist() == encoder.embed(np.array(TEXTS))[2].tolist() == vectors[2].tolist()
    assert (encoder.embed([]).shape, ranker.rank("q", []).shape, ranker.rank("q", "a").shape) == ((0, 64), (0,), ())
    scores = ranker.rank("q", TEXTS)
    assert scores.dtype == np.float32 and len(set(scores)) == 4 and 0 < scores.min() < scores.max() < 1


def test_a_prompt_goes_before_the_text_or_the_query(encoder, ranker):
    assert ranker.rank("b", "text", prompt="a") == ranker.rank("ab", "text") != ranker.rank("b", "text")
    prompted = encoder.embed("q: text").tolist()
    assert encoder.embed("text", prompt="q: ").tolist() == encoder.embed("text", prompt_name="query").tolist()
    assert encoder.embed("text", prompt="q: ").tolist() == prompted != encoder.embed("text").tolist()


def test_the_caller_learns_which_texts_were_cut(encoder, ranker):
    fits = "x" * (MAX_TOKENS - 2)
    texts = [fits, fits + "y", fits + " y" * 3_000_000, fits + " " * 9000]
    assert [text.truncated for text in encoder.tokenize(texts)] == [False, True, True, False]
    assert len({vector.tobytes() for vector in encoder.embed(texts)}) == 1
    assert encoder.tokenize("x" * 8_000_000) == [encoder.tokenize("x" * 200)[0]._replace(truncated=True)]
    assert encoder.tokenize(fits, prompt="p")[0].truncated
    pairs = ranker.tokenize(["t" * 18, "t" * 19], query="qqq")
    assert [(pair.types, pair.truncated) for pair in pairs] == [([0] * 5 + [1] * 19, cut) for cut in (False, True)]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e, r: e.embed(["a", None]), TypeError, r"texts\[1\] must be text"),
        (lambda e, r: e.embed([["a"]]), TypeError, r"texts\[0\] must be text"),
        (lambda e, r: e.embed(["\ud800"]), ValueError, r"texts\[0\] is not valid Unicode"),
        (lambda e, r: e.embed(b"a"), TypeError, "not bytes"),
        (lambda e, r: e.embed({"a", "b"}), TypeError, "not set"),
        (lambda e, r: e.embed(None), TypeError, "not NoneType"),
        (lambda e, r: e.embed([], dtype=np.float16), ValueError, "float32 or int8"),
        (lambda e, r: e.embed([], dtype="no type"), ValueError, "float32 or int8"),
        (lambda e, r: e.embed([], prompt_name="other"), ValueError, "it has 'query'"),
        (lambda e, r: e.embed([], prompt="a", prompt_name="query"), ValueError, "not both"),
        (lambda e, r: e.embed([], prompt=1), TypeError, "prompt must be text"),
        (lambda e, r: e.rank("q", []), ValueError, "not a cross-encoder"),
        (lambda e, r: r.embed([]), ValueError, "is a cross-encoder"),
        (lambda e, r: r.rank(None, []), TypeError, "query must be text"),
    ],
)
def test_bad_input_is_named(encoder, ranker, call, error, words):
    with pytest.raises(error, match=words):
        call(encoder, ranker)

import tracemalloc

import numpy as np
import pytest

import intattn
from intattn.runtime.accuracy import evaluate
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.engine.engine import Engine
from intattn.runtime.engine.runner import Runner
from intattn.runtime.loading.loader import open_model
from intattn.runtime.sources.checkpoint import Checkpoint
from intattn.runtime.text.assets import TextAssets
from intattn.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, byte_tokenizer, save_llama, token_ids
from tests.runtime.converted import engine_logits, mean_kl, tensors_of


def perplexity(logits, windows):
    p = [np.exp(z.astype(np.float64)) for z in logits]
    chances = [z[i, ids[i + 1]] / z[i].sum() for z, ids in zip(p, windows, strict=True) for i in range(len(ids) - 1)]
    return np.exp(-np.log(chances).mean())


def test_figures_equal_those_from_whole_logits(tmp_path):
    source = Checkpoint.open(save_llama(tmp_path, tied=False))
    tensors, reference = tensors_of(source), FloatModel(source)
    windows = [token_ids(300), token_ids(257, seed=1)]  # the last chunk has one row
    result = evaluate.evaluate(Runner(Engine(source.config, tensors.items(), None, 1)), reference, windows)
    floats = [reference.logits(ids) for ids in windows]
    integers = [engine_logits(source.config, tensors, ids) for ids in windows]
    assert (result.tokens, result.windows) == (557, 2)
    assert result.kl == pytest.approx(mean_kl(np.vstack(floats), np.vstack(integers)), rel=1e-3)
    assert result.top1_agreement == (np.vstack(floats).argmax(1) == np.vstack(integers).argmax(1)).mean()
    assert 0.9 < result.top1_agreement < 1
    assert result.perplexity == pytest.approx(perplexity([z / 2**16 for z in integers], windows), rel=1e-4)
    assert result.float_perplexity == pytest.approx(perplexity(floats, windows), rel=1e-5)


def test_perplexity_is_that_of_the_models_own_scores(tiny):
    model, windows = intattn.load(tiny), [token_ids(300), token_ids(9, seed=1)]
    runner = Runner(open_model(tiny, revision=None, tier=None, threads=1).engine)
    result = evaluate.evaluate(runner, FloatModel(Checkpoint.open(tiny)), windows)
    assert result.perplexity == np.exp(-np.concatenate([model.score(ids) for ids in windows]).mean())


def test_logits_are_never_all_held(tmp_path, monkeypatch):
    vocab, tokens = 8192, 512
    source = Checkpoint.open(save_llama(tmp_path, vocab_size=vocab, hidden_size=32, num_hidden_layers=1))
    engine = Engine(source.config, tensors_of(source).items(), None, 1)
    engine_logits(source.config, tensors_of(source), [0, 1])  # any compiling happens before the count
    monkeypatch.setattr(evaluate, "_LOGITS_HELD", 8 * vocab)
    tracemalloc.start()
    try:
        evaluate.evaluate(Runner(engine), FloatModel(source), [token_ids(tokens)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * vocab * tokens / 2


def tokenizer(*, bos):
    backend = byte_tokenizer()
    if not bos:
        backend.post_processor = None
    return Tokenizer(TextAssets(backend.to_str()))


@pytest.mark.parametrize(
    ("bos", "text", "limit", "expected"),
    [
        (False, "01234567", None, ["0123", "4567"]),
        (False, "012345678", None, ["0123", "4567"]),  # a lone token has nothing to be scored after
        (False, "0123456789", 9, ["0123", "4567", "89"]),
        (False, "0123456789", 1, ["0123"]),
        (False, "01", 1, ["01"]),
        (True, "0123456", None, ["012", "345", "6"]),
        (True, "0123456", 2, ["012", "345"]),
        (True, "0", None, ["0"]),
    ],
)
def test_every_window_opens_as_a_text_does(bos, text, limit, expected):
    windows = evaluate.split_windows(tokenizer(bos=bos), text, 4, limit, 4)
    assert windows == [[BOS] * bos + list(run.encode()) for run in expected]


def test_a_text_with_nothing_to_score_is_refused():
    with pytest.raises(ValueError, match="at least 2 tokens"):
        evaluate.split_windows(tokenizer(bos=False), "0", 4, None, 4)


def test_only_the_windows_asked_for_are_tokenized():
    text, splitter = "the cat sat on the mat\n" * 50_000, tokenizer(bos=True)
    tracemalloc.start()
    try:
        windows = evaluate.split_windows(splitter, text, 32, 1, 32)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert windows == [splitter.encode(text[:100])[:32]]
    assert peak < 2 * len(text)  # a list of every id takes 8 bytes for each

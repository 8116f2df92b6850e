import tracemalloc

import numpy as np
import pytest

from intattn.runtime.accuracy import evaluate
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.checkpoint.reader import Checkpoint
from intattn.runtime.engine.engine import Engine
from tests.checkpoints import save_llama, token_ids
from tests.runtime.converted import engine_logits, mean_kl, tensors_of


def perplexity(logits, windows):
    p = [np.exp(z.astype(np.float64)) for z in logits]
    chances = [z[i, ids[i + 1]] / z[i].sum() for z, ids in zip(p, windows, strict=True) for i in range(len(ids) - 1)]
    return np.exp(-np.log(chances).mean())


def test_figures_equal_those_from_whole_logits(tmp_path):
    source = Checkpoint.open(save_llama(tmp_path, tied=False))
    tensors, reference = tensors_of(source), FloatModel(source)
    windows = evaluate.split_windows(token_ids(557), 300, None, 512)  # the last chunk has one row
    result = evaluate.evaluate(Engine(source.config, tensors.items(), None, 1), reference, windows)
    floats = [reference.logits(ids) for ids in windows]
    integers = [engine_logits(source.config, tensors, ids) for ids in windows]
    assert (result.tokens, result.windows) == (557, 2)
    assert result.kl == pytest.approx(mean_kl(np.vstack(floats), np.vstack(integers)), rel=1e-3)
    assert result.top1_agreement == (np.vstack(floats).argmax(1) == np.vstack(integers).argmax(1)).mean()
    assert 0.9 < result.top1_agreement < 1
    assert result.perplexity == pytest.approx(perplexity([z / 2**16 for z in integers], windows))
    assert result.float_perplexity == pytest.approx(perplexity(floats, windows), rel=1e-5)


def test_logits_are_never_all_held(tmp_path, monkeypatch):
    vocab, tokens = 8192, 512
    source = Checkpoint.open(save_llama(tmp_path, vocab_size=vocab, hidden_size=32, num_hidden_layers=1))
    engine = Engine(source.config, tensors_of(source).items(), None, 1)
    engine_logits(source.config, tensors_of(source), [0, 1])  # any compiling happens before the count
    monkeypatch.setattr(evaluate, "_LOGITS_HELD", 8 * vocab)
    tracemalloc.start()
    try:
        evaluate.evaluate(engine, FloatModel(source), [np.array(token_ids(tokens))])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * vocab * tokens / 2


@pytest.mark.parametrize(
    ("count", "limit", "lengths"), [(8, None, [4, 4]), (9, None, [4, 4]), (10, 9, [4, 4, 2]), (10, 1, [4]), (2, 1, [2])]
)
def test_windows(count, limit, lengths):
    windows = evaluate.split_windows(list(range(count)), 4, limit, 4)
    assert list(map(len, windows)) == lengths
    assert np.concatenate(windows).tolist() == list(range(sum(lengths)))

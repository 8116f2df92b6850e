"""How a pass is sized, shared between threads and cut short changes no bit."""

import numpy as np
import pytest

from intattn import available_tiers, tiers
from intattn.runtime.engine.engine import Engine
from intattn.runtime.engine.past import Past, as_tokens
from intattn.runtime.engine.runner import Addition, Pass, Runner
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import ODD_WIDTHS, save_llama, token_ids
from tests.runtime.converted import engine_logits, tensors_of
from tests.runtime.generating import opened, passes

COMPILED = [name for name in available_tiers() if tiers.TIERS[name].compiled]
LENGTHS = [(1,), (2,), (70,), (1, 40), (40, 1), (3, 1, 1, 50, 2), (30, 30, 30, 30, 30, 30)]


@pytest.fixture(scope="module", params=["llama", "mistral", "qwen3", "gemma4_text"])
def weights(request, tmp_path_factory):
    window = {"sliding_window": 24} if request.param == "mistral" else {}
    sizes = ODD_WIDTHS | ({"vocab_size_per_layer_input": ODD_WIDTHS["vocab_size"]} if "gemma" in request.param else {})
    folder = save_llama(tmp_path_factory.mktemp("passes"), model_type=request.param, tied=False, **window, **sizes)
    source = Checkpoint.open(folder)
    return source.config, tensors_of(source)


def runner_of(weights, tier, threads=2):
    config, tensors = weights
    return Runner(Engine(config, tensors.items(), tier, threads))


@pytest.mark.parametrize("tier", available_tiers())
def test_a_pass_for_the_ends_gives_their_logits_and_leaves_the_same_past(weights, tier):
    runner = runner_of(weights, tier)
    for lengths in LENGTHS:
        texts = [token_ids(length + 5, seed) for seed, length in enumerate(lengths)]
        expected = [engine_logits(*weights, text) for text in texts]
        pasts = [Past()] * len(texts)
        for start, end in ((0, -5), (-5, None)):
            additions = [Addition(past, as_tokens(text[start:end])) for past, text in zip(pasts, texts, strict=True)]
            current = Pass(runner, additions, ends_only=True)
            while current.layers_left:
                current.run(1 if start else None)
            got = current.logits([row - 1 for row in current.ends])
            np.testing.assert_array_equal(got, [logits[:end][-1] for logits in expected], err_msg=str(lengths))
            pasts = current.pasts


def test_a_pass_for_the_ends_refuses_other_rows(weights):
    current = Pass(runner_of(weights, None), [Addition(Past(), as_tokens(token_ids(9)))], ends_only=True)
    current.run()
    with pytest.raises(ValueError, match="only for the last row"):
        current.logits([7, 8])


@pytest.mark.parametrize("tier", COMPILED)
@pytest.mark.parametrize(("threads", "tokens"), [(5, 199), (5, 200), (7, 130), (16, 130), (6, 240)])
def test_threads_that_own_or_share_tokens_give_the_same_logits(weights, tier, threads, tokens):
    ids = token_ids(tokens)
    expected = engine_logits(*weights, ids)
    np.testing.assert_array_equal(engine_logits(*weights, ids, tier=tier, threads=threads), expected)


@pytest.mark.skipif(not COMPILED, reason="the reference has one thread")
@pytest.mark.parametrize(("threads", "sizes"), [(1, [192, 192, 16]), (4, [192, 192, 16]), (6, [288, 112]), (40, [400])])
def test_a_pass_holds_tokens_for_every_thread(tiny, threads, sizes):
    ids = token_ids(400)
    expected = opened(tiny).logits(ids)
    with passes() as rows:
        np.testing.assert_array_equal(opened(tiny, threads=threads).logits(ids), expected)
    assert rows == sizes

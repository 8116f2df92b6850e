import json

import numpy as np
import pytest

from tests.checkpoints import VOCAB, save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened, passes
from tests.runtime.text.layouts import piece_tokenizer


def test_top_logprobs_are_the_likeliest_with_their_bytes_and_change_no_bit(tiny):
    model, prompt = opened(tiny), token_ids(9)
    out = model.generate(prompt, top_logprobs=5, **SAMPLED)
    assert out.receipt == model.generate(prompt, **SAMPLED).receipt
    assert (out.prompt_tokens, out.completion_tokens, len(out.logprobs), len(out.top_logprobs)) == (9, 12, 12, 12)
    for index, candidates in enumerate(out.top_logprobs):
        before = prompt + out.tokens[:index]
        logits = model.logits(before)[-1]
        assert [c.token for c in candidates] == sorted(range(VOCAB), key=lambda token: -logits[token])[:5]
        assert [c.logprob for c in candidates] == [model.score([*before, c.token])[-1] for c in candidates]
        assert all(c.bytes == bytes([c.token]) for c in candidates if c.token < 256)
    assert [model.token_bytes(token) for token in (0xE7, 257, 259, VOCAB - 1)] == [b"\xe7", b"the", b"</s>", b""]
    with pytest.raises(ValueError, match="top_logprobs must be between 0 and 20"):
        model.generate(prompt, top_logprobs=21)


def test_penalties_and_biases_act_and_verify(tiny):
    model, options = opened(tiny), {"max_tokens": 30, "stop_tokens": ()}
    assert len(set(model.generate([1], **options).tokens)) < 10
    for given in ({"presence_penalty": 100}, {"frequency_penalty": 100}):
        out = model.generate([1], **options | given)
        assert len(set(out.tokens)) == 30 and model.verify(json.loads(json.dumps(out.receipt))) == out
    out = model.generate([1], logit_bias={"7": 100, 3: 0}, **options)
    assert set(out.tokens) == {7} and out.receipt["settings"]["logit_bias"] == [[7, 100.0]]
    assert model.generate([1], logit_bias={}, presence_penalty=0, **options).receipt["version"] == 1


@pytest.mark.parametrize("bias", [{VOCAB: 1}, {"a": 1}, {1: 101}, {1: "2"}, {1: 1, "1": 2}, [1], "ab", {1: np.nan}])
def test_a_bad_bias_is_refused(tiny, bias):
    with pytest.raises((TypeError, ValueError), match="logit_bias"):
        opened(tiny).generate([1], logit_bias=bias)


@pytest.mark.parametrize("length", [1, 16, 37, 250])
def test_continuations_equal_score_and_share_the_context(tiny, length):
    model, context = opened(tiny), token_ids(length)
    greedy = model.generate(context, max_tokens=4, stop_tokens=()).tokens
    endings = [greedy, [], *(token_ids(n, n) for n in (1, 2, 17, 200, 3)), *([n, 1] for n in range(130))]
    with passes() as rows:
        scored = model.score_continuations(context, endings)
    assert sum(rows) == length + sum(len(ending[:-1]) for ending in endings)
    assert [score.tokens for score in scored] == endings and [s.is_greedy for s in scored[:4]] == [1, 1, 0, 0]
    for ending, score in zip(endings[:8] + endings[-1:], scored[:8] + scored[-1:], strict=True):
        assert score.logprobs == model.score(context + ending)[length - 1 :].tolist()


def test_a_text_continuation_gains_no_opening_and_no_space(tmp_path):
    piece_tokenizer().save(str(save_llama(tmp_path) / "tokenizer.json"))
    model = opened(tmp_path)
    scored = model.score_continuations("a", [" b c", "b", "</s>"])
    assert [model.decode(model.encode("a") + score.tokens) for score in scored] == ["<s> a b c", "<s> ab", "<s> a</s>"]
    assert [len(score.tokens) for score in scored] == [2, 1, 4]
    assert scored[0].total == model.score(model.encode("a b c"))[-2:].sum()


def test_bad_continuations_are_refused(tiny):
    for context, endings, named in (([1], "ab", "list of"), ([], [[1]], "context is empty"), ([1], [[1] * 512], "513")):
        with pytest.raises((TypeError, ValueError), match=named):
            opened(tiny).score_continuations(context, endings)


def test_scores_and_checks_share_a_batch_with_replies(tiny):
    model, ids = opened(tiny), token_ids(300)
    batch, out = model.batch(), model.generate(ids[:40], **SAMPLED)
    reply, score, check = batch.add(ids[:40], **SAMPLED), batch.add_score(ids), batch.add_verify(out.receipt)
    untrue, dropped = batch.add_verify(out.receipt | {"text": "other"}), batch.add_score(ids)
    dropped.cancel()
    assert score.wait().logprobs == model.score(ids).tolist() and reply.wait() == check.wait() == out
    for pending, message in ((untrue, "text is not"), (dropped, "cancelled")):
        with pytest.raises(ValueError, match=message):
            pending.wait()
    assert batch.add_score([1]).wait().logprobs == [] and not batch

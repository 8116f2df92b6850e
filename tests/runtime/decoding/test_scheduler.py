import json

import numpy as np
import pytest

import intattn
from tests.checkpoints import EOS, save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened, passes, same, scripted

PROMPT = token_ids(40)


def test_greedy_generation_follows_the_largest_logit(tiny):
    model = opened(tiny)
    out = model.generate("the cat", max_tokens=20, stop_tokens=())
    ids = model.encode("the cat")
    assert out.tokens == model.logits(ids + out.tokens)[len(ids) - 1 : -1].argmax(axis=1).tolist()
    assert (out.text, out.finish_reason, out.logprobs) == (model.decode(out.tokens), "length", None)
    assert model.generate("the cat", max_tokens=0).tokens == []


def test_100_runs_under_every_circumstance_give_one_output(tiny):
    rng, outputs = np.random.default_rng(0), set()
    fast = [tier for tier in intattn.available_tiers() if tier != "numba"] or ["numba"]
    for run in range(100):
        model = opened(tiny, tier=fast[run % len(fast)] if run else "numba", threads=int(rng.choice([1, 2, 3, 8])))
        batch, options = model.batch(size=int(rng.integers(1, 6))), {"prefix_cache": rng.random() < 0.7}
        if run % 3 == 1:
            sequence = opened(tiny).sequence()
            sequence.feed(PROMPT[: rng.integers(1, 41)] + token_ids(rng.integers(5), run))
            options["sequence"] = model.restore(sequence.save())
        mates, join_at, ours = [], rng.integers(4), None
        for step in range(10_000):
            if step == join_at:
                ours = batch.add(PROMPT, **SAMPLED, **options)
            if run and step < 12 and rng.random() < 0.3:
                prompt = PROMPT[: rng.integers(41)] + token_ids(rng.choice([1, 9, 200]), step)
                mates.append(batch.add(prompt, temperature=1, seed=step, max_tokens=int(rng.integers(9))))
            if mates and rng.random() < 0.1:
                mates.pop(0).cancel()
            batch.step(layers=[None, 1, 2][rng.integers(3)])
            if ours and ours.result:
                break
        outputs.add((tuple(ours.result.tokens), ours.result.text, ours.result.digest))
    assert len(outputs) == 1 and len(set(ours.tokens)) > 6
    assert opened(tiny).generate(PROMPT, **SAMPLED | {"seed": 8}).tokens != ours.result.tokens


def test_a_batch_gives_what_each_prompt_gives_alone_in_shared_passes(tiny):
    model, prompts = opened(tiny, threads=2), [token_ids(length, length) for length in (3, 400, *range(1, 19))]
    alone = [model.generate(prompt, prefix_cache=False, **SAMPLED) for prompt in prompts]
    with passes() as rows:
        assert model.generate_batch(prompts, prefix_cache=False, speculate=False, **SAMPLED) == alone
    assert 16 in rows and max(rows) == 192 and len(rows) < 30
    assert model.generate_batch([]) == []
    with pytest.raises(TypeError, match="list of prompts"):
        model.generate_batch("one prompt")


def test_prefixes_and_sequences_save_work(tiny):
    model = intattn.load(tiny)
    with passes() as rows:
        for prompt, cached in (
            (PROMPT, False),
            (PROMPT, True),
            (PROMPT[:35], True),
            (PROMPT[:32], True),
            (PROMPT, False),
        ):
            model.generate(prompt, max_tokens=1, prefix_cache=cached)
    assert rows == [40, 40, 3, 16, 40]
    sequence = model.sequence()
    first = model.generate(PROMPT, sequence=sequence, **SAMPLED)
    assert sequence.tokens == PROMPT + first.tokens[:-1]
    assert same(sequence.logits, model.logits(sequence.tokens)[-1])
    with passes() as rows:
        second = model.generate([*PROMPT, *first.tokens, 1, 2], sequence=sequence, **SAMPLED)
    assert rows[0] == 3 and second == model.generate([*PROMPT, *first.tokens, 1, 2], **SAMPLED)
    assert model.generate(PROMPT + first.tokens[:5], **SAMPLED).tokens[:7] == first.tokens[5:]
    with pytest.raises(ValueError, match="another Model"):
        opened(tiny).generate(PROMPT, sequence=sequence)


@pytest.mark.parametrize("slices", [1, 2, 6])
def test_a_batch_goes_on_after_an_interrupt(tiny, slices):
    model, prompts = opened(tiny), [PROMPT, token_ids(300, 1)]
    batch = model.batch()
    streams = [batch.add(prompt, prefix_cache=False, **SAMPLED) for prompt in prompts]
    with passes(interrupt_at=slices), pytest.raises(KeyboardInterrupt):
        streams[1].wait()
    assert len(batch) == 2
    assert [stream.wait() for stream in streams] == model.generate_batch(prompts, **SAMPLED)
    assert not batch


@pytest.mark.parametrize(
    ("script", "options", "pieces", "count", "reason"),
    [
        ([0xF0, 0x9F, 0xA6, 0x99, EOS], {}, ["\U0001f999"], 5, "stop"),
        ([97, 0xF0, 0x9F], {"max_tokens": 3}, ["a", "\ufffd"], 3, "length"),
        (b"xaab!", {"stop": "ab"}, ["x", "a"], 4, "stop"),
        (b"xacab", {"stop": ["ab"], "max_tokens": 4}, ["x", "ac", "a"], 4, "length"),
        ([120, 257, 33], {"stop": ["he", "the"]}, ["x"], 2, "stop"),
        ([120, 257, 33], {"stop": "h"}, ["x", "t"], 2, "stop"),
        ("aé!".encode(), {"stop": "é"}, ["a"], 3, "stop"),
        (b"ab", {"stop_tokens": [98], "max_tokens": 2}, ["a"], 2, "stop"),
    ],
)
def test_streamed_text_and_stops(tiny, script, options, pieces, count, reason):
    with scripted(script):
        whole = opened(tiny).generate("a", **options)
    with scripted(script):
        stream = opened(tiny).generate("a", stream=True, **options)
        assert stream.result is None and list(stream) == pieces
    assert stream.result == whole
    assert (whole.text, whole.tokens, whole.finish_reason) == ("".join(pieces), list(script[:count]), reason)


@pytest.mark.parametrize("token", [2, 7])
def test_either_config_files_end_token_stops(tmp_path, token):
    (save_llama(tmp_path, eos_token_id=2) / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    with scripted([97, token, 98]):
        out = intattn.load(tmp_path).generate("a")
    assert (out.text, out.tokens, out.finish_reason) == ("a", [97, token], "stop")


def test_cancelling_keeps_what_there_is(tiny):
    stream = opened(tiny).chat([{"role": "user", "content": "Hi"}], stream=True, **SAMPLED)
    first = next(stream)
    stream.cancel()
    assert stream.result.finish_reason == "cancelled" and first + "".join(stream) == stream.result.text
    whole = opened(tiny).generate(stream.result.receipt["prompt"], **SAMPLED)
    assert whole.receipt["chain"][len(stream.tokens)] == stream.result.digest


def test_the_context_bounds_prompt_and_reply(tiny):
    model = opened(tiny)
    out = model.generate(token_ids(509), stop_tokens=())
    assert (len(out.tokens), out.finish_reason) == (3, "length")
    with pytest.raises(ValueError, match="no room for a reply"):
        model.generate(token_ids(512))
    with pytest.raises(ValueError, match="too long for the context"):
        model.generate("a" * 10**6)
    with pytest.raises(ValueError, match="too long for the context"):
        model.chat([{"role": "user", "content": "a" * 10**6}])


def test_a_model_without_a_tokenizer_generates_ids(tmp_path):
    model = intattn.load(save_llama(tmp_path, tokenizer=False))
    out = model.generate(PROMPT, **SAMPLED)
    assert (len(out.tokens), out.text) == (12, "") and model.verify(out.receipt) == out
    with pytest.raises(ValueError, match="need a tokenizer"):
        model.generate(PROMPT, stop="a")


@pytest.mark.hub
def test_the_real_model_answers_and_its_receipt_holds(smol):
    out = smol.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=40)
    assert "Paris" in out.text and "<|im_end|>" not in out.text and out.finish_reason == "stop"
    assert smol.verify(out.receipt) == out


def test_len_counts_the_requests_that_have_not_finished(tiny):
    batch, rng, streams = opened(tiny).batch(size=3), np.random.default_rng(0), []
    for _ in range(300):
        action = rng.integers(4)
        if action < 2:
            streams.append(batch.add(PROMPT[:5], max_tokens=int(rng.integers(4))))
        elif action == 2 and streams:
            streams[rng.integers(len(streams))].cancel()
        else:
            batch.step(layers=[None, 1][rng.integers(2)])
        unfinished = sum(stream.result is None for stream in streams)
        assert (len(batch), bool(batch)) == (unfinished, unfinished > 0)


def test_a_chat_stops_at_the_end_of_turn_that_only_the_tokenizer_names(tmp_path):
    model, messages = intattn.load(save_llama(tmp_path, eos_token_id=2)), [{"role": "user", "content": "Hi"}]
    for options, text in (({}, "a"), ({"stop_tokens": [2]}, "a</s>b")):
        with scripted([97, EOS, 98, 2]):
            out = model.chat(messages, **options)
        assert (out.text, out.finish_reason, out.receipt["version"]) == (text, "stop", 1)
        with scripted(out.tokens):
            assert model.verify(out.receipt) == out
    with scripted([97, EOS, 98, 2]):
        assert model.generate("a").tokens == [97, EOS, 98, 2]
    # Where that token never comes, the result is the one that the release gave.
    assert model.chat(messages, max_tokens=5) == model.generate(model.encode_chat(messages), max_tokens=5)
    # So it is where that token comes last of all.
    with scripted([97, EOS] * 2):
        assert model.chat(messages, max_tokens=2) == model.generate(model.encode_chat(messages), max_tokens=2)


@pytest.mark.parametrize(("layers", "tokens"), [(None, 1), (None, 7), (2, 16)])
def test_no_pass_outgrows_a_token_budget_and_no_result_changes(layers, tokens, tiny):
    model, prompts = opened(tiny), [token_ids(count, count) for count in (40, 3, 21)]
    batch = model.batch()
    streams = [batch.add(prompt, prefix_cache=False, **SAMPLED) for prompt in prompts]
    with passes() as rows:
        while batch:
            batch.step(layers, tokens)
    assert max(rows) == tokens
    assert [stream.result for stream in streams] == [model.generate(prompt, **SAMPLED) for prompt in prompts]
    with pytest.raises(ValueError, match="tokens"):
        batch.step(tokens=0)

"""Under `memory=`, requests wait or are set aside, and keep their bits."""

import pickle
import random

import pytest

import intattn
from intattn.runtime.decoding.job import Job
from intattn.runtime.model import _reopen
from tests.checkpoints import token_ids
from tests.runtime.engine.test_memory import PAGE_BYTES
from tests.runtime.generating import SAMPLED, opened


def request(rng):
    """Some repeat themselves, so that drafts are in hand when pages run short."""
    options = SAMPLED | {"max_tokens": rng.choice([3, 60, 330]), "seed": rng.randrange(99)}
    options |= rng.choice(
        [{}, {"temperature": 0, "repetition_penalty": 1}, {"regex": "(abc[de])+", "stop_tokens": None}]
    )
    return token_ids(rng.choice([1, 40, 170]), rng.randrange(2)), options | {"prefix_cache": rng.random() < 0.7}


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_gives_the_bits_of_no_budget(tiny, seed, always_drafting):
    rng, free = random.Random(seed), opened(tiny)
    pages = rng.choice([32, 40, 60])
    model = intattn.load(tiny, memory=pages * PAGE_BYTES, draft=tiny if seed % 2 else None)
    batch, asked = model.batch(), [request(rng) for _ in range(8)]
    expected = [free.generate(prompt, **options) for prompt, options in asked]
    streams = [batch.add(prompt, **options) for prompt, options in asked]
    score, check = batch.add_score(token_ids(400)), batch.add_verify(expected[0].receipt)
    for _ in range(rng.randrange(99)):
        batch.step(rng.choice([None, 1]))
    streams.pop(gone := rng.randrange(8)).cancel()
    assert check.wait() == expected[0] and score.wait().logprobs == free.score(token_ids(400)).tolist()
    assert [stream.wait() for stream in streams] == expected[:gone] + expected[gone + 1 :]
    assert pool_pages(model) <= pages


@pytest.mark.parametrize("temperature", [0, 6])
def test_the_youngest_is_set_aside_and_resumed(tiny, monkeypatch, temperature):
    aside, real = [], Job.set_aside
    monkeypatch.setattr(Job, "set_aside", lambda job: (aside.append(job.transcript.request.prompt), real(job)))
    options = {"max_tokens": 450, "stop_tokens": (), "temperature": temperature}
    results = intattn.load(tiny, memory=40 * PAGE_BYTES).generate_batch([[1], [2]], **options)
    assert results == opened(tiny).generate_batch([[1], [2]], **options) and aside == [[2]]


def test_one_that_can_never_fit_fails_at_once_and_one_that_just_fits_runs(tiny):
    batch = intattn.load(tiny, memory=20 * PAGE_BYTES).batch()
    running, huge = batch.add([1], max_tokens=40, stop_tokens=()), batch.add(token_ids(321))
    tight = batch.add(token_ids(310), max_tokens=200, stop_tokens=(), logit_bias={5: 100}, stop="\5" * 4)
    batch.step()
    assert "memory= or --memory leaves room for 320 tokens" in str(huge.error) and running.result is None
    assert tight.wait().finish_reason == "stop"


def test_a_named_draft_shares_the_budget_and_a_pickle_keeps_it(tiny):
    model = intattn.load(tiny, draft=tiny, memory=40 * PAGE_BYTES)
    for each in (model, model.draft, pickle.loads(pickle.dumps(model))):
        assert each._runner.pages.budget.most_tokens == 320
    options = SAMPLED | {"max_tokens": 100}
    prompts = [token_ids(n) for n in (5, 90, 200)]
    assert model.generate_batch(prompts, **options) == opened(tiny).generate_batch(prompts, **options)


def pool_pages(model):
    return model._engine.groups.full.pages + (model.draft._engine.groups.full.pages if model.draft else 0)


@pytest.mark.parametrize("pages", [1, 14, 24])
def test_the_draft_gives_way_to_whatever_fits_without_it(tiny, always_drafting, pages):
    free, room = opened(tiny), 16 * pages
    calls = [
        lambda model: model.generate(token_ids(room - 9), **SAMPLED | {"max_tokens": 10}),
        lambda model: model.generate([1], **SAMPLED | {"max_tokens": room}),  # with the draft's pages in use
        lambda model: model.score(token_ids(room)).tolist(),
        lambda model: model.sequence().feed(token_ids(room)).tolist(),
    ]
    for call in calls:
        model = pickle.loads(pickle.dumps(intattn.load(tiny, draft=tiny, memory=pages * PAGE_BYTES)))
        _reopen.cache_clear()
        model.generate([2], **SAMPLED)
        assert (model.draft._engine.groups.full.pages > 0) == (pages > 1)
        assert call(model) == call(free) and pool_pages(model) <= pages
        assert model.generate([2], **SAMPLED) == free.generate([2], **SAMPLED) and pool_pages(model) <= pages


def test_the_draft_keeps_what_no_request_needs(tiny, always_drafting):
    model = intattn.load(tiny, draft=tiny, memory=30 * PAGE_BYTES)
    model.generate_batch([token_ids(200, seed) for seed in range(3)], **SAMPLED)
    with pytest.raises(MemoryError):
        model.generate(token_ids(481))
    assert model.draft._runner.most_tokens == 240
    model.generate(token_ids(300), **SAMPLED)
    model.generate([2], **SAMPLED)
    assert model.draft._engine.groups.full.pages > 0 and pool_pages(model) <= 30


def test_the_error_states_the_requests_own_need(tiny):
    model = intattn.load(tiny, draft=tiny, memory=20 * PAGE_BYTES)
    model.generate(token_ids(100, 1), max_tokens=1)  # which the prefix cache keeps
    with pytest.raises(MemoryError, match=r"of 321 tokens need 0.14 MiB, but .* room for 320 tokens$"):
        model.generate(token_ids(321))
    (held := model.sequence()).feed(token_ids(200))
    with pytest.raises(MemoryError, match=r"of 150 tokens need 0.07 MiB; .* 0.13 MiB, but other sequences hold"):
        model.generate(token_ids(150, 2))
    assert len(held) == 200


@pytest.mark.parametrize("memory", [0, 100, "1G", 1.5])
def test_a_bad_budget_is_refused(tiny, memory):
    with pytest.raises((TypeError, ValueError), match="memory"):
        intattn.load(tiny, memory=memory)

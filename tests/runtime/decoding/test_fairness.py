"""Each request gets a share of each pass, and a start that several share is computed once."""

import random

import pytest

import intattn
from intattn.runtime.decoding.shares import Party, divided
from intattn.runtime.engine import budget
from tests.checkpoints import save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened, passes

OPTIONS = SAMPLED | {"speculate": False}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=8192, num_hidden_layers=1)


def test_shares_are_equal_but_for_those_who_need_less():
    rng = random.Random(0)
    for _ in range(300):
        needs, room = {n: rng.choice([1, 5, 60, 8000]) for n in range(rng.randint(1, 20))}, rng.choice([1, 7, 192])
        shares = divided(needs, room)
        assert sum(shares.values()) == min(room, sum(needs.values()))
        assert all(share == needs[n] or needs[n] > share >= max(shares.values()) - 1 for n, share in shares.items())


@pytest.mark.parametrize("choices", [1, 64])
def test_a_short_request_starts_in_the_next_pass(long, choices):
    batch = intattn.load(long).batch()
    prompt = token_ids(8000 if choices == 1 else 20)
    others = batch.for_party(Party()).add_choices(choices, prompt, is_chat=False, **OPTIONS)
    for _ in range(3):
        batch.step()
    short = batch.add(token_ids(40, 1), **OPTIONS)
    for count in range(1, 4):
        batch.step()
        assert len(short.tokens) == count
    assert short.wait() == opened(long).generate(token_ids(40, 1), **OPTIONS)
    assert others[-1].wait() == opened(long).generate(prompt, **OPTIONS | {"seed": OPTIONS["seed"] + choices - 1})


def test_no_pass_serves_more_than_the_batchs_size(long):
    batch = opened(long).batch(size=3)
    with passes() as rows:
        streams = [
            s for n in range(5) for s in batch.for_party(Party()).add_choices(4, [n + 1], is_chat=False, **OPTIONS)
        ]
        assert all(len(stream.wait().tokens) == 12 for stream in streams) and max(rows) == 3


def test_a_start_that_requests_share_is_computed_once(long):
    batch, start = intattn.load(long).batch(), token_ids(1600)
    with passes() as rows:
        streams = [batch.add(start + token_ids(400, n + 1), max_tokens=1) for n in range(4)]
        results = [stream.wait() for stream in streams]
    assert [stream.cached_tokens for stream in streams] == [0, 1600, 1600, 1600] and sum(rows) == 1600 + 4 * 400
    assert results[3] == opened(long).generate(start + token_ids(400, 4), max_tokens=1, prefix_cache=False)


def test_by_default_the_cache_holds_whole_conversations_within_a_quarter_of_the_memory(long, monkeypatch):
    def tokens_held(memory):
        monkeypatch.setattr(budget, "memory_limit", lambda: opened(long)._engine.weight_bytes + memory)
        return 16 * intattn.load(long)._runner.pages.budget.cache_limits(1)[0]

    page = opened(long)._engine.groups.full.page_bytes
    assert (tokens_held(1 << 40), tokens_held(400 * page)) == (32768, 1600)


def test_a_short_request_passes_long_ones_that_wait_for_memory(long):
    batch = intattn.load(long, memory=300 * opened(long)._engine.groups.full.page_bytes).batch()
    others = [batch.add(token_ids(4000, seed), **OPTIONS) for seed in range(3)]
    batch.step()
    short = batch.add(token_ids(40, 9), **OPTIONS)
    batch.step()
    assert len(short.tokens) == 1 and all(len(stream.wait().tokens) == 12 for stream in others)

"""A seeded state machine: whatever happens to a sequence, its logits are those of one plain pass over its tokens."""

import random
from functools import cache

import pytest

import intattn
from intattn.runtime.decoding.sampling import Sampler
from intattn.runtime.engine import budget, pages, runner, saving
from intattn.runtime.engine.engine import Engine
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import save_llama
from tests.runtime.converted import converted
from tests.runtime.generating import same

FAMILIES = {
    "lfm2": {},
    "qwen3_5_text": {},
    "gemma4_text": {"sliding_window": 5},
    "mistral": {"sliding_window": 5},  # with no layer that keeps every token
}
SHAPE = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, max_position_embeddings=2000, tied=False)


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("any"), model_type=request.param, **SHAPE | FAMILIES[request.param])


@pytest.fixture(autouse=True)
def _soon_forgotten(monkeypatch):
    for module in (budget, pages, saving):
        monkeypatch.setattr(module, "MAX_FREE_REWIND", 4)
    monkeypatch.setattr(runner, "TOKENS_A_THREAD", 10)


@cache
def plain_engine(folder):
    config, tensors = converted(Checkpoint.open(folder), "int8")
    return Engine(config, tensors.items(), None, 1, "fast")


class Machine:
    def __init__(self, folder, seed, longest, **options):
        self.folder, self.rng, self.longest = folder, random.Random(seed), longest
        self.model = intattn.load(folder, weights="int8", precision="fast", threads=1 + seed % 2, **options)
        self.held = [(self.model.sequence(), [])]  # each with the tokens that it should have
        self.prompts, self.drafts = [[]], 0

    def plain(self, tokens):
        engine = plain_engine(self.folder)
        return engine.forward.decode(engine.placer.fixed_placement([(tokens, 0)], len(tokens)), 1)

    def some_tokens(self):
        """Of few kinds, so that drafts are looked up, and are right or wrong."""
        return self.rng.choices(range(3), k=self.rng.choice([1, 1, 3, 16, 17, self.longest]))

    def feed(self, sequence, tokens):
        tokens += (new := self.some_tokens())
        assert same(sequence.feed(new), self.plain(tokens)[-1])

    def half_feed(self, sequence, tokens):
        feed = sequence.begin(new := [*self.some_tokens(), 1])
        assert feed.step(tokens=len(new) - 1) is None and feed.step(layers=1) is None
        self.rng.choice([self.read, self.save, self.fork])(sequence, tokens)
        if self.rng.random() < 0.5:
            tokens += new
            assert same(feed.step(), self.plain(tokens)[-1])

    def read(self, sequence, tokens):
        assert not tokens or same(sequence.logits, self.plain(tokens)[-1])

    def fork(self, sequence, tokens):
        self.held = [*self.held[-2:], (sequence.fork(), tokens.copy())]

    def rewind(self, sequence, tokens):
        del tokens[max(len(tokens) - self.rng.choice([1, 2, 16, 40, 100, 300]), 0) :]
        sequence.rewind(len(tokens))

    def save(self, sequence, tokens):
        fresh = intattn.load(self.folder, weights="int8", precision="fast").sequence()
        tokens and fresh.feed(tokens)
        blob = sequence.save()
        assert blob == fresh.save()
        self.held = [*self.held[-2:], (self.model.restore(blob), tokens.copy())]

    def batch(self, sequence, tokens):
        """One request extends the sequence, the others share starts through the prefix cache, and one is cancelled."""
        batch, replies = self.model.batch(), []
        for index in range(self.rng.randint(1, 3)):
            start = self.rng.choice(self.prompts) if index else tokens
            prompt = start[: max(len(start) - self.rng.choice([0, 0, 3, 30]), 0)] + self.some_tokens()
            options = dict(max_tokens=self.rng.choice([2, 9, 25]), temperature=self.rng.choice([0, 2]), stop_tokens=())
            options |= dict(logit_bias=dict.fromkeys(range(3), 30), sequence=None if index else sequence)
            replies.append((prompt, batch.add(prompt, **options)))
        for _ in range(self.rng.randrange(8)):
            batch.step(self.rng.choice([None, None, 1]))
        if len(replies) > 1 and self.rng.random() < 0.5:
            replies.pop()[1].cancel()
        for index, (prompt, stream) in enumerate(replies):
            reply = stream.wait().tokens
            sampler = Sampler(self.model._runner.backend, stream._job.transcript.request.settings, prompt)
            assert reply == [sampler.next_token(row) for row in self.plain(prompt + reply[:-1])[len(prompt) - 1 :]]
            assert self.model.verify(stream.result.receipt).digest == stream.result.digest
            self.prompts.append(prompt + reply)
            self.drafts += stream._job.drafts.checked - stream._job.drafts.kept
            if not index:
                tokens[:] = prompt + reply[:-1]

    def run(self, steps):
        moves = self.feed, self.feed, self.half_feed, self.read, self.fork, self.rewind, self.save, self.batch
        for move in (move for _ in range(-(-steps // len(moves))) for move in self.rng.sample(moves, len(moves))):
            sequence, tokens = self.rng.choice(self.held)
            (self.rewind if len(tokens) > 5 * self.longest else move)(sequence, tokens)
            assert all(sequence.tokens == tokens for sequence, tokens in self.held)
        for held in self.held:
            self.read(*held)


@pytest.mark.parametrize("tier", intattn.available_tiers())
def test_on_every_tier(folder, tier, always_drafting):
    seed = intattn.available_tiers().index(tier)
    Machine(folder, seed, 20 if tier == "numba" else 90, tier=tier).run(8 if tier == "numba" else 24)


@pytest.mark.parametrize("seed", range(2))
def test_with_a_draft_model_and_memory_that_the_groups_must_share(folder, seed, always_drafting, tmp_path):
    family = Checkpoint.open(folder).config.family
    draft = save_llama(tmp_path, model_type=family, seed=1, **SHAPE | FAMILIES[family]) if seed else None
    room = Machine(folder, seed, 90).model._runner.pages.budget.bytes_for(700)
    machine = Machine(folder, seed, 90, draft=draft, memory=4 * room)
    machine.run(64)
    assert machine.drafts > 0
    models = filter(None, (machine.model, machine.model.draft))
    assert sum(model._engine.groups.bytes_held for model in models) <= 4 * room

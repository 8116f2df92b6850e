"""Drafts change nothing that a caller can see, and their number follows what they gain."""

import json
import pickle
import shutil

import numpy as np
import pytest

import intattn
from intattn.runtime.decoding import speculation
from intattn.runtime.decoding.drafting import Chance, Guess, Lookup
from intattn.runtime.decoding.speculation import MAX_DRAFTS, Drafting, PassCost, Speculator
from intattn.runtime.engine.past import as_tokens
from intattn.runtime.engine.runner import Pass
from tests.checkpoints import save_llama, token_ids
from tests.runtime.engine.test_memory import with_room
from tests.runtime.generating import opened, passes, same

REPEATING = token_ids(6) * 4
LONG = {"max_tokens": 40, "stop_tokens": (), "prefix_cache": False}


def set_costs(monkeypatch, per_draft, draft_pass):
    """In place of the clock, as shares of a plain pass."""

    def observe(self, requests, drafts, seconds):
        self._costs[requests].plain, self._costs[requests].per_draft = 1.0, per_draft
        self._draft_share = draft_pass

    monkeypatch.setattr(Speculator, "observe", observe)
    monkeypatch.setattr(PassCost, "observe", lambda *_: None)


@pytest.fixture
def cheap(monkeypatch):
    set_costs(monkeypatch, 0.01, 0.01)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Untied, so that it does not merely repeat a token."""
    return save_llama(tmp_path_factory.mktemp("varied"), tied=False, max_position_embeddings=80)


@pytest.fixture(scope="module")
def models(varied, tmp_path_factory):
    """With no draft model, itself, one that is often right, and one that is padded, short and seldom right."""
    folder = tmp_path_factory.mktemp("drafts")
    close = save_llama(folder / "close", tied=False, num_hidden_layers=2)
    poor = save_llama(folder / "poor", seed=5, num_hidden_layers=1, vocab_size=264, max_position_embeddings=50)
    return [intattn.load(varied, draft=draft, threads=1) for draft in (None, opened(varied), close, poor)]


def random_request(rng):
    piece = token_ids(int(rng.integers(1, 9)), int(rng.integers(1000)))
    options = {"max_tokens": int(rng.choice([1, 2, 7, 30, 200])), "seed": int(rng.integers(99)), "logprobs": True}
    choices = {
        "temperature": [0.2, 0.7, 3.0],
        "top_k": [1, 3, 40],
        "top_p": [0.3, 0.9],
        "min_p": [0.05, 0.5],
        "repetition_penalty": [0.3, 1.3],
        "stop": [["a", "Z"], "\ufffd\ufffd\ufffd\ufffd"],
        "stop_tokens": [(), list(range(0, 272, 9))],
        "prefix_cache": [False],
    }
    options |= {name: values[rng.integers(len(values))] for name, values in choices.items() if rng.random() < 0.4}
    return (piece * 70)[: rng.choice([1, 12, 30, 70])], options


def history(model, seed, speculate):
    """All that a caller sees, step by step, as requests join, are cancelled and end. Also the drafts."""
    rng, seen, streams, sequences = np.random.default_rng(seed), [], [], []
    batch = model.batch(size=int(rng.integers(1, 5)))
    for step in range(1000):
        if step == 0 or (step < 40 and rng.random() < 0.08):
            prompt, options = random_request(rng)
            if rng.random() < 0.3:
                sequences.append(options.setdefault("sequence", model.sequence()))
            streams.append(batch.add(prompt, speculate=speculate and seed % 7 != step % 7 - 1, **options))
        if rng.random() < 0.02:
            streams[rng.integers(len(streams))].cancel()
        batch.step(layers=2 if rng.random() < 0.1 else None)
        seen.append([(stream.tokens, stream.read(), stream.result) for stream in streams])
        if step >= 40 and not batch:
            break
    seen += [stream.result.receipt for stream in streams] + [sequence.save() for sequence in sequences]
    return seen, np.sum([stream.drafts for stream in streams], axis=0)


@pytest.mark.parametrize("index", range(4))
def test_every_step_shows_the_same_with_and_without_drafts(models, cheap, index):
    drafts = 0
    for seed in range(12 * index, 12 * index + 12):
        plain, none = history(models[0], seed, speculate=False)
        seen, counts = history(models[index], seed, speculate=True)
        assert seen == plain, f"seed {seed}"
        assert not none.any()
        drafts += counts
    checked, kept = drafts
    assert kept > 5 and (kept > 0.9 * checked if index == 1 else kept < checked)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "repetition_penalty": 1.5, "top_k": 20, "seed": 3}])
def test_a_perfect_draft_is_always_kept_and_saves_passes(models, varied, cheap, options):
    model = models[1]
    expected = opened(varied).generate([1, 2], speculate=False, logprobs=True, **LONG, **options)
    stream = model.generate([1, 2], stream=True, logprobs=True, **LONG, **options)
    assert stream.wait() == expected
    assert stream.drafts.checked == stream.drafts.kept > 30


def test_a_batch_saves_passes_too(tiny, cheap):
    model, prompts = opened(tiny), [REPEATING, REPEATING[1:], [7] * 9]
    with passes() as plain:
        expected = model.generate_batch(prompts, speculate=False, **LONG)
    with passes() as drafted:
        assert model.generate_batch(prompts, **LONG) == expected
    assert len(plain) == 40 and len(drafted) < 20


@pytest.mark.parametrize("index", [0, 1, 2])
def test_ctrl_c_in_any_pass_of_either_model_loses_nothing(models, cheap, index):
    model, prompts, options = models[index], [REPEATING, [5]], LONG | {"repetition_penalty": 0.5, "max_tokens": 20}
    expected = model.generate_batch(prompts, speculate=False, **options)
    for slices in range(2, 7):
        batch = model.batch()
        streams, interrupts = [batch.add(prompt, **options) for prompt in prompts], 0
        while batch:
            try:
                with passes(interrupt_at=slices if interrupts < 4 else None):
                    streams[0].wait(), streams[1].wait()
            except KeyboardInterrupt:
                interrupts += 1
        assert [stream.result for stream in streams] == expected and interrupts


def test_a_sequence_ends_where_the_reply_does(models, cheap):
    model, sequence = models[1], models[1].sequence()
    text = model.generate([1, 2], **LONG).text
    stop = next(character for character in text[8:] if character.isascii() and character not in text[:8])
    out = model.generate([1, 2], sequence=sequence, stop=stop, **LONG)
    assert out.finish_reason == "stop" and sequence.tokens == [1, 2, *out.tokens[:-1]]
    assert same(sequence.logits, model.logits(sequence.tokens)[-1])
    assert same(sequence.feed([9]), model.logits(sequence.tokens)[-1])


def test_no_request_runs_out_of_memory_for_the_sake_of_drafts(tiny, cheap, monkeypatch):
    expected = opened(tiny).generate([1], **LONG | {"max_tokens": 400})
    stream = with_room(tiny, 20, monkeypatch).generate([1], stream=True, **LONG | {"max_tokens": 400})
    with pytest.raises(MemoryError):
        stream.wait()
    assert stream.tokens == expected.tokens[:320] and stream.drafts.kept


@pytest.mark.parametrize("starved", ["draft", "main"])
def test_a_pass_without_scratch_goes_on_without_drafts(models, cheap, monkeypatch, starved):
    def run_slice(self, count):
        is_draft = self._engine is not models[2]._engine
        if is_draft if starved == "draft" else not is_draft and self.rows > 1:
            refusals.append(self.rows)
            raise MemoryError
        real(self, count)

    real, refusals, expected = Pass._run_slice, [], models[0].generate([1], **LONG)
    monkeypatch.setattr(Pass, "_run_slice", run_slice)
    assert models[2].generate([1], **LONG) == expected and len(refusals) == 1


def test_the_draft_model_reads_a_conversation_once(varied, cheap):
    model, prompt = intattn.load(varied, draft=varied), token_ids(50)
    model.generate(prompt, max_tokens=6, stop_tokens=())
    with passes() as rows:
        model.generate([*prompt, 1, 2], max_tokens=6, stop_tokens=())
    assert max(rows) < 16


# ---- How many ----


def test_wrong_guesses_and_dear_ones_bring_drafts_down_to_none(tmp_path, monkeypatch):
    main = save_llama(tmp_path / "main", tied=False)
    useless = save_llama(tmp_path / "useless", seed=9, tied=False, num_hidden_layers=1)

    def checked(draft, per_draft, draft_pass):
        set_costs(monkeypatch, per_draft, draft_pass)
        stream = intattn.load(main, draft=draft).generate([1], stream=True, temperature=1, **LONG | {"max_tokens": 300})
        with passes() as rows:
            stream.wait()
        return stream.drafts.checked, len(rows) - 300

    assert checked(main, 0.1, 0.1)[0] > 200
    assert checked(main, 1.0, 0.1) == checked(main, 0.5, 1.0) == (0, 0)
    drafts, draft_passes = checked(useless, 0.2, 0.2)
    assert 0 < drafts < 30 and draft_passes < 60


def test_costs_follow_the_clock_and_shrug_off_a_stall():
    cost = PassCost()
    for plain, per_draft in ((0.1, 0.002), (0.02, 0.015)):
        for index in range(300):
            drafts = index % 5
            cost.observe(1, drafts, 60 if index == 220 else plain + drafts * per_draft)
        assert cost.plain == pytest.approx(plain, rel=0.2) and cost.per_draft == pytest.approx(per_draft, rel=0.5)


class Sure:
    def __init__(self, chance):
        self.guess = lambda drafts: Guess(0, Chance(chance)) if chance else None


@pytest.mark.parametrize(
    ("requests", "counts"),
    [
        ([(1.0, 1, 99)], [MAX_DRAFTS]),
        ([(1.0, 1, 3)], [3]),  # its end is near
        ([(0.5, 1, 99)], [2]),
        ([(0.05, 1, 99)], [0]),
        ([(1.0, 1, 99), (0, 1, 99)], [0, 0]),  # the batch needs the next pass anyway
        ([(0.5, 1, 99), (0, 9, 99)], [2, 0]),  # unless that mate has tokens in hand
    ],
)
def test_drafts_go_where_they_save_a_pass(tiny, monkeypatch, requests, counts):
    set_costs(monkeypatch, 0.1, 0)
    speculator = speculation.Speculator(opened(tiny)._runner, None)
    speculator.observe(len(requests), 0, 1.0)
    draftings = [Drafting(Sure(chance), None, lead, room) for chance, lead, room in requests]
    speculator.fill(draftings)
    assert [len(drafting.tokens) for drafting in draftings] == counts


def test_lookup_prefers_the_longest_match_and_then_the_latest():
    tokens = as_tokens([1, 2, 3, 9, 2, 4, 7, 1, 2])
    lookup = Lookup(tokens)
    assert [lookup.guess(drafts).token for drafts in ([], [3], [8, 2])] == [3, 9, 4] and lookup.guess([8]) is None
    chance = lookup.guess([]).chance
    before = chance.value
    tokens.append(5)
    assert lookup.guess([1, 2]).token == 5 and chance.value < before


# ---- The draft model ----


def test_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "stranger")
    tokenizer = json.loads((other / "tokenizer.json").read_bytes())
    (other / "tokenizer.json").write_text(json.dumps(tokenizer, indent=1))
    assert intattn.load(tiny, draft=other).draft.name == str(other)
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    bare = save_llama(tmp_path / "stranger without text", tokenizer=False, vocab_size=300)
    for draft in (other, bare):
        with pytest.raises(ValueError, match=r"draft '.*stranger.*' has another vocabulary than"):
            intattn.load(tiny, draft=draft)
    with pytest.raises(TypeError, match="draft must be a Model"):
        intattn.load(tiny, draft=3)


def test_a_draft_is_in_no_receipt_but_survives_a_pickle(models):
    model = pickle.loads(pickle.dumps(models[2]))
    assert model.draft.digest == models[2].draft.digest and model.digest == models[0].digest
    assert model.generate([1], **LONG).receipt == models[0].generate([1], speculate=False, **LONG).receipt

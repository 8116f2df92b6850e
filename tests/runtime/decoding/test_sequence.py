import pickle

import numpy as np
import pytest

import intattn
from intattn.runtime.engine import budget, runner
from tests.checkpoints import VOCAB, save_llama, token_ids
from tests.runtime.generating import opened, passes, same

IDS = token_ids(450)


def test_any_split_and_any_rewind_give_the_same_logits(tiny):
    model = opened(tiny)
    whole = model.logits(IDS[:130])
    assert whole.dtype == np.int32 and whole.shape == (130, VOCAB)
    singly, halves, rewound = model.sequence(), model.sequence(), model.sequence()
    assert same([singly.feed([token]) for token in IDS[:130]], whole)
    assert same([halves.feed(IDS[:63]), halves.feed(IDS[63:130])], whole[[62, 129]])
    rewound.feed(IDS[:70] + token_ids(300, seed=1))
    rewound.rewind(70)
    assert same(rewound.logits, whole[69])
    assert same(rewound.feed(IDS[70:130]), whole[129])
    assert rewound.tokens == IDS[:130]


def test_forks_and_rewinds_never_disturb_each_other(tiny):
    model, rng = opened(tiny), np.random.default_rng(0)
    sequences = [model.sequence()]
    for step in range(200):
        sequence = sequences[rng.integers(len(sequences))]
        action = rng.integers(4)
        if action == 0:
            sequences = [*sequences[-5:], sequence.fork()]
        elif action == 1:
            sequence.rewind(max(len(sequence) - int(rng.integers(20)), 0))
        else:
            logits = sequence.feed(token_ids(rng.integers(1, 20), seed=step))
            assert same(logits, model.sequence().feed(sequence.tokens))


def test_a_feed_can_be_sliced_by_layers(tiny):
    model = opened(tiny, threads=2)
    sequence = model.sequence()
    feed, calls = sequence.begin(IDS), 1
    while (logits := feed.step(layers=1)) is None:
        calls += 1
        assert len(sequence) == 0
    assert calls == 3 * model.config.layers  # three chunks
    assert same(logits, model.logits(IDS)[-1]) and len(sequence) == len(IDS)
    overtaken = sequence.begin([1])
    overtaken.step(layers=1)
    sequence.feed([2])
    for over in (feed, overtaken):
        with pytest.raises(ValueError, match="this feed is over"):
            over.step()


@pytest.mark.parametrize("slices", [1, 3, 5, 9])
def test_slow_prefills_run_layer_by_layer_and_an_interrupt_changes_nothing(tiny, monkeypatch, slices):
    model = opened(tiny, threads=2)
    monkeypatch.setattr(runner, "_SLICE_NANOSECONDS", 0)
    sequence = model.sequence()
    sequence.feed(IDS[:21])
    before = sequence.save()
    with passes(interrupt_at=slices), pytest.raises(KeyboardInterrupt):
        sequence.feed(token_ids(400, seed=2))
    assert sequence.save() == before
    assert same(sequence.feed(IDS[21:40]), model.logits(IDS[:40])[-1])


def test_pages_are_reused_and_the_prefix_cache_is_bounded(tiny, monkeypatch):
    limit = opened(tiny)._engine.weight_bytes + 400_000  # a quarter of what the weights leave is 14 pages
    with monkeypatch.context() as patch:
        patch.setattr(budget, "memory_limit", lambda: limit)
        model = intattn.load(tiny)
    for seed in range(40):
        model.sequence().feed(token_ids(100, seed))
        model.generate(token_ids(100, seed), max_tokens=2)
        next(model.generate("abandoned", stream=True, max_tokens=20), None)
    assert model._engine.groups.full.pages <= 32
    with passes() as rows:
        model.generate(token_ids(100, 39), max_tokens=1)
        model.generate(token_ids(100, 0), max_tokens=1)
    assert rows == [4, 100]


def test_callers_arrays_are_not_kept(tiny):
    sequence, ids = opened(tiny).sequence(), np.array(IDS[:5])
    logits = sequence.feed(ids)
    before = sequence.save()
    ids[:], logits[:], sequence.logits[:] = 0, 0, 0
    assert sequence.save() == before


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([], ValueError, "is empty"),
        ([1, VOCAB], ValueError, f"token id {VOCAB}, out of range"),
        ([-1], ValueError, "token id -1, out of range"),
        ([2**70], TypeError, "must hold integers"),
        ([1.0], TypeError, "must hold integers"),
        ([[1, 2]], ValueError, "flat list"),
        (b"ab", TypeError, "must be token ids"),
        ([1] * 513, ValueError, "513 tokens, but the model's context is 512"),
    ],
)
def test_bad_ids_are_refused(tiny, ids, error, message):
    model = opened(tiny)
    for call in (model.logits, model.score, model.sequence().feed, model.generate):
        with pytest.raises(error, match=message):
            call(ids)


def test_misuse_of_a_sequence_is_refused(tiny):
    sequence = opened(tiny).sequence()
    with pytest.raises(ValueError, match="no logits"):
        _ = sequence.logits
    sequence.feed(IDS)
    with pytest.raises(ValueError, match="context is 512"):
        sequence.feed(IDS)
    with pytest.raises(ValueError, match="length must be between 0 and 450"):
        sequence.rewind(451)
    with pytest.raises(ValueError, match="layers must be"):
        sequence.begin([1]).step(0)
    with pytest.raises(TypeError, match="use save"):
        pickle.dumps(sequence)


@pytest.mark.parametrize("kept", [1, 16, 17, 21])
@pytest.mark.parametrize("forked", [False, True])
def test_reading_a_rewound_sequence_leaves_its_feed_under_way(tiny, kept, forked):
    model, new = opened(tiny), token_ids(200, seed=3)
    sequence = model.sequence()
    sequence.feed(IDS[:40])
    other = sequence.fork() if forked else None
    sequence.rewind(kept)
    feed, expected = sequence.begin(new), model.logits(IDS[:kept] + new)
    feed.step(layers=1)
    assert same(sequence.logits, expected[kept - 1])
    assert model.restore(sequence.save()).tokens == sequence.fork().tokens == IDS[:kept]
    assert same(feed.step(), expected[-1])
    assert other is None or same(other.feed([1]), model.logits([*IDS[:40], 1])[-1])


def test_a_token_copies_neither_the_tokens_before_it_nor_often_their_pages(tmp_path):
    model = intattn.load(save_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=9000))
    sequence, pasts = model.sequence(), []
    sequence.feed(token_ids(8000))
    for token in token_ids(400):
        sequence.feed([token])
        pasts.append(sequence._state.past)
    assert len({id(past.log) for past in pasts}) == len({id(past.full) for past in pasts}) == 1
    assert pasts[0].tokens.tolist() == token_ids(8000) + token_ids(1)

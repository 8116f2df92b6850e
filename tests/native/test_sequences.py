from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

import intattn
from intattn.golden.conversions import spoilt_models
from intattn.golden.models import export_source
from intattn.runtime.engine import pages
from intattn.runtime.formats.saved_state import Extent, Owner, read_state, write_state
from tests.checkpoints import FAMILIES, LATER_FAMILIES
from tests.native.api import C_TIERS, CModel, StatusError, ffi, generate, lib, ok, refused
from tests.native.forgery import Forgery
from tests.runtime.generating import opened, same

IDS = np.random.default_rng(0).integers(0, 150, 700).tolist()
FITTED = [("llama", "fit8"), ("qwen3", "fit6"), ("mistral", "fit4")]
PLAIN = [(family, "int8") for family in FAMILIES]
EVEN = [(family, "even8", "fast") for family in LATER_FAMILIES] + [("qwen3", "even8", "int8")]
EVEN += [("gpt2", "fit4", "fast"), ("qwen3_moe", "fit6", "int8")]
EVEN += [("lfm2", "fit8", "fast"), ("qwen3_5_moe_text", "fit6", "fast"), ("gemma4_text", "fit4", "fast")]
MODELS = EVEN + [(*model, "int8") for model in PLAIN + FITTED] + [(*model, "fast") for model in (*PLAIN, FITTED[1])]


@pytest.mark.parametrize(("family", "weights", "precision"), MODELS)
def test_every_family_and_format_gives_pythons_logits_states_and_digests(family, weights, precision, small):
    path = small(family, weights, precision, **({} if weights == "int8" else {"max_position_embeddings": 40}))
    python = opened(path)
    theirs = python.sequence()
    theirs.feed(IDS[:35])
    for threads, tier in enumerate(C_TIERS, 1):
        model = CModel(path if threads % 2 else path.read_bytes(), tier, threads)
        assert ffi.string(model.facts.digest).decode() == python.digest
        assert ffi.string(model.facts.weights).decode() == weights
        assert ffi.string(lib.intattn_model_precision(model.handle)).decode() == precision
        sequence = model.sequence()
        assert sequence.save() == python.sequence().save()
        assert same(sequence.feed_all_logits(IDS[:35]), python.logits(IDS[:35]))
        assert sequence.save() == theirs.save()
        restored = model.restore(memoryview(b"-" + theirs.save())[1:])  # at an odd address
        assert restored.tokens() == IDS[:35] and same(restored.logits(), theirs.logits)
        assert same(restored.feed(IDS[35:37]), python.logits(IDS[:37])[-1])
        for temperature in (0, 1.5):
            out = python.generate(IDS[:9], max_tokens=8, temperature=temperature, seed=2**64 - 1)
            expected = out.tokens, out.finish_reason, out.digest
            assert generate(model, IDS[:9], max_tokens=8, temperature=temperature, seed=2**64 - 1) == expected


@pytest.mark.parametrize("precision", ["int8", "fast"])
@pytest.mark.parametrize("index", range(len(spoilt_models())))
def test_each_of_the_trials_findings_gives_pythons_logits(index, precision, tmp_path):
    path = export_source(tmp_path / "model", spoilt_models()[index], "even8", precision)
    assert same(CModel(path).sequence().feed_all_logits(IDS[:16]), opened(path).logits(IDS[:16]))


LONG_IDS = np.random.default_rng(0).integers(0, 150, 2500).tolist()


@pytest.mark.parametrize("precision", ["int8", "fast"])
@pytest.mark.parametrize(
    "family", ["qwen2", "gemma3_text", "gpt2", "qwen3_moe", "mistral", "lfm2", "qwen3_5_text", "gemma4_text"]
)
def test_any_mix_of_feeds_rewinds_and_restores_gives_the_same_logits(family, precision, small):
    """Long enough for a window's ring to go round, and with rewinds to before all that it holds."""
    path, rng = small(family, precision=precision, max_position_embeddings=2500), np.random.default_rng(1)
    model, expected = CModel(path), opened(path).logits(LONG_IDS)
    sequence = model.sequence()
    while (start := len(sequence)) < 2500:
        end, way = min(start + rng.choice([1, 2, 17, 210, 700]), 2500), rng.integers(4)
        if way == 0:
            assert same(sequence.feed_all_logits(LONG_IDS[start:end]), expected[start:end])
        elif way == 1:
            sequence.feed([1] * (end - start))  # leaves other keys behind
            sequence.rewind(start)
            sequence.feed(LONG_IDS[start:end])
        else:  # a feed that is read beside, and then goes on or is abandoned
            before = sequence.save()
            sequence.begin(LONG_IDS[start:end] if way == 2 else [1] * (end - start))
            sequence.step(tokens=end - start - 1) if end - start > 1 else None
            assert sequence.step(layers=1) is None and sequence.save() == before
            sequence.step() if way == 2 else sequence.feed(LONG_IDS[start:end])
        if end < 2500:
            sequence.rewind(max(end - rng.choice([0, 0, 1, 1, 20, 20, 600]), 1))
        if not rng.integers(4):
            sequence = model.restore(sequence.save())
        assert not rng.integers(3) or same(sequence.logits(), expected[len(sequence) - 1])
    theirs = opened(path).sequence()
    theirs.feed(LONG_IDS)
    assert sequence.save() == theirs.save()


@pytest.mark.parametrize(
    ("layers", "tokens", "steps"),
    [
        (None, None, 1),
        (1, None, 4),
        (3, None, 2),
        (None, 1, 200),
        (None, 64, 4),
        (None, 200, 1),
        (1, 50, 8),
        (9, 7, 29),
    ],
)
def test_steps_keep_to_their_budget_as_pythons_do(layers, tokens, steps, small):
    python = opened(small("llama"), threads=2)  # two layers, and passes of 192 tokens
    ours = CModel(small("llama")).sequence()
    ours.begin(IDS[:200])
    theirs = python.sequence()
    for sequence, feed in ((ours, ours), (theirs, theirs.begin(IDS[:200]))):
        for step in count(1):
            assert len(sequence) == 0
            if (logits := feed.step(layers, tokens)) is not None:
                assert step == steps and same(logits, python.logits(IDS[:200])[-1]) and len(sequence) == 200
                break


def test_a_feed_under_way_survives_reading_and_is_abandoned_by_a_change(small):
    sequence, expected = CModel(small("llama")).sequence(), opened(small("llama")).logits(IDS[:30])
    sequence.feed(IDS[:12])
    before = sequence.save()
    sequence.feed([5])
    sequence.rewind(12)
    sequence.begin(IDS[12:30])
    assert sequence.step(1, 4) is None and sequence.save() == before
    assert same(sequence.step(), expected[29])
    for change in (lambda: sequence.rewind(5), lambda: sequence.feed(IDS[5:7])):
        sequence.begin([1, 2, 3])
        sequence.step(1)
        change()
        with refused("ALREADY_OVER"):
            sequence.step()
    assert same(sequence.logits(), expected[6])


def test_a_sequence_may_be_fed_its_own_tokens_while_it_grows(small):
    sequence = CModel(small("qwen2", max_position_embeddings=700)).sequence()
    sequence.feed(IDS[:200])
    ok(lib.intattn_sequence_feed(sequence.handle, lib.intattn_sequence_tokens(sequence.handle), 200))
    assert sequence.tokens() == 2 * IDS[:200]


def test_threads_share_a_model(small):
    model = CModel(small("gemma2"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: generate(model, IDS[: n + 1], max_tokens=20)[2], range(12)))
    assert results == [opened(small("gemma2")).generate(IDS[: n + 1], max_tokens=20).digest for n in range(12)]


def test_a_refused_call_leaves_the_sequence_as_it_was(small):
    model = CModel(small("llama"))
    sequence = model.sequence()
    with refused("BAD_ARGUMENT"):
        sequence.logits()
    sequence.feed(IDS[:5])
    before = sequence.save()
    for status, call in (
        ("BAD_TOKEN", lambda: sequence.feed([1, 150])),
        ("BAD_TOKEN", lambda: sequence.feed_all_logits([-1])),
        ("BAD_ARGUMENT", lambda: sequence.feed([])),
        ("PAST_CONTEXT", lambda: sequence.feed(IDS[:252])),
        ("PAST_CONTEXT", lambda: model.sequence(257)),
        ("BAD_ARGUMENT", lambda: model.sequence(-1)),
        ("BAD_ARGUMENT", lambda: sequence.rewind(6)),
        ("BAD_ARGUMENT", lambda: sequence.rewind(-1)),
        ("BAD_ARGUMENT", lambda: sequence.step(-1)),
        ("BAD_ARGUMENT", lambda: sequence.save(short_by=1)),
        ("BAD_TOKEN", lambda: model.token_bytes(150)),
    ):
        with refused(status):
            call()
    assert sequence.save() == before


def test_a_state_that_is_not_whole_or_not_this_models_is_refused_by_cause(small):
    model = CModel(small("llama"))
    sequence = model.sequence()
    sequence.feed(IDS[:3])
    blob = sequence.save()
    for status, damaged in (
        *(("TRUNCATED", blob[:size]) for size in (0, 5, 87, 88, len(blob) - 1)),
        ("CORRUPTED", blob + b"\0"),
        ("CORRUPTED", blob[:900] + bytes([blob[900] ^ 1]) + blob[901:]),
        ("WRONG_FORMAT", b"{}" + blob),
        ("NEWER_VERSION", blob[:8] + b"\3" + blob[9:]),
        ("CORRUPTED", blob[:8] + b"\2" + blob[9:]),
        ("NEWER_VERSION", blob[:12] + b"\2" + blob[13:]),
        ("PAST_CONTEXT", blob[:48] + b"\xff" * 8 + blob[56:]),
        ("OTHER_MODEL", opened(small("qwen2")).sequence().save()),
    ):
        with refused(status):
            model.restore(damaged)


@pytest.mark.parametrize(
    ("family", "precision"),
    [("mistral", "int8"), ("qwen2", "int8"), ("qwen3", "int8"), ("mistral", "fast"), ("qwen3_5_text", "fast")],
)
def test_under_a_valid_checksum_c_accepts_just_the_states_that_python_does(family, precision, small):
    path = small(family, "int8", precision)
    python, model, rng = opened(path), CModel(path), np.random.default_rng(2)
    sequence = python.sequence()
    sequence.feed(IDS[:2])
    body, verdicts = sequence.save()[:-32], set()
    for case in range(600):
        forged = bytearray(body)
        place = len(body) - 1 - rng.integers(32) if case % 3 else rng.integers(8, len(body))  # the steps come last
        forged[place] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)])
        blob = bytes(forged) + blake3(forged).digest()
        try:
            expected = python.restore(blob).save()
        except ValueError:
            with pytest.raises(StatusError):
                model.restore(blob)
            verdicts.add(False)
        else:
            assert model.restore(blob).save() == expected
            verdicts.add(True)
    assert verdicts == {False, True}


def test_a_fast_export_with_amendments_has_pythons_digests(export):
    path = export(Path(__file__).parents[1] / "release/fixtures/second/amended.export", "fast")
    model, python = CModel(path), opened(path)
    assert ffi.string(model.facts.digest).decode() == python.full_digest
    assert ffi.string(model.facts.export_digest).decode() == python.identity.export
    for precision, version, status in (
        ("int8", 3, "CORRUPTED"),
        (None, 2, "CORRUPTED"),
        ("faster", 3, "NEWER_VERSION"),
    ):
        forgery = Forgery(path)
        del forgery.fields["precision"]
        forgery.fields |= {"format": version} | ({"precision": precision} if precision else {})
        with refused(status):
            CModel(forgery.with_checksum())


def test_c_balances_extreme_gains_as_python_does(small, tmp_path):
    forgery, rng = Forgery(small("qwen3", "int8", "fast")), np.random.default_rng(4)
    for name, tensor in forgery.tensors.items():
        if name.endswith(("q_norm.codes", "k_norm.codes")):
            tensor[:] = rng.choice([0, 0, 1, -3, 2**29 + 1, -(2**30), 2**30], len(tensor))
        elif name.endswith("ratios"):
            tensor[:] = rng.choice([0, 1, 2**30, 2**31], len(tensor))
    (tmp_path / "forged").write_bytes(forgery.with_digests())
    expected = intattn.load(tmp_path / "forged").logits(IDS[:20])
    assert same(CModel(tmp_path / "forged").sequence().feed_all_logits(IDS[:20]), expected)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_the_extremes_that_a_fast_state_may_hold_end_alike_on_every_tier(family, small):
    def outcome(feed, ids):
        """None where a score is past attention's limit, which a softcap prevents."""
        with suppress(StatusError, ValueError):
            return np.atleast_2d(feed(ids))[-1].tolist()
        return None

    path, rng = small(family, "int8", "fast"), np.random.default_rng(3)
    reference, refusals = opened(path, tier="numba"), set()
    models = [CModel(path, tier) for tier in C_TIERS]
    sequence = opened(path).sequence()
    sequence.feed(IDS[:70])
    for _ in range(6):
        tokens, logits, layers, _ = read_state(reference._owner, bytearray(sequence.save()))
        for stored in layers.keys:
            for array, extremes in (
                (stored.keys, [-127, 127]),
                (stored.values, [-127, 127]),
                (stored.key_steps, [112 << 16 | 8, 505 << 16 | 15, 912 << 16 | 15]),
                (stored.value_steps, [8192, 2**15, 58427]),
            ):
                array[...] = rng.choice(rng.choice(extremes, 2), array.shape)
        blob = write_state(reference._owner, tokens, logits, layers)
        for ids in (IDS[70:71], IDS[70:87]):
            expected = outcome(reference.restore(blob).feed, ids)
            # All logits, since otherwise C's last layer leaves out rows that the reference might refuse.
            assert all(outcome(model.restore(blob).feed_all_logits, ids) == expected for model in models)
            refusals.add(expected is None)
    assert refusals == ({False} if family == "gemma2" else {False, True})


@pytest.mark.hub
def test_the_default_model_gives_pythons_digest_and_bytes(smol, export):
    model, prompt = CModel(export(smol.name)), smol.encode("The capital of France is")
    out = smol.generate(prompt, max_tokens=12, temperature=0.8, top_p=0.9, top_k=50)
    assert generate(model, prompt, max_tokens=12, temperature=0.8, top_p=0.9, top_k=50)[2] == out.digest
    assert b"".join(map(model.token_bytes, out.tokens)).decode() == out.text
    assert intattn.load(export(smol.name)).digest == smol.digest


@pytest.mark.parametrize("length", [100, 1500])
def test_a_first_version_state_with_all_of_a_windows_keys_restores(length, small, monkeypatch):
    """As the releases before windows were freed wrote it."""
    path = small("gemma3_text", max_position_embeddings=2500)
    with monkeypatch.context() as patch:
        patch.setattr(pages, "MAX_FREE_REWIND", length)
        patch.setattr(Owner, "extent", lambda owner, count: Extent(1, count, 0))
        (sequence := intattn.load(path).sequence()).feed(LONG_IDS[:length])
        blob = sequence.save()
    expected, newer = opened(path).logits(LONG_IDS[: length + 1]), sequence.save()
    assert (blob[8], newer[8]) == (1, 2) and len(newer) < len(blob)
    for model in (opened(path), CModel(path)):
        restored = model.restore(blob)
        assert restored.save() == newer and same(restored.feed([LONG_IDS[length]]), expected[-1])
        restored.rewind(50)
        assert same(restored.feed([LONG_IDS[50]]), expected[50])

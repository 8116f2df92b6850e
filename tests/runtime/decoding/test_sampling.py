import math
import struct
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from blake3 import blake3

import intattn
from intattn import tiers
from intattn.fixed import rnd, scale_pair
from intattn.runtime.decoding.sampling import Sampler, log_probability
from intattn.runtime.decoding.settings import Settings
from tests.checkpoints import token_ids
from tests.runtime.generating import SAMPLED, opened

BACKEND = tiers.backend(None)


def by_the_manual(logits, context, s, reply, allowed):
    """docs/generation.md step by step, with none of the sampler's short cuts."""
    z, penalty = dict(enumerate(logits.tolist())), Fraction(rnd(Fraction(s.repetition_penalty) * 2**16), 2**16)
    for token in set(context):
        z[token] = max(min(rnd(z[token] / penalty if z[token] > 0 else z[token] * penalty), 2**30), -(2**30))
    for token in z:
        count, bias = reply.count(token), dict(s.logit_bias).get(token, 0)
        b, p, f = (rnd(Fraction(nats) * 2**16) for nats in (bias, s.presence_penalty, s.frequency_penalty))
        z[token] = max(min(z[token] + b - p * (count > 0) - f * count, 2**30), -(2**30))
    ranked = sorted(allowed, key=lambda token: (-z[token], token))
    if not s.temperature:
        return ranked[0]
    ids = ranked[: s.top_k or None]
    scale = scale_pair(min(Fraction(1, 2**16) / Fraction(s.temperature), 64))
    weights, total = BACKEND.token_weights(np.array([z[token] for token in ids], np.int32), scale)
    w = dict(zip(ids, weights.tolist(), strict=True))
    ids.sort(key=lambda token: (-w[token], token))
    needed = math.ceil(Fraction(total * rnd(Fraction(s.top_p) * 2**30), 2**30))
    count = next(n for n, mass in enumerate(accumulate(map(w.get, ids)), 1) if mass >= needed)
    kept = sorted(token for token in ids[:count] if w[token] >= rnd(Fraction(s.min_p) * 2**30))
    bits = int.from_bytes(blake3(b"intattn draw" + struct.pack("<QQ", s.seed, len(context))).digest()[:8], "little")
    target = bits * sum(map(w.get, kept)) >> 64
    return next(token for token, mass in zip(kept, accumulate(map(w.get, kept)), strict=True) if mass > target)


def test_the_sampler_is_the_one_in_the_manual():
    rng = np.random.default_rng(0)
    backends = [tiers.backend(tier) for tier in intattn.available_tiers()]
    choices = {"temperature": [0, 1e-300, 0.05, 0.7, 1, 1, 3, 1e6], "top_k": [0, 0, 1, 7, 300, 5000]}
    choices |= {"top_p": [1, 1, 0, 0.3, 0.9, 0.999], "min_p": [0, 0, 0.05, 1], "repetition_penalty": [1, 0.5, 1.3, 100]}
    choices |= {"presence_penalty": [0, 0, 0.7, -100], "frequency_penalty": [0, 0, 0.1, -2]}
    for case in range(600):
        size, grain = rng.choice([1, 5, 256, 700]), rng.choice([1, 1, 2**16, 2**28])  # coarse grains make ties
        logits = (np.rint(rng.normal(0, max(2**17 / grain, 2), size)) * grain).clip(-(2**30), 2**30).astype(np.int32)
        settings = Settings(seed=case, **{name: rng.choice(values).item() for name, values in choices.items()})
        context = rng.integers(0, size, 30).tolist()
        biases = {int(token): rng.uniform(-3, 3) for token in rng.integers(0, size, case % 4 * 9)}
        settings = replace(settings, logit_bias=tuple(sorted(biases.items())))
        allowed = sorted({*rng.integers(0, size, rng.choice([1, 40, 900])).tolist()}) if case % 3 == 1 else range(size)
        mask = sum(1 << token for token in allowed).to_bytes(-(-size // 8), "little")
        masks = SimpleNamespace(next_mask=lambda mask=mask: mask, consume=lambda _: None) if case % 3 == 1 else None
        sampler, ahead = (Sampler(backends[case % len(backends)], settings, context, masks) for _ in range(2))
        for _ in range(3):
            expected = by_the_manual(logits, context, settings, context[30:], allowed)
            assert sampler.next_token(logits) == expected, settings
            assert masks or ahead.token_after(context[30:], logits) == expected
            context = [*context, expected]


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize("given", [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.1}])
def test_frequencies_match_the_float_distribution(given, across):
    logits, draws = np.rint(np.random.default_rng(1).normal(0, 2**16, 24)).astype(np.int32), 5000
    p = np.exp(logits / 2**16 / 0.8)
    p /= p.sum()
    above = p[None] > p[:, None]
    p *= (
        (above.sum(1) < given.get("top_k", 24))
        & (above @ p < given.get("top_p", 1))
        & (p >= given.get("min_p", 0) * p.max())
    )
    expected = draws * p / p.sum()
    samplers = [Sampler(BACKEND, Settings(temperature=0.8, seed=0, **given), [0])] * draws
    if across == "seeds":
        samplers = [Sampler(BACKEND, Settings(temperature=0.8, seed=seed, **given), [0]) for seed in range(draws)]
    counts = np.bincount([sampler.next_token(logits) for sampler in samplers], minlength=24)
    kept = p > 0
    freedom = kept.sum() - 1
    assert not counts[~kept].any()
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("spread", [0, 0.01, 3, 2000])
def test_log_probabilities_are_near_the_real_ones(spread):
    logits = np.rint(np.random.default_rng(2).normal(0, spread * 2**16, 50_000)).astype(np.int32)
    exact = logits / 2**16 - np.logaddexp.reduce(logits / 2**16)
    for token in (0, 1, int(logits.argmax()), int(logits.argmin())):
        assert log_probability(BACKEND, logits, token) == pytest.approx(exact[token], abs=1e-4)


def test_generation_and_score_give_equal_log_probabilities(tiny):
    model, prompt = opened(tiny), token_ids(190)
    out = model.generate(prompt, logprobs=True, **SAMPLED)
    scores = model.score(prompt + out.tokens)
    assert len(scores) == 201 and scores[189:].tolist() == out.logprobs
    nats = model.logits(prompt) * model.logit_scale
    assert scores[:189] == pytest.approx((nats[range(189), prompt[1:]] - np.logaddexp.reduce(nats, 1)[:-1]), abs=1e-4)
    assert model.score([1]).shape == (0,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, math.nan, math.inf, "1", None, 10**400)],
        *[("seed", value) for value in (-1, 2**64, 1.5, True)],
        *[("stop", value) for value in ("", [1], b"a", ["a"] * 65, "\ud800", 3)],
        *[("stop_tokens", value) for value in ([-1], [9999], 2)],
        ("top_p", 1.1),
        ("top_k", -1),
        ("min_p", 2),
        ("max_tokens", -1),
        ("repetition_penalty", 0),
        ("temprature", 1),
    ],
)
def test_bad_settings_are_refused_by_name(tiny, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        opened(tiny).generate("a", stream=True, **{name: value})

import math
from types import SimpleNamespace

import numpy as np
import pytest

from intattn import tiers
from intattn.backend import DrawRule
from intattn.fixed import scale_pair
from intattn.runtime.decoding.sampling import Sampler
from intattn.runtime.decoding.settings import Settings
from intattn.runtime.formats.chain import first_link, hash_logits, next_link
from intattn.runtime.identity import Identity
from tests.native.api import C_TIERS, CModel, CSampler, generate, refused
from tests.runtime.generating import SAMPLED, opened

CHOICES = {
    "temperature": [0, -0.0, 5e-324, 2**-22, 2.3e-7, 0.05, 0.7, 1, 3, 1e6],
    "top_k": [0, 0, 1, 7, 300, 2**31 - 1],
    "top_p": [1, 1, 0, 0.3, 0.999],
    "min_p": [0, 0, 0.05, 1],
    "repetition_penalty": [1, 0.01, 1.3, 100],
    "presence_penalty": [0, -0.0, 0.7, -100],
    "frequency_penalty": [0, 0, 1e-300, -2],
    "seed": [0, 7, 2**64 - 1],
}
TEXTS = [{}, {"stop": ["é", "zz", "z", "é"]}, {"schema": '{"type":"null"}'}, {"regex": "é+"}, {"grammar": 'start: "a"'}]


# Rows of logits on both sides of BLAKE3's chunk, of a whole set of lanes, and of the batch of chunks.
@pytest.mark.parametrize("vocab", [5, 256, 257, 4096, 4700, 65536, 65537])
def test_tokens_and_links_are_pythons_under_any_settings(vocab, small):
    path = small("mistral", vocab_size=vocab, hidden_size=8, num_hidden_layers=1)
    models, rng = [CModel(path, tier) for tier in C_TIERS], np.random.default_rng(vocab)
    identity = Identity("", None, opened(path).digest, None)
    for case in range(60 if vocab < 5000 else 12):
        given = {name: values[rng.integers(len(values))] for name, values in CHOICES.items()} | TEXTS[case % 5]
        biases = {int(token): rng.choice([0, rng.uniform(-9, 9)]) for token in rng.integers(0, vocab, case % 4 * 5)}
        prompt, context = rng.integers(0, vocab, 1 + 30 * case % 200).tolist(), 250 if case % 7 == 0 else None
        allowed = (rng.random(vocab) < rng.random()) | (np.arange(vocab) == case % vocab)
        mask = np.packbits(allowed, bitorder="little").tobytes() if case % 3 == 1 else None
        masks = SimpleNamespace(next_mask=lambda mask=mask: mask, consume=lambda _: None) if mask else None
        settings = Settings.checked(given | {"logit_bias": biases}, vocab=vocab, stop_tokens=())
        theirs = Sampler(tiers.backend("numba"), settings, prompt, masks)
        ours = CSampler(models[case % len(models)], prompt, logit_bias=biases.items(), context=context or 0, **given)
        link = first_link(identity, settings.to_stored(), context, prompt)
        assert ours.digest() == link.hex(), given
        grain = rng.choice([1, 2**16, 2**28])  # coarse grains make ties
        logits = (np.rint(rng.normal(0, max(2**17 / grain, 2), vocab)) * grain).clip(-(2**30), 2**30).astype(np.int32)
        for _ in range(4):
            token = theirs.next_token(logits)
            link = next_link(link, hash_logits(logits), token, mask)
            assert (ours.next(logits, mask), ours.digest()) == (token, link.hex()), given


def test_every_tier_draws_what_the_reference_does_from_a_large_vocabulary():
    rng, reference = np.random.default_rng(0), tiers.backend("numba")
    for case in range(60):
        logits = (rng.normal(0, 2 ** rng.uniform(0, 19), 20_000) // 2 ** rng.integers(8)).astype(np.int32)
        logits = np.sort(logits) if case % 5 == 0 else logits
        shares = rng.choice([2**30, 2**30 - 1, 2**29, 0]), rng.choice([0, 0, 1, 2**24, 2**30])
        rule = DrawRule(
            scale_pair(2**-16 / rng.uniform(0.1, 3)), int(rng.choice([0, 1, 40, 156, 157, 19_999])), *map(int, shares)
        )
        for bits in (0, 2**64 - 1, int(rng.integers(2**63)) * 2):
            assert tiers.backend(C_TIERS[case % len(C_TIERS)]).choose(logits, rule, bits) == reference.choose(
                logits, rule, bits
            )


def test_a_reply_ends_where_pythons_does(tiny, export):
    python, model = opened(tiny), CModel(export(tiny))
    fourth = python.generate([1, 2], **SAMPLED).tokens[3]
    for prompt, settings in (
        ([1, 2], SAMPLED | {"stop_tokens": [271, fourth, 271]}),
        ([1, 2], SAMPLED | {"stop_tokens": [fourth], "max_tokens": 4}),
        ([1, 2], {"max_tokens": 0}),
        ([1] * 509, {}),
    ):
        out = python.generate(prompt, **settings)
        assert generate(model, prompt, **settings) == (out.tokens, out.finish_reason, out.digest)


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (-1e-9, 1.1e6, math.inf, math.nan, -math.nan)),
        *({name: value} for name in ("top_p", "min_p") for value in (-0.1, 1.0001)),
        *({"repetition_penalty": value} for value in (0, 0.0099, 100.1, -1)),
        *({name: value} for name in ("presence_penalty", "frequency_penalty") for value in (-100.1, 101, math.nan)),
        *({name: value} for name in ("max_tokens", "top_k", "context") for value in (-1, 2**31)),
        {"logit_bias": [(1, 1), (1, 2)]},
        {"logit_bias": [(1, 100.5)]},
        {"stop": [""]},
        {"stop": ["a"] * 65},
        {"stop": ["a"], "regex": "a"},
        {"schema": "{}", "regex": "a"},
    ],
    ids=str,
)
def test_settings_past_pythons_limits_are_refused(settings, small):
    with refused("BAD_ARGUMENT"):
        CSampler(CModel(small("llama")), [1], **settings)


def test_bad_tokens_logits_and_masks_are_refused_and_change_nothing(small):
    model, logits = CModel(small("llama")), np.arange(150)
    sampler = CSampler(model, [1], max_tokens=1)
    start = sampler.digest()
    for status, call in (
        ("BAD_TOKEN", lambda: CSampler(model, [150])),
        ("BAD_TOKEN", lambda: CSampler(model, [1], stop_tokens=[-1])),
        ("BAD_TOKEN", lambda: CSampler(model, [1], logit_bias=[(150, 1)])),
        ("BAD_ARGUMENT", lambda: CSampler(model, [])),
        ("PAST_CONTEXT", lambda: CSampler(model, [1] * 256)),
        ("BAD_ARGUMENT", lambda: sampler.next(logits + 2**30)),
        ("BAD_TOKEN_MASK", lambda: sampler.next(logits, bytes(19))),
        ("BAD_TOKEN_MASK", lambda: sampler.next(logits, b"\xff" * 19)),
    ):
        with refused(status):
            call()
    assert sampler.digest() == start and sampler.next(logits) == 149
    with refused("ALREADY_OVER"):
        sampler.next(logits)

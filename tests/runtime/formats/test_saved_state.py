import struct

import pytest
from blake3 import blake3

import intattn
from tests.checkpoints import ODD_WIDTHS, SLIDING_FAMILIES, VOCAB, save_checkpoint, save_llama, token_ids
from tests.runtime.generating import opened, same

IDS = token_ids(21)
# Offsets in the tiny model's blob of IDS, as the manual lays it out: 2 heads of 32 channels.
LOGITS = 56 + 4 * len(IDS)
KEYS = LOGITS + 4 * VOCAB
KEY_STEPS = KEYS + 2 * len(IDS) * 64
VALUE_STEPS = KEY_STEPS + len(IDS) * 8


def saved(model, ids=IDS):
    sequence = model.sequence()
    sequence.feed(ids)
    return sequence.save()


def forged(blob, offset, data):
    body = blob[:offset] + data + blob[offset + len(data) : -32]
    return body + blake3(body).digest()


@pytest.mark.parametrize("precision", ["int8", "fast"])
def test_bytes_are_the_same_on_every_tier_and_restore_on_any(tiny, precision):
    best = opened(tiny, precision=precision)
    blob, expected = saved(best), best.logits([*IDS, 5])
    for tier in intattn.available_tiers():
        model = opened(tiny, precision=precision, tier=tier)
        assert saved(model) == blob
        sequence = model.restore(bytearray(blob))
        assert sequence.tokens == IDS and sequence.save() == blob
        assert same([sequence.logits, sequence.feed([5])], expected[-2:])


@pytest.mark.parametrize(
    "settings",
    [{"family": family, "window": 8} for family in SLIDING_FAMILIES]
    + [ODD_WIDTHS | {"family": family} for family in ("llama", "qwen3")]
    + [ODD_WIDTHS | {"family": "qwen2", "large_biases": (300.0, 300.0)}],
)
def test_every_kind_of_store_is_saved_and_forked(tmp_path, settings):
    folder = save_checkpoint(tmp_path, **settings)
    for precision in ("int8", "fast"):
        model = intattn.load(folder, weights="int8", precision=precision)
        kinds = {precision, "wide"} if "large_biases" in settings else {precision}
        assert {layer.store.shape.arithmetic for layer in model._engine.layers} == kinds
        assert same(model.restore(saved(model)).fork().feed([5]), model.logits([*IDS, 5])[-1])


def test_a_fast_values_step_must_be_one_that_quantising_gives(tiny):
    model = opened(tiny, precision="fast")
    blobs = {
        step: forged(saved(model), VALUE_STEPS, struct.pack("<i", step))
        for step in (8192, 58427, 8191, 58428, 65536 + 8192, -1)
    }
    for step in (8192, 58427):
        assert model.restore(blobs[step]).save() == blobs.pop(step)
    for bad in (*blobs.values(), forged(saved(model), KEY_STEPS - 1, b"\x80")):
        with pytest.raises(ValueError, match="values of layer 0"):
            model.restore(bad)


def test_only_live_tokens_are_saved(tiny):
    model = opened(tiny)
    sequence = model.restore(saved(model, IDS + token_ids(40, seed=1)))
    sequence.rewind(len(IDS))
    assert sequence.save() == saved(model)
    sequence.rewind(0)
    assert sequence.save() == model.sequence().save()
    assert same(model.restore(sequence.save()).feed(IDS), model.logits(IDS)[-1])


def test_damaged_and_foreign_blobs_are_refused_before_any_page_is_taken(tiny, tmp_path):
    model, blob = intattn.load(tiny), saved(opened(tiny))
    word = struct.Struct("<i").pack
    cases = [(blob[:length], "truncated") for length in (0, 5, 60, 1000, len(blob) - 1)]
    cases += [
        (blob + b"\0", "extra bytes"),
        (b"PK" + blob[2:], "not an intattn saved state"),
        (blob[:KEYS] + bytes([blob[KEYS] ^ 1]) + blob[KEYS + 1 :], "checksum"),
        (saved(intattn.load(save_llama(tmp_path, seed=1))), "another model"),
        (forged(blob, 8, word(3)), "format version 3"),
        (forged(blob, 8, word(2)), "saves no 21 tokens in format 2"),
        (forged(blob, 12, word(2)), "arithmetic version 2"),
        (forged(blob, 48, b"\xff" * 8), "truncated"),
        (forged(blob, 56, word(VOCAB)), "token id"),
        (forged(blob, LOGITS, word(-(2**31))), "logits"),
        (forged(blob, KEYS, b"\x80"), "keys of layer 0"),
        (forged(blob, KEY_STEPS - 1, b"\x80"), "values of layer 0"),
        (forged(blob, VALUE_STEPS, word(512 << 16 | 1 << 15)), "values of layer 0"),
    ]
    steps = (0, -1, 512 << 16 | 16, 512 << 16 | 7, 913 << 16 | 8, 112 << 16 | 1, 1 << 30 | 512 << 16 | 8)
    cases += [(forged(blob, KEY_STEPS, word(step)), "keys of layer 0") for step in steps]
    for bad, message in cases:
        with pytest.raises(ValueError, match=message):
            model.restore(bad)
    with pytest.raises(TypeError, match="blob must be"):
        model.restore("state.bin")
    assert model._engine.groups.full.pages == 0


def test_a_forged_state_reaches_no_other_request(tiny):
    model = intattn.load(tiny)
    honest = model.generate(IDS, max_tokens=2, prefix_cache=False)
    sequence = model.restore(forged(saved(model), KEYS, b"\x7f" * 640))
    assert model.generate(IDS, max_tokens=2, sequence=sequence).digest != honest.digest
    assert model.generate(IDS, max_tokens=2) == honest

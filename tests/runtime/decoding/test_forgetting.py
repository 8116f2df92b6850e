"""Windows and states keep only what they need, and what they have forgotten costs little to get back."""

import struct

import pytest

import intattn
from intattn.runtime.engine.budget import Budget
from tests.checkpoints import CHAT_TEMPLATE, save_llama, save_tokenizer, token_ids
from tests.runtime.formats.test_saved_state import forged, saved
from tests.runtime.generating import SAMPLED, opened, passes, same

TINY = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, max_position_embeddings=2**17, tied=False)
ONLY_FORGETTING = {
    "mistral": dict(sliding_window=100),
    "lfm2": dict(full_attn_idxs=[]),
    "qwen3_5_text": dict(full_attention_interval=9),
}
QUIET = dict(max_tokens=40, stop_tokens=(), speculate=False)


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5_text", "gemma4_text"])
def folder(request, tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("forgetting"), model_type=request.param, **TINY)
    # A reply opens with a tag and starts with its thinking, and later turns show neither.
    template = CHAT_TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    save_tokenizer(
        folder,
        template=template.replace("message.content", "message.content[-4:] if loop.index0 % 2 else message.content"),
    )
    return folder


def fed_by(call):
    with passes() as rows:
        call()
    return sum(rows)


@pytest.mark.parametrize("family", ONLY_FORGETTING)
def test_memory_is_flat_from_10_000_to_100_000_tokens(tmp_path, family):
    folder = save_llama(tmp_path, model_type=family, num_hidden_layers=1, **TINY | ONLY_FORGETTING[family])
    model, sizes = intattn.load(folder, weights="int8"), []
    sequence = model.sequence()
    for count in (10_000, 90_000):
        for seed in range(count // 5000):
            sequence.feed(token_ids(5000, seed))
        sizes.append((model._engine.groups.bytes_held, len(sequence.save()) - 4 * len(sequence)))
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] < 1.5 * sizes[0][1]
    least = model._runner.pages.budget.bytes_for(10_000)
    assert intattn.load(folder, weights="int8", memory=least).generate(token_ids(10_000), **QUIET) == model.generate(
        token_ids(10_000), **QUIET
    )


@pytest.mark.parametrize("in_a_sequence", [False, True])
def test_a_chats_next_turn_reuses_the_last_although_its_reply_is_rewritten(folder, in_a_sequence):
    model, messages = intattn.load(folder), [{"role": "user", "content": "x" * 700}]
    options = QUIET | {"max_tokens": 400, "sequence": model.sequence() if in_a_sequence else None}
    out = model.chat(messages, **options)
    for turn in range(3):
        messages += [{"role": "assistant", "content": out.text}, {"role": "user", "content": "why" * (3 + 20 * turn)}]
        known = len(out.receipt["prompt"])
        with passes() as rows:
            out = model.chat(messages, **options)
        assert sum(rows) - 399 < len(out.receipt["prompt"]) - known + 32
    assert out == opened(folder).chat(messages, **options | {"sequence": None, "prefix_cache": False})


def test_a_reply_that_stays_as_it_was_is_not_computed_again(folder):
    model, prompt = intattn.load(folder), token_ids(500)
    reply = model.generate(prompt, **QUIET | {"max_tokens": 300}).tokens
    assert fed_by(lambda: model.generate([*prompt, *reply, 7], max_tokens=1)) <= 17


def test_the_third_prompt_with_a_shared_start_finds_a_snapshot_there(folder):
    model = intattn.load(folder)
    fed = [
        fed_by(lambda s=seed: model.generate(token_ids(400) + token_ids(900, s), max_tokens=1)) for seed in (1, 2, 3)
    ]
    assert fed == [1300, 1300, 900]


def test_a_rewind_to_a_documents_end_costs_little_and_one_to_anywhere_works(folder):
    model, document = opened(folder), token_ids(3000)
    sequence, expected = model.sequence(), model.logits([*document, 5])
    sequence.feed(document)
    for _ in range(2):
        for token in token_ids(400):
            sequence.feed([token])
        sequence.rewind(3000)
        assert fed_by(lambda: sequence.feed([5])) <= 200 and same(sequence.logits, expected[-1])
    sequence.rewind(700)
    assert same(sequence.logits, expected[699])


def test_a_restored_prompt_is_not_computed_again(folder):
    model, prompt = opened(folder), token_ids(900)
    blob = saved(model, prompt)
    assert blob[8] == 2
    assert fed_by(lambda: model.generate(prompt, max_tokens=1, sequence=model.restore(blob))) == 1
    assert fed_by(lambda: model.restore(blob).save()) == 0


def test_wrong_drafts_cost_a_state_only_its_right_ones_again(folder, always_drafting):
    model, prompt = opened(folder), [1, 2, 3] * 100
    options = SAMPLED | dict(temperature=1, max_tokens=100, logit_bias={1: 30, 2: 30, 3: 30}, prefix_cache=False)
    with passes() as rows:
        out = model.generate(prompt, **options)
    assert out == model.generate(prompt, speculate=False, **options) and 1 < max(rows[2:]) < 32


def test_verifying_is_a_prefill(folder):
    model = opened(folder)
    receipt = model.generate(token_ids(20), **QUIET | {"max_tokens": 300}).receipt
    with passes() as rows:
        model.verify(receipt)
    assert rows == [19, 192, 108]


def test_one_group_gives_its_memory_to_another_while_a_pass_is_under_way(folder):
    free = opened(folder)
    memory = free._runner.pages.budget.bytes_for(6000) + free._runner.pages.budget.bytes_for(600)
    model = intattn.load(folder, memory=memory)
    model.generate_batch([token_ids(300, seed) for seed in range(12)], **QUIET)
    held = [model.sequence() for _ in range(3)]
    for sequence in held:
        sequence.feed(token_ids(50))
    feed = (sequence := held.pop()).begin(token_ids(9))
    feed.step(layers=1)
    held.clear()
    epoch = model._runner.pages.epoch
    assert model.generate(token_ids(5900), **QUIET) == free.generate(token_ids(5900), **QUIET)
    assert model._runner.pages.epoch > epoch and model._engine.groups.bytes_held <= memory
    assert same(feed.step(), free.logits(token_ids(50) + token_ids(9))[-1])


def test_a_budget_must_hold_two_states(tmp_path):
    folder = save_llama(tmp_path, model_type="qwen3_5_text", **TINY)
    least = Budget(intattn.load(folder)._engine, None, 192).bytes_for(16)
    options = QUIET | {"max_tokens": 9}
    assert intattn.load(folder, memory=least).generate([1] * 7, **options) == opened(folder).generate(
        [1] * 7, **options
    )
    with pytest.raises(ValueError, match=f"memory must hold .* {least} bytes"):
        intattn.load(folder, memory=least - 1)


def test_a_state_out_of_range_is_refused(tmp_path):
    model = intattn.load(save_llama(tmp_path, model_type="qwen3_5_text", **TINY))
    blob, word = saved(model), struct.Struct("<i").pack
    grids = len(blob) - 32 - 4 * 3  # of the last layer, after four heads' units
    for place, number in ((grids, -1), (grids, 4097), (grids - 4, 2049), (grids - 8, 5), (grids - 36, 2**29 + 1)):
        with pytest.raises(ValueError, match="state of a layer is out of range"):
            model.restore(forged(blob, place, word(number)))
    with pytest.raises(ValueError, match="saves no 21 tokens in format 1"):
        model.restore(forged(blob, 8, word(1)))

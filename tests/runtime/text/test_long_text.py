"""A long text costs what is wanted of it, not its length."""

import numpy as np
import pytest

import intattn
from tests.checkpoints import BOS, TURN, byte_tokenizer, save_llama
from tests.runtime.text.counting import counted
from tests.runtime.text.layouts import piece_tokenizer, special
from tests.runtime.text.styles import parts, said

BACKENDS = pytest.mark.parametrize("backend", [byte_tokenizer(), piece_tokenizer()], ids=["byte level", "pieces"])
WORDS = "".join(np.random.default_rng(0).choice(["the ", " a", " b", "猫", "\n", "    ", "</s>"], 20_000))


@BACKENDS
@pytest.mark.parametrize("unit", [WORDS, "a", " "], ids=["words", "one word", "spaces"])
def test_a_text_far_too_long_is_refused_from_its_start(backend, unit):
    tokenizer = counted(backend)
    with pytest.raises(ValueError, match="too long for the context of 20000 tokens"):
        tokenizer.encode(unit * (8_000_000 // len(unit)), limit=20_000)
    assert max(tokenizer.backend.sizes) < 40_000 and sum(tokenizer.backend.sizes) < 100_000


@BACKENDS
def test_a_text_that_just_fits_is_not_refused(backend):
    ids = backend.encode(WORDS * 2).ids
    assert counted(backend).encode(WORDS * 2, limit=len(ids)) == ids


def test_white_space_that_a_token_swallows_does_not_count():
    backend = byte_tokenizer()
    backend.add_special_tokens([special("<|end|>", lstrip=True)])
    tokenizer, text = counted(backend), " " * 100_000 + "<|end|>"
    assert tokenizer.encode(text, limit=10) == tokenizer.encode_start(text, 2) == [BOS, TURN + 1]


def test_a_model_refuses_by_its_context(tmp_path):
    model = intattn.load(save_llama(tmp_path, max_position_embeddings=2000))
    for request, prompt in ((model.generate, "a" * 100_000), (model.chat, [said("user", parts("a" * 10**6))])):
        with pytest.raises(ValueError, match=r"prompt has \d+ characters, too long for the context of 2000 tokens$"):
            request(prompt)


@BACKENDS
@pytest.mark.parametrize("text", [WORDS, " " * 9001 + "a", "a b", ""], ids=["words", "spaces", "short", "empty"])
def test_the_start_is_that_of_the_whole(backend, text):
    tokenizer, whole = counted(backend), backend.encode(text).ids
    for count in (0, 1, 2, 100, 3001, 10**6):
        assert tokenizer.encode_start(text, count) == whole[:count]


@BACKENDS
@pytest.mark.parametrize("unit", [WORDS, " "], ids=["words", "spaces"])
def test_the_start_costs_little(backend, unit):
    tokenizer = counted(backend)
    assert len(tokenizer.encode_start(unit * (1_000_000 // len(unit)), 512)) == 512
    assert sum(tokenizer.backend.sizes) < 20_000

"""`context=`: fewer positions than the checkpoint has, or as many as its YaRN factor allows."""

import pickle

import pytest

import intattn
from tests.checkpoints import save_llama, token_ids
from tests.runtime.generating import SAMPLED, opened, same

YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def stretched(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("yarn"), max_position_embeddings=64, rope_scaling=YARN)


def test_it_changes_neither_the_model_nor_its_logits(stretched):
    own, shorter, longer = (opened(stretched, context=context) for context in (None, 20, 256))
    assert [model.config.context for model in (own, shorter, longer)] == [64, 20, 256]
    assert own.digest == shorter.digest == longer.digest
    logits = longer.logits(token_ids(256))
    assert same(own.logits(token_ids(64)), logits[:64]) and same(shorter.logits(token_ids(20)), logits[:20])
    assert pickle.loads(pickle.dumps(longer)).config == longer.config


def test_refusals_name_it_where_it_helps(stretched, tiny):
    state = opened(stretched, context=256).sequence()
    state.feed(token_ids(100))
    for call, argument in (
        (opened(stretched).logits, token_ids(65)),
        (opened(stretched).generate, token_ids(64)),
        (opened(stretched).generate, "a" * 100),
        (opened(stretched).generate, "a" * 3000),
        (opened(stretched).generate, "a" * 10**5),
        (opened(stretched).chat, [{"role": "user", "content": "a" * 3000}]),
        (opened(stretched).restore, state.save()),
    ):
        with pytest.raises(ValueError, match=r"context= .* up to 256"):
            call(argument)
    with pytest.raises(ValueError, match=r"context is 512$"):
        opened(tiny).logits(token_ids(513))


@pytest.mark.parametrize(
    ("context", "error"), [(257, ValueError), (0, ValueError), (64.0, TypeError), (True, TypeError)]
)
def test_a_context_out_of_reach_is_refused(stretched, context, error):
    with pytest.raises(error, match="context must be"):
        intattn.load(stretched, context=context)


@pytest.mark.parametrize(
    ("context", "prompt", "max_tokens", "count", "decided"),
    [
        (20, 10, 5, 5, False),
        (20, 10, 10, 10, False),
        (20, 10, 11, 10, True),
        (256, 60, 4, 4, False),
        (256, 60, 5, 5, True),
        (256, 64, 0, 0, True),
        (256, 250, 9, 6, True),
    ],
)
def test_a_receipt_holds_it_where_it_decided_the_result(stretched, context, prompt, max_tokens, count, decided):
    settings = SAMPLED | {"max_tokens": max_tokens}
    out = opened(stretched, context=context).generate(token_ids(prompt), **settings)
    assert (len(out.tokens), out.finish_reason) == (count, "length")
    assert (out.receipt["version"], out.receipt.get("context")) == ((2, context) if decided else (1, None))
    for checker in (None, 5, 256):
        assert opened(stretched, context=checker).verify(out.receipt).receipt == out.receipt
    if decided:
        with pytest.raises(intattn.ReceiptError):
            opened(stretched).verify(out.receipt | {"context": context - 1})
    else:
        assert out == opened(stretched).generate(token_ids(prompt), **settings)

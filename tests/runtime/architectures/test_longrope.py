"""A loaded model has one of LongRoPE's two sets of factors, and its context says which."""

import json

import pytest

import intattn
from intattn.cli import main
from tests.checkpoints import LONGROPE, save_checkpoint, token_ids, transformers_logits
from tests.runtime.converted import mean_kl
from tests.runtime.generating import same

ORIGINAL, IDS = 64, token_ids(130)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"rope": LONGROPE, "original_max_position_embeddings": ORIGINAL, "tied": False}
    return save_checkpoint(tmp_path_factory.mktemp("long"), "phi3", **settings)


def test_each_set_is_close_to_transformers_where_that_uses_it(folder):
    short, long = intattn.load(folder), intattn.load(folder, context=ORIGINAL + 1)
    assert (short.config.context, intattn.load(folder, context=ORIGINAL).digest) == (ORIGINAL, short.digest)
    assert intattn.load(folder, context=512).digest == long.digest != short.digest
    early, whole = transformers_logits(folder, IDS[:ORIGINAL]), transformers_logits(folder, IDS)
    logits = intattn.load(folder, context=512).logits(IDS)
    assert max(mean_kl(early, short.logits(IDS[:ORIGINAL])), mean_kl(whole, logits)) < 0.002
    assert mean_kl(early, logits[:ORIGINAL]) > 0.02
    assert same(long.logits(IDS[:9]), logits[:9])


def test_refusals_say_how_far_it_reaches(folder, tmp_path):
    with pytest.raises(ValueError, match=r"context is 64.*raises it, up to 512"):
        intattn.load(folder).logits(IDS)
    with pytest.raises(ValueError, match="between 1 and 512"):
        intattn.load(folder, context=513)
    assert main(["convert", str(tmp_path / "file"), "--model", str(folder)]) == 0
    with pytest.raises(ValueError, match="convert the checkpoint with that context"):
        intattn.load(tmp_path / "file", context=100)


@pytest.mark.parametrize("context", [ORIGINAL, 100])
def test_the_commands_find_the_set_of_a_receipt_or_a_file(folder, tmp_path, capsys, context):
    model, (receipt, file, text) = intattn.load(folder, context=context), (tmp_path / name for name in "rft")
    receipt.write_text(json.dumps(model.generate(IDS[:5], max_tokens=3).receipt))
    text.write_text("the quick brown fox")
    assert main(["verify", str(receipt)]) == main(["verify", str(receipt), "--model", str(folder)]) == 0
    assert main(["export", str(file), "--model", str(folder), "--context", str(context)]) == 0
    assert intattn.load(file, context=9).digest == model.digest
    capsys.readouterr()
    assert main(["eval", str(text), "--model", str(file), "--reference", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kl"] < 0.002

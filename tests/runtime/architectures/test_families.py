"""Each later family, at its defaults, with the rest of the product. test_engine.py holds them close to transformers."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import intattn
from intattn.cli import main
from intattn.runtime.accuracy.float_model import FloatModel
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import (
    LATER_FAMILIES,
    edit_json,
    save_adapter,
    save_checkpoint,
    save_llama,
    stored_places,
    token_ids,
    transformers_logits,
)
from tests.runtime.converted import mean_kl
from tests.runtime.generating import SAMPLED, opened, same
from tests.server.conftest import running

IDS = token_ids(70)
MESSAGES = [{"role": "user", "content": "the"}]


@pytest.fixture(scope="module", params=LATER_FAMILIES)
def folder(request, tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("family"), model_type=request.param, tied=False)


def test_batches_drafts_states_and_pickles_keep_the_bits(folder, tiny):
    model, prompts = opened(folder), [IDS[:size] for size in (1, 5, 33, 70)]
    alone = [model.generate(prompt, speculate=False, prefix_cache=False, **SAMPLED) for prompt in prompts]
    assert model.generate_batch(prompts, **SAMPLED) == alone
    for draft in (folder, tiny):
        assert intattn.load(folder, draft=draft, precision="fast").generate(IDS, **SAMPLED) == alone[-1]
    sequence = model.sequence()
    sequence.feed(IDS[:40])
    restored = pickle.loads(pickle.dumps(model)).restore(sequence.save())
    assert same(restored.feed(IDS[40:]), model.logits(IDS)[-1])


def test_the_server_and_the_commands(folder, tmp_path, capsys):
    model = opened(folder)
    with running(model) as server:
        answer = server.client.chat.completions.create(model="m", messages=MESSAGES, max_tokens=5, temperature=0)
    out = model.chat(MESSAGES, max_tokens=5)
    assert answer.choices[0].message.content == out.text
    assert out.receipt["model"].items() >= {"weights": "even8", "precision": "fast"}.items()

    receipt, file, text = (str(tmp_path / name) for name in ("receipt", "file", "text"))
    (tmp_path / "receipt").write_text(json.dumps(out.receipt))
    (tmp_path / "text").write_text("the quick brown fox, " * 4)
    assert main(["verify", receipt]) == main(["export", file, "--model", str(folder)]) == 0
    assert main(["verify", receipt, "--model", file]) == 0
    capsys.readouterr()
    assert main(["eval", text, "--model", file, "--reference", str(folder), "--json"]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["kl"] < 0.005


def test_an_adapter_on_every_matrix_is_merged(folder, tmp_path):
    plain = Checkpoint.open(folder)
    places = {
        key: place for key, place in stored_places(plain.config).items() if key[1] is not None and len(place.shape) == 2
    }
    adapter = save_adapter(tmp_path, folder, sorted({place.module for place in places.values()}))
    merged, factors = Checkpoint.open(folder, adapter=adapter), load_file(adapter / "adapter_model.safetensors")
    for key, place in places.items():
        form = "lora_embedding_{}" if place.columns else "lora_{}.weight"
        a, b = (factors[f"base_model.model.{place.module}.{form.format(factor)}"] for factor in "AB")
        change = (b @ a)[place.columns].T if place.columns else (b @ a)[place.rows]
        np.testing.assert_allclose(merged.tensor(*key), plain.tensor(*key) + 2 * change, atol=1e-6)
    expected, model = FloatModel(merged).logits(IDS), intattn.load(folder, adapter=adapter)
    assert mean_kl(expected, model.logits(IDS)) < 0.005 < mean_kl(expected, opened(folder).logits(IDS))


@pytest.mark.parametrize(
    "key", ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"]
)
def test_each_of_granites_multipliers_counts(tmp_path, key):
    folder = save_checkpoint(tmp_path, "granite", tied=False)
    before = intattn.load(folder).logits(IDS)
    edit_json(folder / "config.json", **{key: 2 * json.loads((folder / "config.json").read_text())[key]})
    expected = transformers_logits(folder, IDS)
    assert mean_kl(expected, intattn.load(folder).logits(IDS)) < 0.002 < 0.01 < mean_kl(expected, before)


def test_a_mistral_with_layer_types_loads_once_it_is_saved_again(tmp_path):
    transformers = pytest.importorskip("transformers")
    first = save_checkpoint(tmp_path / "first", "mistral", window=9, tied=False)
    edit_json(first / "config.json", layer_types=["sliding_attention", "full_attention", "sliding_attention"])
    transformers.AutoModelForCausalLM.from_pretrained(first).save_pretrained(tmp_path / "again")
    model = intattn.load(tmp_path / "again")
    assert (model.config.family, model.config.layer_windows) == ("ministral", (8, -1, 8))
    assert mean_kl(transformers_logits(first, IDS), model.logits(IDS)) < 0.005


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "qwen3_5_moe_text"])
def test_experts_are_read_in_either_of_transformers_layouts(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    first = Checkpoint.open(save_checkpoint(tmp_path, family, tied=False))
    held = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    expected = {key: first.tensor(*key) for key in tensor_shapes(first.config)}
    assert held.keys() != load_file(tmp_path / "model.safetensors").keys()
    save_file({name: tensor.numpy() for name, tensor in held.items()}, tmp_path / "model.safetensors")
    second = Checkpoint.open(tmp_path)
    assert all(same(second.tensor(*key), tensor) for key, tensor in expected.items())


def test_learned_positions_end_with_their_table(tmp_path):
    model = intattn.load(save_llama(tmp_path, model_type="gpt2", max_position_embeddings=20))
    assert len(model.generate(IDS[:15], stop_tokens=()).tokens) == 5
    with pytest.raises(ValueError, match="context"):
        intattn.load(tmp_path, context=21)
    with pytest.raises(ValueError, match="past the learned positions"):
        model._engine.placer.fixed_placement([([1], 20)], 32)
    with pytest.raises(ValueError, match="learned positions"):
        replace(model.config, context=2**15 + 1)

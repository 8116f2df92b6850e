import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import intattn
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import (
    DTYPES,
    edit_json,
    edit_tensors,
    save_checkpoint,
    save_llama,
    token_ids,
    transformers_logits,
)
from tests.runtime.converted import mean_kl

WHOLE, EMBEDDING, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"
NORM, SHARD, INDEX = "model.norm.weight", "model-00002-of-00002.safetensors", "model.safetensors.index.json"


def assert_refused(source, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Checkpoint.open(source)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tied", [False, True])
def test_shards_give_the_same_tensors(tmp_path, dtype, tied):
    whole, split = (Checkpoint.open(save_llama(tmp_path / str(n), dtype=dtype, tied=tied, shards=n)) for n in (1, 3))
    for key, shape in tensor_shapes(whole.config).items():
        tensor = split.tensor(*key)
        assert (tensor.shape, tensor.dtype) == (shape, DTYPES[dtype])
        assert tensor.tobytes() == whole.tensor(*key).tobytes()
    assert np.array_equal(split.tensor("head"), split.tensor("embedding")) == tied


def test_a_config_may_start_with_a_bom(tmp_path):
    expected, path = Checkpoint.open(save_llama(tmp_path)).config, tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert Checkpoint.open(tmp_path).config == expected


def test_generation_config_adds_stop_tokens(tmp_path):
    (save_llama(tmp_path, eos_token_id=2) / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert Checkpoint.open(tmp_path).config.stop_tokens == (2, 7)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "tokenizer.json"])
def test_fingerprint_follows_the_files(tmp_path, filename):
    before = Checkpoint.open(save_llama(tmp_path)).fingerprint
    assert Checkpoint.open(tmp_path).fingerprint == before
    os.utime(tmp_path / filename, (1, 1))
    assert Checkpoint.open(tmp_path).fingerprint != before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "JSON object"),
        (lambda folder: edit_json(folder / "config.json", model_type="bert"), "bert"),
        (lambda folder: edit_json(folder / "config.json", tie_word_embeddings=False), "lacks tensor lm_head"),
        (lambda folder: (folder / SHARD).unlink(), f"no {SHARD}"),
        (lambda folder: os.truncate(folder / SHARD, 50_000), f"{SHARD} is truncated"),
        (lambda folder: os.truncate(folder / SHARD, 0), f"{SHARD} is truncated"),
        (lambda folder: (folder / INDEX).unlink(), "no model.safetensors"),
        (lambda folder: (folder / INDEX).write_text("{}"), "weight_map"),
        (lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: f"../{SHARD}"}})), "beside it"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, cause):
    damage(save_llama(tmp_path, shards=2))
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(None, f"lacks tensor {NORM}"), (np.ones(5, np.float32), r"shape \(5,\)"), (np.ones(128, np.int8), "dtype I8")],
)
def test_bad_tensors_are_named(tmp_path, tensor, cause):
    edit_tensors(save_llama(tmp_path) / WHOLE, {NORM: tensor})
    assert_refused(tmp_path, cause)


def test_a_stored_head_that_differs_overrules_the_tie(tmp_path):
    embedding = Checkpoint.open(save_llama(tmp_path)).tensor("embedding")
    for head, tied in ((embedding, True), (-embedding, False)):
        edit_tensors(tmp_path / WHOLE, {HEAD: head})
        checkpoint = Checkpoint.open(tmp_path)
        assert checkpoint.config.tied_head == tied
        np.testing.assert_array_equal(checkpoint.tensor("head"), head)
        np.testing.assert_array_equal(checkpoint.tensor("embedding"), embedding)


def only_the_head(folder):
    edit_tensors(folder / WHOLE, {HEAD: load_file(folder / WHOLE)[EMBEDDING], EMBEDDING: None})


def bare_names(folder):
    tensors = {name.removeprefix("model."): x for name, x in load_file(folder / WHOLE).items()}
    save_file(tensors, folder / WHOLE, {"format": "pt"})
    edit_json(folder / "config.json", architectures=["LlamaModel"])


def another_head(folder):
    edit_tensors(folder / WHOLE, {HEAD: load_file(folder / WHOLE)[EMBEDDING][::-1].copy()})


def null_yarn_factor(folder):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": None, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", rope_parameters=yarn)


@pytest.mark.parametrize("change", [only_the_head, bare_names, another_head, null_yarn_factor])
def test_ordinary_variants_are_close_to_transformers(tmp_path, change):
    change(save_checkpoint(tmp_path))
    model, ids = intattn.load(tmp_path), token_ids(100)
    assert mean_kl(transformers_logits(tmp_path, ids), model.logits(ids)) < 0.005


def test_what_is_not_a_checkpoint_is_refused(tmp_path):
    assert_refused(tmp_path / "absent", "no such folder")
    assert_refused(save_llama(tmp_path) / "config.json", "is a file")
    with pytest.raises(ValueError, match="revision"):
        Checkpoint.open(tmp_path, "main")
    with pytest.raises(ValueError, match="q_bias"):
        Checkpoint.open(tmp_path).tensor("q_bias", 0)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_config_may_name_its_weights(tmp_path, shards):
    expected = intattn.load(save_llama(tmp_path, seed=1, shards=shards)).digest
    usual = WHOLE if shards == 1 else INDEX
    (tmp_path / usual).rename(tmp_path / f"tuned.{usual}")
    save_llama(tmp_path, transformers_weights=f"tuned.{usual}")
    assert intattn.load(tmp_path).digest == expected
    for name, cause in (
        ("../a.safetensors", "transformers_weights"),
        (7, "transformers_weights"),
        ("a.safetensors", "has no a."),
    ):
        edit_json(tmp_path / "config.json", transformers_weights=name)
        assert_refused(tmp_path, cause)


def test_tensors_that_only_a_models_own_code_would_use_are_refused(tmp_path):
    extra, ones = "model.layers.0.mlp.ffn_layernorm.weight", np.ones(4, np.float32)
    expected = intattn.load(save_llama(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Own"})).digest
    edit_tensors(tmp_path / WHOLE, {"model.layers.0.self_attn.rotary_emb.inv_freq": ones})
    assert intattn.load(tmp_path).digest == expected
    edit_tensors(tmp_path / WHOLE, {extra: ones})
    assert_refused(tmp_path, f"auto_map.*{extra}")
    edit_json(tmp_path / "config.json", auto_map=None)
    assert intattn.load(tmp_path).digest == expected


def test_the_tokenizers_further_files_are_read(tmp_path):
    folder, text = save_llama(tmp_path, template_file=True), "a<|two|><|one|>"
    intattn.load(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"<|two|>": 262, "<s>": 258, "<|one|>": 261}))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} tools")
    model, hello, given = intattn.load(folder), [{"role": "user", "content": "Hi"}], {"tools": [{}]}
    assert model.encode(text) == [258, 97, 262, 261]
    assert model.decode(model.encode_chat(hello, template_args=given)) == "1 tools"
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    assert theirs.encode(text) == model.encode(text)
    assert theirs.apply_chat_template(hello, tokenize=False, **given) == "1 tools"

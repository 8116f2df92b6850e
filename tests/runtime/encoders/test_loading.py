"""Checkpoints, the cache and model files, for encoders."""

import json
import pickle
from functools import reduce

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import intattn
from intattn.runtime.loading.files import convert_to_file, describe_file, export_to_file
from tests.checkpoints import edit_json, edit_tensors
from tests.encoders import VOCABULARY, write_encoder, write_json, write_modules

PLAIN = {"revision": None, "tier": None, "threads": None}
POOLING, BIAS = "1_Pooling/config.json", "encoder.layer.1.output.dense.bias"
BODY, NORMALIZE = "sentence_bert_config.json", "2_Normalize/config.json"
LAST_LAYER = {"method": "forward", "method_output_name": "last_hidden_state"}
FROM_THE_LEFT = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path / "checkpoint")


def same(first, second):
    return first.digest == second.digest and first.embed("text").tobytes() == second.embed("text").tobytes()


def test_a_checkpoint_is_converted_once_and_again_when_a_setting_changes(folder, capsys):
    first = intattn.load_encoder(folder)
    assert same(first, intattn.load_encoder(folder)) and capsys.readouterr().err.count("Converting") == 1
    write_json(folder / POOLING, {"pooling_mode": "cls"})
    assert intattn.load_encoder(folder).digest != first.digest
    assert same(first, pickle.loads(pickle.dumps(first)))


@pytest.mark.parametrize(
    "setting", [{"do_lower_case": True}, {"strip_accents": True}, {"tokenize_chinese_chars": False}], ids=str
)
def test_a_tokenizer_setting_that_changes_a_vector_changes_the_digest(folder, tmp_path, monkeypatch, setting):
    text, first = "The Café 中文", intattn.load_encoder(folder)
    edit_json(folder / "tokenizer_config.json", **setting)
    second = intattn.load_encoder(folder)
    assert first.embed(text).tobytes() != second.embed(text).tobytes()
    assert first.digest != second.digest
    path = tmp_path / "encoder.safetensors"
    assert convert_to_file(folder, path, **PLAIN).digest == intattn.load_encoder(path).digest == second.digest
    monkeypatch.setenv("INTATTN_CACHE", str(path / "under a file"))
    with pytest.warns(RuntimeWarning, match="not cached"):
        assert intattn.load_encoder(folder).digest == second.digest


def test_a_damaged_or_unwritable_cache_only_warns(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("INTATTN_CACHE", str(tmp_path / "cache"))
    first = intattn.load_encoder(folder)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    with pytest.warns(RuntimeWarning, match="converting again") as damaged:
        assert same(first, intattn.load_encoder(folder))
    monkeypatch.setenv("INTATTN_CACHE", str(entry / "under a file"))
    with pytest.warns(RuntimeWarning, match="not cached") as unwritable:
        assert same(first, intattn.load_encoder(folder))
    assert damaged[0].filename == unwritable[0].filename == __file__


@pytest.mark.parametrize("outer_config", [None, {"__version__": "0.3.4"}])
def test_a_body_in_a_folder_of_its_own(folder, tmp_path, outer_config):
    first, body = intattn.load_encoder(folder), folder / "0_Transformer"
    body.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", BODY):
        (folder / name).rename(body / name)
    modules = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [modules[0] | {"path": body.name}, *modules[1:]])
    if outer_config:
        write_json(folder / "config.json", outer_config)
    assert same(first, intattn.load_encoder(folder))
    assert convert_to_file(folder, tmp_path / "file").digest == first.digest
    edit_json(body / BODY, max_seq_length=9)
    assert intattn.load_encoder(folder).max_tokens == 9


def test_a_model_file_stands_alone_and_is_checked(folder, tmp_path):
    path = tmp_path / "encoder.safetensors"
    digest = convert_to_file(folder, path, **PLAIN).digest
    assert same(intattn.load_encoder(path), intattn.load_encoder(folder))
    facts = describe_file(path, None)
    assert (facts["digest"], facts["format"], facts["pooling"], facts["dimensions"]) == (digest, 2, "mean", 64)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="is corrupted"):
        intattn.load_encoder(path)


@pytest.mark.parametrize(
    ("family", "head"),
    [("nomic_bert", {"dense": [(9, "GELU", True)]}), ("modernbert", {"labels": "abc"}), ("gpt2", {"labels": "ab"})],
)
def test_every_body_and_head_goes_through_a_file_and_a_pickle(tmp_path, family, head):
    first, path = intattn.load_encoder(write_encoder(tmp_path / "checkpoint", family, **head)), tmp_path / "file"
    convert_to_file(first.name, path, **PLAIN)
    assert describe_file(path, None)["format"] == 3
    for other in (intattn.load_encoder(path), pickle.loads(pickle.dumps(first))):
        call = type(first).classify if first.labels else type(first).embed
        assert (other.digest, other.labels) == (first.digest, first.labels)
        assert call(other, "text").tobytes() == call(first, "text").tobytes()


def test_labels_and_dense_weights_are_part_of_the_digest(tmp_path):
    folders = write_encoder(tmp_path / "a", labels="ab"), write_encoder(tmp_path / "b", dense=[(8, "Tanh", True)])
    digests = {intattn.load_encoder(folder).digest for folder in folders}
    edit_json(folders[0] / "config.json", id2label={"0": "b", "1": "a"})
    edit_tensors(folders[1] / "2_Dense/model.safetensors", {"linear.bias": np.ones(8, np.float32)})
    assert not digests & {intattn.load_encoder(folder).digest for folder in folders}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_list_of_word_pieces_serves_as_the_tokenizer(folder, line_end):
    texts = ["Two Words [SEP] é!", ""]
    expected = intattn.load_encoder(folder).embed(texts).tobytes()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes("".join(piece + line_end for piece in VOCABULARY).encode())
    assert intattn.load_encoder(folder).embed(texts).tobytes() == expected


def test_nomic_berts_own_names_and_keys_give_the_same(tmp_path):
    folder = write_encoder(tmp_path, "nomic_bert")
    first, usual = intattn.load_encoder(folder), load_file(folder / "model.safetensors")
    renames = {"embeddings.LayerNorm": "emb_ln", "layers.": "encoder.layers.", "self_attn.o_proj": "attn.out_proj"}
    renames |= {"post_attention_layernorm": "norm1", "post_mlp_layernorm": "norm2", "self_attn.q_proj": "attn.Wqkv"}
    renames |= {"up_proj": "fc11", "gate_proj": "fc12", "down_proj": "fc2"}
    own = {}
    for name, tensor in usual.items():
        fused = [usual[name.replace("q_proj", f"{role}_proj")] for role in "qkv"] if "q_proj" in name else [tensor]
        own[reduce(lambda text, pair: text.replace(*pair), renames.items(), name)] = np.concatenate(fused)
    save_file({name: tensor for name, tensor in own.items() if "self_attn" not in name}, folder / "model.safetensors")
    shape = dict(n_embd=64, n_inner=96, n_layer=2, n_head=2, max_trained_positions=40, type_vocab_size=1)
    code = {"model_type": "nomic_bert", "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"}}
    write_json(folder / "config.json", shape | code | {"vocab_size": len(VOCABULARY), "prenorm": False})
    assert same(first, intattn.load_encoder(folder))


def test_each_loader_names_the_other(folder, tiny, tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in ("encoder", "decoder")]
    for source, file in zip((folder, tiny), files, strict=True):
        convert_to_file(source, file, **PLAIN)
    for name in (folder, files[0]):
        with pytest.raises(ValueError, match=r"an encoder.*load_encoder"):
            intattn.load(name)
        with pytest.raises(ValueError, match="an encoder"):
            export_to_file(name, tmp_path / "exported.safetensors", **PLAIN)
    for name in (tiny, files[1]):
        with pytest.raises(ValueError, match="a language model, not an encoder"):
            intattn.load_encoder(name)
    with pytest.raises(ValueError, match="neither fitted weights, an adapter"):
        convert_to_file(folder, files[0], weights="fit4", **PLAIN)


def test_old_tensor_names_and_files_saved_on_windows_give_the_same(folder):
    first, path = intattn.load_encoder(folder), folder / "model.safetensors"
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(renamed, path)
    for name in ("modules.json", "config.json", "sentence_bert_config.json", POOLING):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1).replace("\n", "\r\n")
        (folder / name).write_bytes(text.encode("utf-16" if name == "modules.json" else "utf-8-sig"))
    assert same(first, intattn.load_encoder(folder))


def _edited(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def _written(name, value):
    return lambda folder: write_json(folder / name, value)


def _tensors(changes):
    return lambda folder: edit_tensors(folder / "model.safetensors", changes)


def _without_modules(change):
    return lambda folder: [change(folder), (folder / "modules.json").unlink()]


def _with_dense(change):
    return lambda folder: [write_encoder(folder, dense=[(8, "Tanh", True)]), change(folder)]


def _classifier(labels, **settings):
    relabel = _edited("config.json", **{"id2label": dict(enumerate(labels))} | settings)
    return _without_modules(lambda folder: [write_encoder(folder, labels="xyz"[: len(labels)]), relabel(folder)])


REFUSALS = {
    "models.LayerNorm": lambda folder: write_modules(folder, "Transformer", "Pooling", "LayerNorm"),
    "models.Dense.*in this order": lambda folder: write_modules(folder, "Transformer", "Pooling", "Normalize", "Dense"),
    "Dense module has no settings": lambda folder: write_modules(folder, "Transformer", "Pooling", "Dense"),
    "in_features = 9": _with_dense(_edited("2_Dense/config.json", in_features=9)),
    "Dense activation 'my.Tanh'": _with_dense(_edited("2_Dense/config.json", activation_function="my.Tanh")),
    "2_Dense/model.safetensors": _with_dense(lambda folder: (folder / "2_Dense/model.safetensors").unlink()),
    "custom.Transformer": _written("modules.json", [{"type": "custom.Transformer", "path": ""}]),
    "no Pooling module": lambda folder: write_modules(folder, "Transformer"),
    "not a JSON list of modules": _written("modules.json", {"type": 1}),
    "has no settings": lambda folder: (folder / POOLING).unlink(),
    r"mean_tokens \+ max_tokens": _edited(POOLING, pooling_mode_max_tokens=True),
    "weightedmean": _written(POOLING, {"pooling_mode": "weightedmean"}),
    "include_prompt": _written(POOLING, {"pooling_mode": "cls", "include_prompt": False}),
    "query_length": _edited("sentence_bert_config.json", query_length=32),
    "no room for text": _edited("sentence_bert_config.json", max_seq_length=2),
    "must be a number": _edited("sentence_bert_config.json", max_seq_length="long"),
    "truncation_side": _edited("tokenizer_config.json", truncation_side="left"),
    "default_prompt_name": _written("config_sentence_transformers.json", {"default_prompt_name": "absent"}),
    "prompts must map": _written("config_sentence_transformers.json", {"prompts": {"query": 1}}),
    "deberta": _edited("config.json", model_type="deberta"),
    "prenorm": _edited("config.json", model_type="nomic_bert", prenorm=True),
    "relative_attention_num_buckets": _edited("config.json", model_type="mpnet", relative_attention_num_buckets=16),
    "hidden_act": _edited("config.json", hidden_act="relu"),
    "relative_key": _edited("config.json", position_embedding_type="relative_key"),
    "auto_map": _edited("config.json", auto_map={"AutoModel": "modeling.Custom"}),
    "multiple of heads": _edited("config.json", num_attention_heads=3),
    "has shape": _edited("config.json", intermediate_size=97),
    "problem_type 'regression'": _classifier("abc", problem_type="regression"),
    "two labels have the name 'a'": _classifier("aba"),
    "id2label must name each id": _classifier("ab", id2label={"0": "a", "2": "b"}),
    "truncation.direction = 'Left'": _edited("tokenizer.json", truncation=FROM_THE_LEFT),
    "split_special_tokens": _edited("tokenizer_config.json", split_special_tokens=True),
    "modality_config.*message": _edited(BODY, modality_config={"text": LAST_LAYER, "message": LAST_LAYER}),
    "pooler_output": _edited(BODY, modality_config={"text": LAST_LAYER | {"method_output_name": "pooler_output"}}),
    "fill-mask": _edited(BODY, transformer_task="fill-mask"),
    "module_output_name": _edited(BODY, module_output_name="sentence_embedding"),
    "SparseEncoder": _written("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
    "'../Body'": _written("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": "../Body"}]),
    "module_input_name": _written(NORMALIZE, {"module_input_name": "a", "module_output_name": "sentence_embedding"}),
    "BertForTokenClassification": _without_modules(
        _edited("config.json", architectures=["BertForTokenClassification"])
    ),
    "linear.weight": _without_modules(_tensors({"linear.weight": np.ones((8, 64), np.float32)})),
    "no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "special tokens around": _edited("tokenizer.json", post_processor=None),
    "merge the adapter": _written("adapter_config.json", {}),
    f"lacks tensor {BIAS}": _tensors({BIAS: None}),
    "down_bias tensor in layer 1 holds NaN": _tensors({BIAS: np.full(64, np.nan, np.float32)}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_is_not_supported_is_refused_by_name(folder, words):
    REFUSALS[words](folder)
    with pytest.raises(ValueError, match=words):
        intattn.load_encoder(folder)


def test_settings_that_change_no_vector_keep_the_digest(folder):
    first = intattn.load_encoder(folder)
    edit_json(folder / BODY, modality_config={"text": LAST_LAYER}, transformer_task="feature-extraction")
    edit_json(folder / "tokenizer_config.json", model_input_names=["input_ids"], tokenizer_class="DistilBertTokenizer")
    edit_json(
        folder / "config.json", architectures=["BertForTokenClassification"], transformers_weights="a.safetensors"
    )
    write_json(folder / NORMALIZE, {"module_input_name": "sentence_embedding"})
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    assert same(first, intattn.load_encoder(folder))


def test_normalizing_the_tokens_leaves_the_vector_as_it_is(folder):
    write_json(folder / NORMALIZE, {"module_input_name": "token_embeddings"})
    first = intattn.load_encoder(folder)
    write_modules(folder, "Transformer", "Pooling")
    assert same(first, intattn.load_encoder(folder))


def test_a_conversion_by_an_earlier_reading_is_not_served(folder, monkeypatch):
    edit_json(folder / "tokenizer.json", truncation=FROM_THE_LEFT)
    with monkeypatch.context() as patch:
        patch.setattr("intattn.runtime.loading.entries.CONVERTER_VERSION", 2)
        patch.setattr("intattn.runtime.sources.encoder_checkpoint.check_truncation", lambda *_: None)
        pickled = pickle.dumps(earlier := intattn.load_encoder(folder))
    with pytest.raises(ValueError, match="direction"):
        intattn.load_encoder(folder)
    assert same(earlier, pickle.loads(pickled))


def test_a_token_without_an_embedding_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no embedding"):
        intattn.load_encoder(write_encoder(tmp_path, vocab_size=20)).embed("zz")

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import intattn
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.loading.files import convert_to_file
from intattn.runtime.loading.loader import open_model
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import DTYPES, VOCAB, edit_json, edit_tensors, save_adapter, save_llama, stored_places, token_ids

PREFIX, WEIGHTS, CONFIG = "base_model.model.", "adapter_model.safetensors", "adapter_config.json"
Q0, Q1, V0, V1 = (f"model.layers.{layer}.self_attn.{role}_proj" for role in "qv" for layer in (0, 1))
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "attention_bias": True}
TABLE = np.random.default_rng(5).standard_normal((VOCAB, 32), np.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), **SMALL)


def update(adapter, module):
    """B A in float64, laid out as the module's weight is."""
    stored = {name: x.astype(np.float64) for name, x in load_file(adapter / WEIGHTS).items()}
    name = f"{PREFIX}{module}.lora_"
    if f"{name}embedding_A" in stored:
        return (stored[f"{name}embedding_B"] @ stored[f"{name}embedding_A"]).T
    return stored[f"{name}B.weight"] @ stored[f"{name}A.weight"] if f"{name}A.weight" in stored else 0


def assert_merged(base, adapter, scales, replaced=None):
    """Every tensor is the base's, or its replacement, plus its module's update times `scales`."""
    plain, merged = Checkpoint.open(base), Checkpoint.open(base, None, adapter)
    for key in {*tensor_shapes(plain.config), ("head", None)}:
        name = stored_places(replace(plain.config, tied_head=False))[key].name
        module = name.removesuffix(".weight")
        scale = scales.get(module, scales[None])
        expected = (replaced or {}).get(name, plain.tensor(*key)) + scale * update(adapter, module)
        np.testing.assert_allclose(merged.tensor(*key), expected, rtol=1e-6, atol=1e-7, err_msg=name)
    return merged


def identity(model, **options):
    return open_model(model, revision=None, tier=None, threads=1, **options).identity


def assert_refused(model, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        intattn.load(model, **options)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 600


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_matrix_can_be_adapted(base, tmp_path, dtype):
    modules = [f"{role}_proj" for role in ("q", "k", "v", "o", "gate", "up", "down")] + ["embed_tokens", "lm_head"]
    assert_merged(base, save_adapter(tmp_path, base, modules, dtype=dtype), {None: 2})


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"r": 3, "lora_alpha": 0.7, "use_rslora": True}, {None: 0.7 / 3**0.5}),
        ({"rank_pattern": {"v_proj": 2}, "ranks": {V0: 2, V1: 2}}, {None: 2, V0: 4, V1: 4}),
        ({"rank_pattern": {Q1: 16}, "ranks": {Q1: 16}, "use_rslora": True}, {None: 4, Q1: 2}),
        ({"alpha_pattern": {r"0\..*": 4, "q_proj": 12}}, {Q0: 1, V0: 1, Q1: 3, None: 2}),  # the first match decides
        ({"alpha_pattern": {"proj": 1, "^q_proj": 1, "self_attn": 1}}, {None: 2}),  # none matches from a dot to the end
        ({"target_modules": r".*\.[qv]_proj", "init_lora_weights": "gaussian", "lora_dropout": 0.1}, {None: 2}),
        ({"target_modules": "all-linear", "a_later_setting": None, "use_dora": False}, {None: 2}),
        ({"layers_to_transform": [0, 1], "exclude_modules": ["k_proj"], "task_type": "CAUSAL_LM"}, {None: 2}),
    ],
)
def test_scales_follow_the_settings(base, tmp_path, settings, scales):
    assert assert_merged(base, save_adapter(tmp_path, base, **settings), scales).config.tied_head


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_factors_on_one_side_of_a_tie_leave_the_other_alone(base, tmp_path, module):
    assert not assert_merged(base, save_adapter(tmp_path, base, [module]), {None: 2}).config.tied_head


def test_ensure_weight_tying_gives_the_head_the_embeddings_update(base, tmp_path):
    merged = Checkpoint.open(base, None, save_adapter(tmp_path, base, ["embed_tokens"], ensure_weight_tying=True))
    expected = Checkpoint.open(base).tensor("embedding") + 2 * update(tmp_path, "model.embed_tokens")
    assert merged.config.tied_head
    np.testing.assert_allclose(merged.tensor("head"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "modules_to_save", "replaced"),
    [
        ("lm_head.weight", ["lm_head"], ["lm_head.weight"]),
        ("model.embed_tokens.weight", ["embed_tokens"], ["model.embed_tokens.weight"]),
        ("model.embed_tokens.base_layer.weight", None, ["model.embed_tokens.weight", "lm_head.weight"]),
        ("lm_head.weight", None, ["model.embed_tokens.weight", "lm_head.weight"]),
    ],
)
def test_a_saved_table_reaches_its_tied_twin_unless_it_is_a_copy(base, tmp_path, stored, modules_to_save, replaced):
    edit_tensors(save_adapter(tmp_path, base, modules_to_save=modules_to_save) / WEIGHTS, {PREFIX + stored: TABLE})
    merged = assert_merged(base, tmp_path, {None: 2}, dict.fromkeys(replaced, TABLE))
    assert merged.config.tied_head == (len(replaced) == 2)


def test_trained_biases_and_norms_replace_the_bases(base, tmp_path):
    trained = {f"{Q0}.base_layer.bias": TABLE[0], "model.layers.1.self_attn.o_proj.bias": TABLE[1]}
    trained["model.norm.weight"] = TABLE[2]
    save_adapter(tmp_path, base, bias="all", modules_to_save=["norm"])
    edit_tensors(tmp_path / WEIGHTS, {PREFIX + name: tensor for name, tensor in trained.items()})
    assert_merged(base, tmp_path, {None: 2}, {name.replace(".base_layer", ""): x for name, x in trained.items()})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        *(({key: True}, key) for key in ("use_dora", "lora_bias", "use_qalora", "a_later_setting")),
        *(({key: [0]}, key) for key in ("alora_invocation_tokens", "trainable_token_indices", "layer_replication")),
        *(({"init_lora_weights": x}, x) for x in ("pissa", "pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"\x1b[2J\n" * 999: "x" * 9999}, "unsupported setting"),
        ({"r": 5}, r"shape \(4, 32\), but its rank"),
        ({"r": 0}, "r and each rank_pattern"),
        ({"rank_pattern": {"q_proj": "4"}}, "r and each rank_pattern"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern must be a JSON object"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern holds an invalid regular expression"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"target_modules": [3]}, "adapter .*target_modules must be a list"),
        ({"target_modules": ["q_proj"]}, "v_proj.*leave that module out"),
        ({"exclude_modules": ".*v_proj"}, "v_proj.*leave that module out"),
        ({"layers_to_transform": 0}, "layers.1.*leave that module out"),
    ],
)
def test_unsupported_settings_are_refused_by_name(base, tmp_path, settings, cause):
    edit_json(save_adapter(tmp_path, base) / CONFIG, **settings)
    assert_refused(base, cause, adapter=tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{Q0}.lora_magnitude_vector", TABLE[0], "lora_magnitude_vector"),
        (f"{Q0}.lora_B.bias", TABLE[0], "lora_B.bias"),
        ("model.layers.2.self_attn.q_proj.lora_A.weight", TABLE[:4], "layers.2"),
        ("model.layers.0.mlp.up_proj.bias", TABLE[0], "up_proj.bias"),
        (f"{Q0}.lora_B.weight", None, "lacks tensor .*lora_B"),
        (f"{Q0}.lora_A.weight", TABLE[:4].astype(np.int8), "dtype I8"),
        (f"{Q0}.lora_A.weight", np.full((4, 32), np.nan, np.float32), "q_proj.*NaN"),
        ("model.embed_tokens.weight", np.tile(TABLE, (2, 1)), r"shape \(544, 32\).*merge_and_unload"),
    ],
)
def test_unusable_tensors_are_refused_by_name(base, tmp_path, name, tensor, cause):
    edit_tensors(save_adapter(tmp_path, base) / WEIGHTS, {PREFIX + name: tensor})
    assert_refused(base, cause, adapter=tmp_path)


def test_what_is_not_a_whole_adapter_is_refused(base, tmp_path):
    assert_refused(base, "no adapter_config.json", adapter=tmp_path)
    save_adapter(tmp_path, base, base_model_name_or_path="owner/base\n")
    assert_refused(base, "is a file.*folder", adapter=tmp_path / WEIGHTS)
    assert_refused(base, "revision applies to hub adapters only", adapter=f"{tmp_path}@main")
    assert_refused(tmp_path, "an adapter without its base model.*owner/base.*adapter=.*--adapter")
    save_file({}, tmp_path / WEIGHTS)
    assert_refused(base, "no tensors", adapter=tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    assert_refused(base, "no adapter_model.safetensors", adapter=tmp_path)


def test_the_model_is_that_of_a_checkpoint_merged_beforehand(base, tmp_path):
    adapter, merged = save_adapter(tmp_path / "lora@1", base, dtype="float16"), shutil.copytree(base, tmp_path / "sum")
    stored = load_file(base / "model.safetensors")
    sums = {f"{name}.weight": stored[f"{name}.weight"] + 2 * update(adapter, name) for name in (Q0, Q1, V0, V1)}
    edit_tensors(merged / "model.safetensors", {name: x.astype(np.float32) for name, x in sums.items()})
    ours, theirs, plain = (
        model.logits(token_ids(20)).astype(float)
        for model in (intattn.load(base, adapter=adapter), intattn.load(merged), intattn.load(base))
    )
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(ours - plain)


def test_an_adapter_beside_the_checkpoint_applies_unless_it_is_declined_or_replaced(base, tmp_path):
    both = save_adapter(shutil.copytree(base, tmp_path / "both"), base)
    other = save_adapter(tmp_path / "other", base, seed=1)
    assert identity(both).adapter == (str(both), None)
    assert identity(both).digest == identity(base, adapter=both).digest != identity(base).digest
    assert (identity(both, adapter=False).digest, identity(both, adapter=False).adapter) == (
        identity(base).digest,
        None,
    )
    assert identity(both, adapter=other).digest == identity(base, adapter=other).digest


def test_the_cache_follows_the_adapters_files_and_spelling(base, tmp_path, monkeypatch):
    first = identity(base, adapter=save_adapter(tmp_path / "lora", base))
    monkeypatch.chdir(tmp_path)
    assert identity(base, adapter="lora") == first._replace(adapter=("lora", None))
    second = identity(base, adapter=save_adapter(tmp_path / "lora", base, seed=1))
    edit_json(tmp_path / "lora" / CONFIG, lora_alpha=9)
    assert len({first.digest, second.digest, identity(base, adapter="lora").digest}) == 3


def test_a_receipt_names_the_adapter_and_fails_without_it(base, tmp_path):
    model = intattn.load(base, adapter=save_adapter(tmp_path, base))
    out = model.generate([1, 2, 3], max_tokens=3)
    assert (out.receipt["version"], out.receipt["model"]["adapter"]) == (2, {"name": str(tmp_path), "revision": None})
    assert model.verify(out.receipt).digest == out.digest
    with pytest.raises(intattn.ReceiptError, match="another model"):
        intattn.load(base).verify(out.receipt)


def test_a_pickle_keeps_the_adapter(base, tmp_path):
    model = intattn.load(base, adapter=save_adapter(tmp_path, base))
    assert pickle.loads(pickle.dumps(model)).digest == model.digest != identity(base).digest


def test_a_converted_file_takes_only_the_adapter_that_it_names(base, tmp_path):
    adapter, options = save_adapter(tmp_path / "lora", base), {"revision": None, "tier": None, "threads": 1}
    merged = convert_to_file(base, tmp_path / "merged", adapter=adapter, **options)
    plain = convert_to_file(base, tmp_path / "plain", **options)
    assert (merged.adapter, merged.digest) == ((str(adapter), None), identity(base, adapter=adapter).digest)
    shutil.rmtree(adapter)
    assert identity(merged.source)[:6] == identity(merged.source, adapter=adapter)[:6] == merged[:6]
    assert identity(plain.source, adapter=False)[:6] == plain[:6]
    assert_refused(plain.source, "converted with no adapter", adapter=adapter)
    for wrong in (False, "owner/lora", f"{adapter}@main"):
        assert_refused(merged.source, "converted with adapter '.*lora'", adapter=wrong)


def test_an_adapters_chat_template_is_used_and_earlier_receipts_hold(base, tmp_path):
    folder, hello = save_adapter(tmp_path / "lora", base), [{"role": "user", "content": "Hi"}]
    earlier = intattn.load(base, adapter=folder)
    shutil.copy(base / "tokenizer_config.json", folder)
    assert intattn.load(base, adapter=folder).full_digest == earlier.digest
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}{{ eos_token }}A:")
    edit_json(folder / "tokenizer_config.json", eos_token="<|turn|>")
    convert_to_file(base, tmp_path / "file", adapter=folder, revision=None, tier=None, threads=None)
    for model in (intattn.load(base, adapter=folder), intattn.load(tmp_path / "file")):
        assert model.decode(model.encode_chat(hello)) == "Q: Hi<|turn|>A:"
        assert model.digest == earlier.digest != model.full_digest
        assert model.verify((result := earlier.chat(hello, max_tokens=5)).receipt).tokens == result.tokens

"""Small seeded checkpoints for tests: any family through transformers, or a llama without torch."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from intattn.runtime.architectures.families import FAMILIES as DESCRIBED
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.architectures.reading import read_config

FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
LATER_FAMILIES = tuple(family for family in DESCRIBED if family not in FIRST_FAMILIES)
FAMILIES = FIRST_FAMILIES + LATER_FAMILIES
SLIDING_FAMILIES = tuple(family for family in FAMILIES if DESCRIBED[family].slides)
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 128},
}
# For a head of 32 channels, of which 24 turn.
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + i / 8 for i in range(12)], "long_factor": [1.5 + i * i / 2 for i in range(12)]}

# Token ids: 0 to 255 are the bytes, then two merges, then the special tokens. The rest of VOCAB is padding.
MERGES = [("t", "h"), ("th", "e")]
SPECIAL_TOKENS = ("<s>", "</s>", "<|turn|>")
BOS, EOS, TURN = 258, 259, 260
VOCAB = 272
CHAT_TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}
<|turn|>{{ message.role }}
{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""

_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
ODD_WIDTHS = {"hidden_size": 90, "intermediate_size": 101, "num_attention_heads": 3, "num_key_value_heads": 1}
ODD_WIDTHS |= {"head_dim": 22, "vocab_size": 263}
_MULTIPLIERS = dict(embedding_multiplier=3.0, residual_multiplier=0.7, attention_multiplier=0.11, logits_scaling=1.5)
_DELTA_NETS = dict(head_dim=32, full_attention_interval=2, linear_num_key_heads=2, linear_num_value_heads=4)
_DELTA_NETS |= dict(linear_key_head_dim=32, linear_value_head_dim=16)
_SLIDING, _FULL = "sliding_attention", "full_attention"
# Caps low enough to bend the scores and logits of these small models.
_FAMILY_SETTINGS = {
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 48, "attn_logit_softcapping": 5.0}
    | {"final_logit_softcapping": 10.0},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 48, "sliding_window_pattern": 2},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "qwen3_moe": {"head_dim": 32, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
    | {"mlp_only_layers": [1]},
    "ministral": {"head_dim": 32},
    "phi3": {"original_max_position_embeddings": 512},
    "gpt2": {"n_inner": 192},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 48},
    "qwen3_5_text": _DELTA_NETS,
    "qwen3_5_moe_text": _DELTA_NETS
    | dict(num_experts=9, num_experts_per_tok=8, moe_intermediate_size=40, shared_expert_intermediate_size=40),
    "gemma4_text": dict(num_hidden_layers=4, layer_types=[_SLIDING, _FULL] * 2, num_kv_shared_layers=2)
    | dict(head_dim=32, global_head_dim=64, sliding_window=24, use_double_wide_mlp=True, final_logit_softcapping=10.0)
    | dict(hidden_size_per_layer_input=24, vocab_size_per_layer_input=VOCAB),
}


def token_ids(count, seed=0):
    """Seeded byte tokens, valid for every checkpoint made here."""
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def byte_tokenizer():
    # Byte-level BPE writes a printable byte as itself and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    symbols += ["".join(pair) for pair in MERGES]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def save_tokenizer(folder, *, template=CHAT_TEMPLATE, template_file=False):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if template_file:
        (folder / "chat_template.jinja").write_text(template)
    elif template:
        settings["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _seeded_tensor(name, shape, rng, family):
    """Unit-sized activations, uneven gains, and logits with a spread of about two nats."""
    values = rng.standard_normal(shape)
    if name.endswith("A_log"):  # from heads that forget within a token to ones that hardly do
        return rng.permutation(np.linspace(-11, 2, shape[0]))
    if name.endswith("layer_scalar"):
        return 2 ** (0.4 * values)
    if ("norm" in name or ".ln_" in name) and not name.endswith("bias"):
        gains = 2 ** (0.4 * values)
        if "k_norm" in name or "k_layernorm" in name:
            gains[rng.choice(shape[0], 2, replace=False)] *= 4
            gains *= shape[0] ** -0.5 if family == "gemma4_text" else 1  # it divides its scores by nothing
        # Branches that join the residual at full size would make the model chaotic.
        gain_offset = DESCRIBED[family].fixed.get("gain_offset", False) and "linear_attn" not in name
        joins_residual = family.startswith(("gemma", "olmo2")) and ".post_" in name
        return gains * (0.5 if joins_residual else 1) - gain_offset
    if name.endswith("bias"):
        return 0.3 * values
    if any(table in name for table in ("embed_tokens", "lm_head", "wte", "wpe")):
        is_unnormed = family == "olmo2" and "embed_tokens" in name  # its layers read the embedding as it is
        return values if is_unnormed else 2 * values / shape[1] ** 0.5
    branch = 0.4 if family.startswith(("granite", "gpt2")) else 0.1  # their embeddings are larger
    lasts = "o_proj", "down_proj", "c_proj", "output_linear", "out_proj", "w2"
    damping = branch if any(last in name for last in lasts) else 1
    return damping * values / shape[0 if family == "gpt2" else -1] ** 0.5


def stored_places(config):
    """Where transformers saves each tensor."""
    return {key: places[0] for key, places in DESCRIBED[config.family].names.places(tensor_shapes(config)).items()}


def _add_large_biases(attention, k_size, q_size):
    """As in Qwen2: hundreds in the slowest RoPE pairs. Q and K use different pairs, else attention is one-hot."""
    for projection, pair, size in ((attention.k_proj, -1, k_size), (attention.q_proj, -2, q_size)):
        projection.bias.view(-1, 2, attention.head_dim // 2)[:, :, pair] += size


def _window_settings(family, window):
    if window is None:
        return {"sliding_window": None} if family == "mistral" else {}
    qwen = {"use_sliding_window": True, "max_window_layers": 1} if family.startswith("qwen") else {}
    return {"sliding_window": window} | qwen | ({"use_sliding_window": True} if family == "smollm3" else {})


def save_checkpoint(
    folder, family="llama", *, seed=0, dtype="float32", sharded=False, tied=True, rope="default", window=None,
    large_biases=None, tokenizer=True, template_file=False, **settings,
):  # fmt: skip
    """Save a model through transformers and return its folder; skips the test if transformers is missing.

    `rope` is a key of ROPES or a dict of rope_parameters. `large_biases` are added to some K and Q biases of the
    even layers. `settings` are config.json keys, such as head_dim=48 or **ODD_WIDTHS.
    """
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    parameters = {"rope_theta": 1e6 if family.startswith("qwen") else 1e4}
    parameters |= {"rope_type": rope, **ROPES[rope]} if isinstance(rope, str) else rope
    if family == "gemma4_text" and rope == "default":
        parameters |= {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    if family in ("gemma3_text", "gemma4_text"):
        parameters = {"full_attention": parameters, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}}
    settings = _SHAPE | _FAMILY_SETTINGS.get(family, {}) | _window_settings(family, window) | settings
    settings |= {} if family == "gpt2" else {"rope_parameters": parameters}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        scalars = [item for item in model.named_buffers() if item[0].endswith("layer_scalar")]
        for name, parameter in sorted([*model.named_parameters(), *scalars]):
            values = _seeded_tensor(name, tuple(parameter.shape), rng, family)
            parameter.copy_(torch.from_numpy(values))
        for layer in model.model.layers[::2] if large_biases else ():
            _add_large_biases(layer.self_attn, *large_biases)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="300KB" if sharded else "1GB")
    if tokenizer:
        save_tokenizer(Path(folder), template_file=template_file)
    return Path(folder)


def transformers_logits(name_or_folder, ids):
    """float32 [tokens, vocab], by eager attention, the one form that applies every family's softcap."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, attn_implementation="eager", experts_implementation="eager", dtype="float32"
    )
    with torch.no_grad():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def save_llama(
    folder, *, seed=0, dtype="float32", shards=1, tied=True, tokenizer=True, template_file=False, **settings
):
    """Save a model with numpy and safetensors alone, and return its folder. `settings` are config.json keys."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    later = _FAMILY_SETTINGS.get(settings["model_type"], {}) if settings.get("model_type") in LATER_FAMILIES else {}
    settings = {"model_type": "llama", "tie_word_embeddings": tied} | _SHAPE | later | settings
    (folder / "config.json").write_text(json.dumps(settings))
    config, rng = read_config(settings), np.random.default_rng(seed)
    shapes = {place.name: place.shape for place in stored_places(config).values()}
    tensors = {
        name: _seeded_tensor(name, shape, rng, config.family).astype(DTYPES[dtype]) for name, shape in shapes.items()
    }
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    if tokenizer:
        save_tokenizer(folder, template_file=template_file)
    return folder


def edit_tensors(path, changes):
    """Adds or replaces tensors in a safetensors file. None removes one."""
    tensors = load_file(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def save_adapter(folder, base, modules=("q_proj", "v_proj"), *, ranks=None, seed=0, dtype="float32", **settings):
    """Save a LoRA adapter for the checkpoint in `base` as PEFT would, and return its folder.

    `modules` are endings of module names. `ranks` gives whole names another rank than `r`. `settings` are
    adapter_config.json keys.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(modules)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    config = read_config(json.loads((Path(base) / "config.json").read_text()) | {"tie_word_embeddings": False})
    rng, tensors = np.random.default_rng(seed), {}
    for module, _, shape, _, _, is_transposed, _ in stored_places(config).values():
        if module.endswith(tuple(modules)) and len(shape) == 2:
            rank, embedding = (ranks or {}).get(module, settings["r"]), "embed_tokens" in module
            outputs, inputs = shape[::-1] if embedding or is_transposed else shape
            for factor, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
                name = f"lora_embedding_{factor}" if embedding else f"lora_{factor}.weight"
                tensors[f"base_model.model.{module}.{name}"] = (0.06 * rng.standard_normal(size)).astype(DTYPES[dtype])
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder

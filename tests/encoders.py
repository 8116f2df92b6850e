"""Tiny encoder checkpoints with seeded weights, in the layout of sentence-transformers."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from intattn.runtime.architectures.encoder_config import EncoderConfig
from intattn.runtime.architectures.encoder_reading import classifier_fields, encoder_shape
from intattn.runtime.architectures.families import ENCODER_FAMILIES
from intattn.runtime.architectures.parts import tensor_shapes
from tests.checkpoints import EOS, edit_json, edit_tensors, save_llama

MAX_TOKENS = 24
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_LETTERS = string.ascii_letters + string.digits
VOCABULARY = [*SPECIAL, *_LETTERS, *string.punctuation, *(f"##{letter}" for letter in _LETTERS)]
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "mpnet": "MPNet"}
_CLASSES |= {"distilbert": "DistilBert", "nomic_bert": "NomicBert", "modernbert": "ModernBert"}
_FAMILY_SETTINGS = {
    "distilbert": dict(dim=64, hidden_dim=96, n_layers=2, n_heads=2),
    "modernbert": dict(num_hidden_layers=3, global_attn_every_n_layers=2, local_attention=8)
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *names):
    paths = ["" if name == "Transformer" else f"{index}_{name}" for index, name in enumerate(names)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(zip(names, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)


def _write_tokenizer(folder, family):
    """A token for each character but white space."""
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    second = "$B:1 [SEP]:1" if family == "bert" else "[SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {second}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = "BertTokenizer" if family == "bert" else "PreTrainedTokenizerFast"
    settings = {"tokenizer_class": kind, "do_lower_case": False, "model_max_length": MAX_TOKENS, "pad_token": "[PAD]"}
    write_json(folder / "tokenizer_config.json", settings)


def _write_weights(folder, settings, classifies):
    fields = dict(max_tokens=1, lower_case=False, prompts={}, default_prompt="", pooling="first", dimensions=1)
    fields |= encoder_shape(settings) | {"output": "vector"}
    if classifies:
        fields |= classifier_fields(settings, fields["hidden"])
        fields["output"] = "logit" if fields["dimensions"] == 1 else "softmax"
    config, rng, tensors = EncoderConfig(**fields), np.random.default_rng(0), {}
    places = ENCODER_FAMILIES[config.family].names.places(tensor_shapes(config))
    for role, layer in tensor_shapes(config):
        bare, prefixed = sorted(places[role, layer][:2], key=lambda place: len(place.name))
        place = prefixed if classifies and not bare.name.startswith(("classifier", "pre_classifier", "head.")) else bare
        shape = place.shape
        values = rng.standard_normal(shape) * (0.2 if len(shape) == 1 else shape[1] ** -0.5) + role.endswith("norm")
        tensors[place.name] = (values * (2 if role == "offsets" else 1)).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _write_bert(folder, family, labels, changes):
    settings = dict(
        model_type=family, vocab_size=len(VOCABULARY), hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=40, type_vocab_size=2 if family == "bert" else 1, pad_token_id=1,
        architectures=[_CLASSES[family] + ("ForSequenceClassification" if labels else "Model")],
        id2label=dict(enumerate(labels or ["score"])),
    ) | _FAMILY_SETTINGS.get(family, {}) | changes  # fmt: skip
    write_json(folder / "config.json", settings)
    _write_tokenizer(folder, family)
    _write_weights(folder, json.loads(json.dumps(settings)), bool(labels))
    return settings["hidden_size"]


def _write_decoder(folder, family, labels, changes):
    named = {"architectures": ["ItsForSequenceClassification"], "id2label": dict(enumerate(labels))} if labels else {}
    save_llama(folder, model_type=family, **{"pad_token_id": EOS} | changes)
    edit_json(folder / "config.json", **named)
    edit_json(folder / "tokenizer_config.json", pad_token="</s>", model_max_length=MAX_TOKENS)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    if labels:
        score = np.random.default_rng(0).standard_normal((len(labels), width)) * width**-0.5
        edit_tensors(folder / "model.safetensors", {"score.weight": score.astype(np.float32)})
    return width


def write_head(folder, width, pooling, dense):
    write_modules(folder, "Transformer", "Pooling", *["Dense"] * len(dense), "Normalize")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": width} | flags)
    for index, (outputs, activation, has_bias) in enumerate(dense, 2):
        place, rng = folder / f"{index}_Dense", np.random.default_rng(index)
        named = f"torch.nn.modules.{'linear' if activation == 'Identity' else 'activation'}.{activation}"
        write_json(place / "config.json", dict(in_features=width, out_features=outputs, bias=has_bias))
        edit_json(place / "config.json", activation_function=named)
        tensors = {"linear.weight": rng.standard_normal((outputs, width)) * width**-0.5}
        tensors |= {"linear.bias": 0.2 * rng.standard_normal(outputs)} if has_bias else {}
        save_file({name: x.astype(np.float32) for name, x in tensors.items()}, place / "model.safetensors")
        width = outputs


def write_encoder(
    folder, family="bert", *, ranks=False, labels=(), prompts=None, pooling="mean_tokens", dense=(), **changes
):
    """Any language model's family serves too. `dense` has each module's outputs, its activation and whether it has a
    bias. `changes` are keys of config.json."""
    folder, labels = Path(folder), ["score"] if ranks else list(labels)
    width = (_write_bert if family in _CLASSES else _write_decoder)(folder, family, labels, changes)
    if prompts:
        write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    if not labels:
        write_head(folder, width, pooling, dense)
    return folder

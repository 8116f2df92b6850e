"""Tiny encoder checkpoints with seeded weights, in the layout of sentence-transformers."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from intattn.runtime.architectures.encoder_config import EncoderConfig
from intattn.runtime.architectures.families import ENCODER_FAMILIES
from intattn.runtime.architectures.parts import tensor_shapes
from intattn.runtime.architectures.reading import encoder_shape

MAX_TOKENS = 24
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_LETTERS = string.ascii_letters + string.digits
VOCABULARY = [*SPECIAL, *_LETTERS, *string.punctuation, *(f"##{letter}" for letter in _LETTERS)]
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}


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


def _write_weights(folder, settings, ranks):
    rest = dict(max_tokens=1, lower_case=False, prompts={}, default_prompt="", pooling="first", dimensions=1)
    config = EncoderConfig(**encoder_shape(settings), **rest, output="logit" if ranks else "vector")
    rng, tensors = np.random.default_rng(0), {}
    places = ENCODER_FAMILIES[config.family].names.places(tensor_shapes(config))
    for (role, layer), shape in tensor_shapes(config).items():
        values = rng.standard_normal(shape) * (0.2 if len(shape) == 1 else shape[1] ** -0.5) + role.endswith("norm")
        bare, prefixed, *_ = (place.name for place in places[role, layer])
        tensors[prefixed if ranks and not bare.startswith("classifier") else bare] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_encoder(folder, family="bert", *, ranks=False, prompts=None, **changes):
    """`changes` are keys of config.json."""
    folder = Path(folder)
    settings = dict(
        model_type=family, vocab_size=len(VOCABULARY), hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=40, type_vocab_size=2 if family == "bert" else 1, pad_token_id=1,
        architectures=[_CLASSES[family] + ("ForSequenceClassification" if ranks else "Model")], id2label={"0": "score"},
    ) | changes  # fmt: skip
    write_json(folder / "config.json", settings)
    _write_tokenizer(folder, family)
    _write_weights(folder, settings, ranks)
    if prompts:
        write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    if not ranks:
        write_modules(folder, "Transformer", "Pooling", "Normalize")
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
        pooling = {"word_embedding_dimension": settings["hidden_size"], "pooling_mode_mean_tokens": True}
        write_json(folder / "1_Pooling" / "config.json", pooling)
    return folder

"""An encoder's ids and token types, beside those of transformers."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import intattn
from intattn.runtime.sources.encoder_checkpoint import EncoderCheckpoint
from intattn.runtime.sources.hub import locate
from tests.checkpoints import edit_json
from tests.encoders import write_encoder

TEXTS = ["a b ", " a\tb\nc", "Ab,  c", "", "é"]
SETTINGS, NO_TYPES = "tokenizer_config.json", ["input_ids", "attention_mask"]


def read(folder, query=None):
    return [(text.tokens, text.types) for text in intattn.load_encoder(folder).tokenize(TEXTS, query=query)]


def read_by_transformers(folder, query=None):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(TEXTS) if query is None else tokenizer([query] * len(TEXTS), TEXTS)
    types = batch.get("token_type_ids") or [[0] * len(ids) for ids in batch.input_ids]
    return list(zip(batch.input_ids, types, strict=True))


def with_pieces(folder, pre_tokenizer, normalizer=None):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁a", "▁b", *"abcA,"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(pieces[:5])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / SETTINGS).write_text("{}")
    return folder


@pytest.mark.parametrize("settings", [{"model_input_names": NO_TYPES}, {"tokenizer_class": "TokenizersBackend"}])
def test_a_pair_has_type_0_throughout_where_the_model_gets_no_types(tmp_path, settings):
    folder = write_encoder(tmp_path, ranks=True)
    typed = read(folder, "q")
    edit_json(folder / SETTINGS, **settings)
    assert typed[0][1] == [0, 0, 0, 1, 1, 1] and read(folder, "q") == [(ids, [0] * len(ids)) for ids, _ in typed]


def test_xlm_roberta_parts_words_at_white_space(tmp_path):
    folder = with_pieces(write_encoder(tmp_path, "xlm-roberta"), pre_tokenizers.Metaspace())
    assert read(folder)[0][0] == [0, 6, 7, 2]


def test_a_pipeline_that_was_right_needs_no_amendment(tmp_path):
    folder = with_pieces(write_encoder(tmp_path, "xlm-roberta"), None, normalizers.Strip())
    older = {"type": "Metaspace", "replacement": "▁", "str_rep": "▁", "add_prefix_space": True}
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, older]}
    edit_json(folder / "tokenizer.json", pre_tokenizer=words)
    assets = EncoderCheckpoint(locate(str(folder), None)).text_assets
    assert (assets.amendments, assets.tokenizer_json) == ({}, (folder / "tokenizer.json").read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize("query", [None, "c "])
@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"model_input_names": NO_TYPES}, {}),
        *(({"tokenizer_class": name}, {}) for name in ("TokenizersBackend", "DistilBertTokenizer", "ElectraTokenizer")),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": [*NO_TYPES, "token_type_ids"]}, {}),
        ({}, {"normalizer": {"type": "Lowercase"}, "pre_tokenizer": {"type": "WhitespaceSplit"}}),
        ({"sep_token": "[MASK]"}, {}),
        (
            {"truncation_side": "right"},
            {"truncation": {"direction": "Left", "max_length": 99, "strategy": "LongestFirst", "stride": 0}},
        ),
    ],
    ids=json.dumps,
)
def test_bert_reads_as_transformers_does(tmp_path, settings, file, query):
    folder = write_encoder(tmp_path, ranks=query is not None)
    edit_json(folder / SETTINGS, **settings)
    edit_json(folder / "tokenizer.json", **file)
    assert read(folder, query) == read_by_transformers(folder, query)


@pytest.mark.slow
@pytest.mark.parametrize("query", [None, "c "])
@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": False}, {"tokenizer_class": "TokenizersBackend"}])
def test_xlm_roberta_reads_as_transformers_does(tmp_path, settings, query):
    folder = write_encoder(tmp_path, "xlm-roberta", ranks=query is not None)
    edit_json(with_pieces(folder, pre_tokenizers.Metaspace(), normalizers.Lowercase()) / SETTINGS, **settings)
    assert read(folder, query) == read_by_transformers(folder, query)

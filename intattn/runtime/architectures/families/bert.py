"""BERT, RoBERTa and XLM-RoBERTa: encoders that differ only in their names, and in where positions start."""

from functools import partial

from ....checks import integer
from ...tables.limits import MAX_POSITIONS
from ..encoder_family import EncoderFamily, bert_shape, require
from ..family import Settings
from ..names import Names


def _names(prefix: str, pooler: str, scorer: str) -> Names:
    """The earliest checkpoints have a norm's gamma and beta."""
    tables = {"words": "word_embeddings", "positions": "position_embeddings", "types": "token_type_embeddings"}
    ends = {role: f"embeddings.{module}" for role, module in (tables | {"embedding_norm": "LayerNorm"}).items()}
    modules = {
        "q": "attention.self.query",
        "k": "attention.self.key",
        "v": "attention.self.value",
        "out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    return Names(
        ends=ends | {"pooler": pooler, "scorer": scorer},
        layer="encoder.layer.{}.",
        spellings=(modules,),
        prefixes=("", prefix),
        weights=(".weight", ".gamma"),
        biases=(".bias", ".beta"),
    )


def _bert(settings: Settings, vocab: int = 30522) -> Settings:
    require(settings, hidden_act="gelu", position_embedding_type="absolute")
    return bert_shape(settings, vocab=("vocab_size", vocab))


def _roberta(settings: Settings, vocab: int = 30522) -> Settings:
    pad = integer(settings.get("pad_token_id", 1), "pad_token_id", 0, MAX_POSITIONS)
    return _bert(settings, vocab) | {"pad_token": pad}


BERT_NAMES = _names("bert.", "pooler.dense", "classifier")
ROBERTA_NAMES = _names("roberta.", "classifier.dense", "classifier.out_proj")

BERT = EncoderFamily("bert", BERT_NAMES, _bert, predates_even8=True)
ROBERTA = EncoderFamily("roberta", ROBERTA_NAMES, partial(_roberta, vocab=50265), predates_even8=True)
XLM_ROBERTA = EncoderFamily("xlm-roberta", ROBERTA_NAMES, _roberta, predates_even8=True)

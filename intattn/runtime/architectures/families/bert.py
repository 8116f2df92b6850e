"""BERT, RoBERTa and XLM-RoBERTa: encoders that differ only in their names, and in where positions start."""

from typing import NamedTuple

from ..names import Names


class EncoderFamily(NamedTuple):
    model_type: str
    names: Names
    counts_from_pad: bool  # positions start after the pad token's id
    vocab: int  # what transformers assumes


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


BERT = EncoderFamily("bert", _names("bert.", "pooler.dense", "classifier"), False, 30522)
ROBERTA = EncoderFamily("roberta", _names("roberta.", "classifier.dense", "classifier.out_proj"), True, 50265)
XLM_ROBERTA = ROBERTA._replace(model_type="xlm-roberta", vocab=30522)

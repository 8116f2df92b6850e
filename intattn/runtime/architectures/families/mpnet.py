"""MPNet: RoBERTa with no token types, whose scores get a bias for the distance from query to key."""

from ..encoder_config import OFFSET_BUCKETS
from ..encoder_family import NO_TYPES, EncoderFamily, bert_shape, require
from ..family import Settings
from .bert import ROBERTA_NAMES


def _body(settings: Settings) -> Settings:
    """transformers takes the pad token to be 1, whatever the config says."""
    require(settings, hidden_act="gelu", relative_attention_num_buckets=OFFSET_BUCKETS)
    return bert_shape(settings, vocab=("vocab_size", 30527)) | NO_TYPES | {"pad_token": 1, "offset_biases": True}


MPNET = EncoderFamily(
    "mpnet",
    ROBERTA_NAMES.but(
        {role: f"attention.attn.{role[0]}" for role in ("q", "k", "v", "out")}
        | {"attention_norm": "attention.LayerNorm"}
    )._replace(ends=ROBERTA_NAMES.ends | {"offsets": "encoder.relative_attention_bias"}, prefixes=("", "mpnet.")),
    _body,
)

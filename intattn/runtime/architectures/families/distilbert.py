"""DistilBERT: BERT with no token types, under names of its own."""

from ..encoder_family import NO_TYPES, Classifier, EncoderFamily, bert_shape, require
from ..family import Settings
from .bert import BERT_NAMES


def _body(settings: Settings) -> Settings:
    """Sinusoidal positions are stored like learned ones. transformers takes BERT's keys as aliases."""
    require(settings, activation="gelu")
    own = {"hidden": ("dim", 768), "mlp": ("hidden_dim", 3072), "layers": ("n_layers", 6), "heads": ("n_heads", 12)}
    aliases = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
    settings = settings | {key: settings[alias] for key, alias in aliases.items() if alias in settings}
    return bert_shape(settings, **own) | NO_TYPES | {"norm_eps": 1e-12}


DISTILBERT = EncoderFamily(
    "distilbert",
    BERT_NAMES.but(
        {role: f"attention.{role}_lin" for role in ("q", "k", "v", "out")}
        | {"attention_norm": "sa_layer_norm", "up": "ffn.lin1", "down": "ffn.lin2", "mlp_norm": "output_layer_norm"}
    )._replace(
        ends=BERT_NAMES.ends | {"pooler": "pre_classifier"}, layer="transformer.layer.{}.", prefixes=("", "distilbert.")
    ),
    _body,
    lambda settings: Classifier(activation="relu"),
)

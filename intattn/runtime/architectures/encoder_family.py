"""What describes a family of encoders: how its config.json is read, and what its tensors are called."""

from collections.abc import Callable
from typing import NamedTuple

from ...checks import integer
from ..tables.limits import MAX_POSITIONS
from .family import Family, Settings
from .names import Names

# By field of an encoder: its usual key, and what transformers assumes.
BERT_KEYS = {
    "vocab": ("vocab_size", 30522),
    "hidden": ("hidden_size", 768),
    "mlp": ("intermediate_size", 3072),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "positions": ("max_position_embeddings", 512),
    "types": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
NO_TYPES = {"types": 1, "no_types": True}


class Classifier(NamedTuple):
    """What a sequence classifier has before its last product."""

    pooling: str = "first"
    activation: str | None = "tanh"  # of its pooler, a square product; None if it has none
    pooler_bias: bool = True
    pooler_norm: bool = False
    scorer_bias: bool = True


class EncoderFamily(NamedTuple):
    model_type: str
    names: Names
    body: Callable[[Settings], Settings] | Family  # what gives its fields of an `EncoderConfig`; or a decoder's layers
    classifier: Callable[[Settings], Classifier] = lambda settings: Classifier()
    reads_own_code: bool = False  # its `body` checks all that the code named in `auto_map` could do otherwise
    predates_even8: bool = False  # its defaults are the int8 weights and precision, for the sake of its released bits


def require(settings: Settings, **only: object) -> None:
    """These keys must be absent, or have these values."""
    for key, value in only.items():
        if settings.get(key, value) != value:
            raise ValueError(f"unsupported setting {key} = {settings[key]!r:.60}")


def bert_shape(settings: Settings, **keys: tuple[str, object]) -> Settings:
    """`keys` are those that differ from BERT's."""
    fields = {field: settings.get(key, default) for field, (key, default) in (BERT_KEYS | keys).items()}
    integer(fields["positions"], "max_position_embeddings", 1, MAX_POSITIONS)
    return fields | {"pad_token": -1}

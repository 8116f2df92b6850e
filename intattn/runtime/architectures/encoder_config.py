"""The shape of an encoder, and how it makes a text's vector or score, in one spelling for every family."""

from dataclasses import dataclass
from typing import Any

from ...checks import integer
from ..tables.fields import stored_fields
from ..tables.limits import MAX_MODEL_HEAD_DIM, MAX_POSITIONS
from ..tables.versions import ENCODER_FIELDS
from ..tables.weight_formats import PLAIN_WEIGHTS
from .config import MAX_SHAPE, Config, check_choices, settle_numbers, stored_arguments

IS_ENCODER = "an encoder, which gives no text: use load_encoder, or `intattn embed`"
IS_DECODER = "a language model, not an encoder: use load, or `intattn generate`"

_MAX_SIZES = MAX_SHAPE | {"positions": MAX_POSITIONS, "types": 1024}


@dataclass(frozen=True)
class EncoderConfig:
    family: str
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    positions: int  # rows of their table
    types: int
    norm_eps: float
    pad_token: int  # it takes the position of its own id, and the others count on from the next; -1 for none
    max_tokens: int
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    pooling: str
    output: str  # "logit" and "sigmoid" are a cross-encoder's score
    dimensions: int  # the first so many of a vector are kept
    weights: str = PLAIN_WEIGHTS  # or "even8", in which the values' biases have moved to the output product

    def __post_init__(self) -> None:
        check_choices(self, ENCODER_FIELDS)
        for name, limit in _MAX_SIZES.items():
            integer(getattr(self, name), name, 1, limit)
        settle_numbers(self, norm_eps=(0, 1))
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        integer(self.head_dim, "hidden / heads", 1, MAX_MODEL_HEAD_DIM)
        integer(self.pad_token, "pad_token", -1, self.positions - 2)
        integer(self.max_tokens, "max_tokens", 1, self.positions - self.pad_token - 1)
        integer(self.dimensions, "dimensions", 1, 1 if self.ranks else self.hidden)
        if not isinstance(self.prompts, dict) or not all(isinstance(text, str) for text in self.prompts.values()):
            raise ValueError("prompts must map names to text")
        if self.ranks and self.pooling != "first":
            raise ValueError("a score must come from the first token")

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def ranks(self) -> bool:
        return self.output in ("logit", "sigmoid")

    def to_stored(self) -> dict[str, Any]:
        """As a model file holds it, and as the encoder's digest hashes it."""
        return stored_fields(self, ENCODER_FIELDS)

    @classmethod
    def from_json(cls, text: str | bytes) -> "EncoderConfig":
        with stored_arguments(text, ENCODER_FIELDS, "encoder") as values:
            return cls(**values)


AnyConfig = Config | EncoderConfig


def is_encoder_config(stored: dict[str, Any]) -> bool:
    return "pooling" in stored

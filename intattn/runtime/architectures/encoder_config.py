"""An encoder is a body and a head, which makes a text's vector, score or labels. One spelling serves every family."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ...checks import integer
from ..tables.fields import stored_fields
from ..tables.limits import MAX_HIDDEN, MAX_MODEL_HEAD_DIM, MAX_POSITIONS
from ..tables.versions import DENSE_FIELDS, ENCODER_FIELDS
from ..tables.weight_formats import PLAIN_WEIGHTS
from .config import MAX_SHAPE, Config, Rope, check_choices, settle_numbers, stored_arguments

IS_ENCODER = "an encoder, which gives no text: use load_encoder, or `intattn embed`"
IS_DECODER = "a language model, not an encoder: use load, or `intattn generate`"
MAX_DENSE = 8  # layers in a head
OFFSET_BUCKETS = 32

_MAX_SIZES = MAX_SHAPE | {"positions": MAX_POSITIONS, "types": 1024}


@dataclass(frozen=True)
class DenseSpec:
    outputs: int
    activation: str = "none"
    has_bias: bool = True
    has_norm: bool = False  # a LayerNorm follows the activation

    def __post_init__(self) -> None:
        check_choices(self, DENSE_FIELDS)
        integer(self.outputs, "the outputs of a dense layer", 1, MAX_HIDDEN)


@dataclass(frozen=True)
class EncoderConfig:
    """Its body has BERT's layers, with a norm after each sum; or, if it has a `decoder`, that one's."""

    family: str
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    positions: int  # rows of their table, where it has one
    types: int
    norm_eps: float
    # It takes the position of its own id, and the others count on from the next; -1 for none. With a decoder, it is
    # only never the last token that is pooled.
    pad_token: int
    max_tokens: int
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    pooling: str
    output: str  # "logit" and "sigmoid" are a cross-encoder's score; "softmax" and "sigmoids" are of several labels
    dimensions: int  # the first so many of the head's outputs are kept
    weights: str = PLAIN_WEIGHTS  # or "even8", in which BERT's value biases have moved to the output product
    offset_biases: bool = False  # each head adds a learned bias to a score, by the distance from query to key
    rope: Rope | None = None  # in place of a table of positions
    gated_mlp: bool = False  # with SiLU, in place of GELU
    unbiased_products: bool = False
    no_types: bool = False
    fine_layers: bool = False  # BERT's layers and words have 16-bit weights, with fine inputs and wide attention
    decoder: Config | None = None
    dense: tuple[DenseSpec, ...] = ()  # after the pooling. A score with none has BERT's pooler and scorer
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choices(self, ENCODER_FIELDS)
        for name, limit in _MAX_SIZES.items():
            integer(getattr(self, name), name, 1, limit)
        settle_numbers(self, norm_eps=(0, 1))
        if self.decoder:
            self._check_decoder(self.decoder)
        else:
            self._check_layers()
        if not isinstance(self.prompts, dict) or not all(isinstance(text, str) for text in self.prompts.values()):
            raise ValueError("prompts must map names to text")
        self._check_head()

    def _check_layers(self) -> None:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        integer(self.head_dim, "hidden / heads", 1, MAX_MODEL_HEAD_DIM)
        integer(self.pad_token, "pad_token", -1, self.positions - 2)
        integer(self.max_tokens, "max_tokens", 1, self.positions - self.pad_token - 1)
        if self.rope and not self.unbiased_products:
            raise ValueError("RoPE cannot go with biases on the products")
        if self.rope and (self.head_dim % 2 or self.pad_token >= 0 or self.rope.pairs or self.rope.kind == "longrope"):
            raise ValueError("RoPE must turn whole heads of even size, by positions that count from 0")

    def _check_decoder(self, decoder: Config) -> None:
        for name, value in (shape_around(decoder) | {"weights": decoder.weights}).items():
            if getattr(self, name) != value:
                raise ValueError(f"{name} must be its decoder's, {value!r:.40}")
        if not decoder.tied_head:
            raise ValueError("an encoder's decoder cannot have a head of its own")
        integer(self.pad_token, "pad_token", -1, self.vocab - 1)
        integer(self.max_tokens, "max_tokens", 1, decoder.context if decoder.learned_positions else self.positions)

    def _check_head(self) -> None:
        integer(len(self.dense), "the number of dense layers", 0, MAX_DENSE if self.embeds else 2)
        integer(self.dimensions, "dimensions", 1 if self.embeds else self.outputs, 1 if self.ranks else self.outputs)
        if self.ranks and not self.dense and self.pooling != "first":
            raise ValueError("a score must come from the first token")
        if len(self.labels) != (0 if self.embeds or not self.dense else self.outputs):
            raise ValueError("labels must name each output of a classifier")
        if twice := [label for label, count in Counter(self.labels).items() if count > 1]:
            raise ValueError(f"two labels have the name {twice[0]!r:.60}")

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def embeds(self) -> bool:
        return self.output in ("vector", "unit_vector")

    @property
    def ranks(self) -> bool:
        return self.output in ("logit", "sigmoid")

    @property
    def has_several_labels(self) -> bool:
        return not self.embeds and not self.ranks

    @property
    def head(self) -> dict[str, DenseSpec]:
        """Its dense layers in order, by the names of their parts."""
        if self.embeds:
            return {f"dense_{index}": dense for index, dense in enumerate(self.dense)}
        layers = self.dense or (DenseSpec(self.hidden, "tanh"), DenseSpec(1))
        return dict(zip(("pooler", "scorer")[-len(layers) :], layers, strict=True))

    @property
    def outputs(self) -> int:
        return [self.hidden, *(dense.outputs for dense in self.head.values())][-1]

    def with_weights(self, weights: str) -> "EncoderConfig":
        return replace(self, weights=weights, decoder=self.decoder and replace(self.decoder, weights=weights))

    def to_stored(self) -> dict[str, Any]:
        """As a model file holds it, and as the encoder's digest hashes it."""
        return stored_fields(self, ENCODER_FIELDS)

    @classmethod
    def from_json(cls, text: str | bytes) -> "EncoderConfig":
        with stored_arguments(text, ENCODER_FIELDS, "encoder") as values:
            readers = {"rope": Rope.from_stored, "decoder": Config.from_stored}
            values |= {name: read(values[name]) for name, read in readers.items() if name in values}
            values["dense"] = tuple(DenseSpec(**dense) for dense in values.get("dense", ()))
            return cls(**values)


AnyConfig = Config | EncoderConfig


def shape_around(decoder: Config) -> dict[str, Any]:
    """The fields of an `EncoderConfig` that follow from its decoder."""
    shared = {name: getattr(decoder, name) for name in ("family", "norm_eps", *MAX_SHAPE)}
    return shared | {"types": 1, "no_types": True, "decoder": decoder}


def is_encoder_config(stored: dict[str, Any]) -> bool:
    return "pooling" in stored

"""The shape of a decoder, in one spelling for every family."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, get_origin

from ..checks import integer
from .formats import limits
from .formats.fields import Fields, NewerError, check_fields, stored_fields
from .formats.limits import MAX_CONTEXT
from .formats.versions import CONFIG_FIELDS, ROPE_FIELDS, canonical_json
from .formats.weight_formats import PLAIN_WEIGHTS, WEIGHT_FORMATS

Weights = str  # a key of WEIGHT_FORMATS
WEIGHTS = tuple(WEIGHT_FORMATS)

MAX_SHAPE = {  # of an encoder too
    "vocab": limits.MAX_VOCAB,
    "hidden": limits.MAX_HIDDEN,
    "mlp": limits.MAX_MLP,
    "layers": limits.MAX_LAYERS,
    "heads": limits.MAX_HEADS,
}
_MAX_SIZES = MAX_SHAPE | {"kv_heads": limits.MAX_HEADS, "head_dim": limits.MAX_MODEL_HEAD_DIM, "context": MAX_CONTEXT}


def settle_numbers(settings: Any, **ranges: tuple[float, float]) -> None:
    """Range-check real fields and store them as floats, so that 10000 and 1e4 serialise alike."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if type(value) not in (int, float) or not low <= value <= high:
            raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
        object.__setattr__(settings, name, abs(float(value)))


def check_choices(settings: Any, table: Fields) -> None:
    """Check the fields that are declared as bool, str, tuple or one of a few names."""
    for field in fields(settings):
        value, kind = getattr(settings, field.name), get_origin(field.type) or field.type
        if kind in (bool, str, tuple) and type(value) is not kind:
            raise ValueError(f"{field.name} must be a {kind.__name__}, not {value!r:.40}")
        if (choices := table[field.name].choices) and value not in choices:
            raise ValueError(f"{field.name} must be one of {', '.join(choices)}, not {value!r:.40}")


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Channel d pairs with d + head_dim / 2."""

    theta: float
    kind: str = "default"
    factor: float = 1.0  # slow channels turn this many times slower
    original_context: int = 0  # llama3, yarn: the span over which turns are counted
    slow_turns: float = 0.0  # llama3, yarn: channels with fewer turns are slowed in full
    fast_turns: float = 0.0  # llama3, yarn: channels with more turns are left alone
    truncate: bool = True  # yarn: the ramp between the two starts and ends on whole channels
    attention_factor: float = 0.0  # yarn: multiplies cos and sin; 0 derives it from the two below
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        check_choices(self, ROPE_FIELDS)
        blended = self.kind in ("llama3", "yarn")
        turns = (1e-6 if blended else 0, 1e6)
        settle_numbers(self, theta=(2, 1e15), factor=(1, 1e6), slow_turns=turns, fast_turns=turns)
        settle_numbers(self, attention_factor=(0, 16), mscale=(0, 16), mscale_all_dim=(0, 16))
        integer(self.original_context, "original_context", int(blended), MAX_CONTEXT)
        if blended and self.fast_turns < self.slow_turns:
            raise ValueError(f"fast_turns ({self.fast_turns}) must not be below slow_turns ({self.slow_turns})")

    @property
    def scaled_context(self) -> int:
        """The positions that YaRN stretches the original ones to. No other kind promises any."""
        return math.floor(Fraction(self.factor) * self.original_context) if self.kind == "yarn" else 0


@dataclass(frozen=True)
class Config:
    """A new field needs a default that means what older models do, and a row in formats/versions.py."""

    family: str
    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # the distinct settings: one, or two where sliding layers have their own
    layer_ropes: tuple[int, ...]  # per layer, an index into `ropes`
    layer_windows: tuple[int, ...]  # per layer, how many earlier keys a query sees; -1 for all
    score_divisor: float  # scores are divided by its square root
    activation: str = "silu"
    tied_head: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP outputs are normalised before they join the residual
    gain_offset: bool = False  # the checkpoint holds each norm gain minus one
    scale_embedding: bool = False  # embeddings are multiplied by sqrt(hidden)
    score_softcap: float = 0.0
    logit_softcap: float = 0.0
    stop_tokens: tuple[int, ...] = ()
    weights: Weights = PLAIN_WEIGHTS  # how conversion chose the codes, and in how many bits

    def __post_init__(self) -> None:
        check_choices(self, CONFIG_FIELDS)
        for name, limit in _MAX_SIZES.items():
            integer(getattr(self, name), name, 1, limit)
        caps = (0, limits.MAX_MODEL_SOFTCAP)
        settle_numbers(self, norm_eps=(0, 1), score_divisor=(1e-3, 1e9), score_softcap=caps, logit_softcap=caps)
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, not {self.head_dim}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        integer(self.heads * self.head_dim, "heads * head_dim", 1, limits.MAX_QUERY_WIDTH)
        if not 1 <= len(self.ropes) <= limits.MAX_ROPES or not all(isinstance(rope, Rope) for rope in self.ropes):
            raise ValueError(f"ropes must hold 1 to {limits.MAX_ROPES} Rope settings")
        for name in ("layer_ropes", "layer_windows"):
            if len(getattr(self, name)) != self.layers:
                raise ValueError(f"{name} must have one entry for each of the {self.layers} layers")
        for name, low, high in (
            ("layer_ropes", 0, len(self.ropes) - 1),
            ("layer_windows", -1, MAX_CONTEXT),
            ("stop_tokens", 0, self.vocab - 1),
        ):
            for value in getattr(self, name):
                integer(value, f"each of {name}", low, high)

    @property
    def longest_context(self) -> int:
        """A YaRN factor may reach past `context`, which many checkpoints leave at the length before scaling."""
        unwindowed = [rope for rope, window in zip(self.layer_ropes, self.layer_windows, strict=True) if window < 0]
        reach = min(self.ropes[rope].scaled_context for rope in unwindowed or self.layer_ropes)
        return min(max(reach, self.context), MAX_CONTEXT)

    def checked_context(self, context: int | None) -> int:
        """The positions that a caller asks for, or the model's own."""
        return self.context if context is None else integer(context, "context", 1, self.longest_context)

    def to_stored(self) -> dict[str, Any]:
        """As a model file holds it, and as the model's digest hashes it."""
        return stored_fields(self, CONFIG_FIELDS)

    def to_json(self) -> str:
        return canonical_json(self.to_stored())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Config":
        with stored_arguments(text, CONFIG_FIELDS, "model") as values:
            values["ropes"] = tuple(Rope(**rope) for rope in values["ropes"])
            return cls(**values)


@contextmanager
def stored_arguments(text: str | bytes, table: Fields, kind: str) -> Iterator[dict[str, Any]]:
    """Around making a config from its JSON, so that any fault is named as the config's."""
    try:
        if not isinstance(stored := json.loads(text), dict):
            raise ValueError("it must be a JSON object")
        check_fields("the config", stored, table)
        yield {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    except NewerError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"invalid {kind} config: {error}") from None

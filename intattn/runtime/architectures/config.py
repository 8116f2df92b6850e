"""The shape of a decoder, in one spelling for every family."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from enum import IntEnum, IntFlag
from fractions import Fraction
from typing import Any, get_origin

from ...checks import integer
from ..tables import limits
from ..tables.fields import Fields, NewerError, check_fields, stored_fields
from ..tables.limits import MAX_CONTEXT
from ..tables.versions import CONFIG_FIELDS, DECODER_BODY_FIELDS, ROPE_FIELDS, canonical_json
from ..tables.weight_formats import PLAIN_WEIGHTS, WEIGHT_FORMATS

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
_MULTIPLIERS = 2**-10, 2**10
# What no kernel or conversion combines.
EXCLUSIVE_FIELDS = (
    ("experts", "mlp_bias"),
    ("experts", "plain_mlp"),
    ("whole_qk_norm", "qk_norm"),
    ("layer_norm", "no_input_norms"),
    ("layer_norm", "output_norms"),
    ("experts", "own_embedding"),
    ("whole_qk_norm", "shared_layers"),
    ("conv_taps", "shared_layers"),
)


def real(value: Any, name: str, low: float, high: float) -> float:
    """As a float, so that 10000 and 1e4 serialise alike."""
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
    return abs(float(value))


def settle_numbers(settings: Any, **ranges: tuple[float, float]) -> None:
    for name, bounds in ranges.items():
        object.__setattr__(settings, name, real(getattr(settings, name), name, *bounds))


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
    """Rotary positions. Channel d pairs with d + head_dim / 2. The kind "none" turns no pair."""

    theta: float
    kind: str = "default"
    factor: float = 1.0  # slow channels turn this many times slower
    original_context: int = 0  # llama3, yarn, longrope: the span over which turns are counted
    slow_turns: float = 0.0  # llama3, yarn: channels with fewer turns are slowed in full
    fast_turns: float = 0.0  # llama3, yarn: channels with more turns are left alone
    truncate: bool = True  # yarn: the ramp between the two starts and ends on whole channels
    attention_factor: float = 0.0  # yarn, longrope: multiplies cos and sin; 0 derives it
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    pairs: int = 0  # if only so many turn. In the checkpoint their channels come first, unless it is "proportional"
    factors: tuple[float, ...] = ()  # longrope: each pair turns this many times slower
    long_context: int = 0  # longrope, with its short factors: how far the checkpoint's long ones reach

    def __post_init__(self) -> None:
        check_choices(self, ROPE_FIELDS)
        blended = self.kind in ("llama3", "yarn")
        turns = (1e-6 if blended else 0, 1e6)
        settle_numbers(self, theta=(2, 1e15), factor=(1, 1e6), slow_turns=turns, fast_turns=turns)
        settle_numbers(self, attention_factor=(0, 16), mscale=(0, 16), mscale_all_dim=(0, 16))
        integer(self.original_context, "original_context", 2 if self.kind == "longrope" else int(blended), MAX_CONTEXT)
        integer(self.pairs, "pairs", 0, limits.MAX_MODEL_HEAD_DIM // 2)
        integer(self.long_context, "long_context", 0, MAX_CONTEXT)
        object.__setattr__(self, "factors", tuple(real(factor, "each factor", 0.5, 1e6) for factor in self.factors))
        if blended and self.fast_turns < self.slow_turns:
            raise ValueError(f"fast_turns ({self.fast_turns}) must not be below slow_turns ({self.slow_turns})")

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Rope":
        return cls(**_tupled(stored))

    @property
    def leading_pairs(self) -> int:
        """Those that the checkpoint keeps at the start of a head, paired among themselves; 0 if it pairs as we do."""
        return 0 if self.kind == "proportional" else self.pairs

    @property
    def scaled_context(self) -> int:
        """The positions that YaRN stretches the original ones to. No other kind promises any."""
        return math.floor(Fraction(self.factor) * self.original_context) if self.kind == "yarn" else 0


class Need(IntFlag):
    """Finer arithmetic, which a layer gets where the trial finds the usual too coarse."""

    FINE_INPUTS = 1
    WIDE_ATTENTION = 2
    FINE_WEIGHTS = 4


class Mixer(IntEnum):
    """How a layer mixes a token with those before it. In the order of intattn_mixer_kind."""

    ATTENTION = 0
    CONVOLUTION = 1
    DELTA_NET = 2


@dataclass(frozen=True)
class Config:
    """A new field needs a default that means what older models do, and a row in tables/versions.py."""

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
    layer_norm: bool = False  # in place of RMSNorm, with a bias
    no_input_norms: bool = False  # attention and the MLP read the residual stream as it is
    whole_qk_norm: bool = False  # one norm over all query heads, and one over all key heads
    plain_mlp: bool = False  # its activation multiplies no second product
    learned_positions: bool = False  # a row for each of `context` joins the embedding
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of attention's and the MLP's outputs
    logit_divisor: float = 1.0
    experts: int = 0  # in each layer but the dense ones
    active_experts: int = 0  # for each token
    expert_mlp: int = 0
    dense_layers: tuple[int, ...] = ()
    softmax_of_all: bool = False  # the active experts' shares are of all experts, and so sum to less than 1
    shared_expert: bool = False  # one more, which every token takes, with a share that a sigmoid gives
    layer_mixers: tuple[int, ...] = ()  # per layer, a Mixer; empty if all are attention
    conv_taps: int = 0  # the tokens that a convolution spans, in a delta net too
    conv_bias: bool = False  # on a convolution layer's filter, and on both its products
    delta_key_heads: int = 0
    delta_key_dim: int = 0
    delta_heads: int = 0  # of values
    delta_dim: int = 0
    gated_attention: bool = False  # a sigmoid multiplies each channel of attention's output
    full_head_dim: int = 0  # these two, where layers with no window have their own
    full_kv_heads: int = 0
    value_norm: bool = False  # an RMSNorm with no gain
    keys_as_values: bool = False  # in layers with no window, the keys' weights make the values too
    shared_layers: int = 0  # so many last ones read the keys and values of the last other layer with their window
    shared_mlp: int = 0  # their MLP's width, if it is not `mlp`
    own_embedding: int = 0  # the width of the embedding that each layer has for itself
    layer_gains: bool = False  # one number multiplies each layer's result
    # Only in an encoder's body:
    two_sided: bool = False  # a query sees as many keys ahead as its window has behind
    embedding_norm: bool = False  # a LayerNorm follows the embedding, and the first mixer has no norm of its own
    unbiased_norms: bool = False  # the checkpoint's LayerNorms have no bias
    # What conversion decides:
    weights: Weights = PLAIN_WEIGHTS  # how it chose the codes, and in how many bits
    layer_needs: tuple[int, ...] = ()  # per layer, a Need; empty if none has any
    fine_embedding: bool = False  # a second table has what rounding left of each row
    even_embedding: bool = False  # a tied head is balanced, so the embedding has gains that undo it

    def __post_init__(self) -> None:
        check_choices(self, DECODER_BODY_FIELDS)
        for name, limit in _MAX_SIZES.items():
            integer(getattr(self, name), name, 1, limit)
        caps = (0, limits.MAX_MODEL_SOFTCAP)
        settle_numbers(self, norm_eps=(0, 1), score_divisor=(1e-3, 1e9), score_softcap=caps, logit_softcap=caps)
        settle_numbers(
            self, **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logit_divisor"), _MULTIPLIERS)
        )
        self._check_heads()
        if not 1 <= len(self.ropes) <= limits.MAX_ROPES or not all(isinstance(rope, Rope) for rope in self.ropes):
            raise ValueError(f"ropes must hold 1 to {limits.MAX_ROPES} Rope settings")
        for name in ("layer_ropes", "layer_windows", "layer_needs", "layer_mixers"):
            if len(getattr(self, name)) not in (self.layers, *([0] if CONFIG_FIELDS[name].since > 1 else [])):
                raise ValueError(f"{name} must have one entry for each of the {self.layers} layers")
        for name, low, high in (
            ("layer_ropes", 0, len(self.ropes) - 1),
            ("layer_windows", -1, MAX_CONTEXT),
            ("stop_tokens", 0, self.vocab - 1),
            ("dense_layers", 0, self.layers - 1),
            ("layer_needs", 0, sum(Need)),
            ("layer_mixers", 0, len(Mixer) - 1),
        ):
            for value in getattr(self, name):
                integer(value, f"each of {name}", low, high)
        self._check_positions()
        self._check_experts()
        self._check_mixers()
        self._check_sharing()
        for first, second in EXCLUSIVE_FIELDS:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} cannot go with {second}")

    def _check_heads(self) -> None:
        integer(self.full_head_dim, "full_head_dim", 0, limits.MAX_MODEL_HEAD_DIM)
        integer(self.full_kv_heads, "full_kv_heads", 0, limits.MAX_HEADS)
        for kv_heads, head_dim in map(self.head_shape, (0, -1)):
            if head_dim % 2:
                raise ValueError(f"head_dim must be even, not {head_dim}")
            if self.heads % kv_heads:
                raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({kv_heads})")
            integer(self.heads * head_dim, "heads * head_dim", 1, limits.MAX_QUERY_WIDTH)

    def _check_positions(self) -> None:
        if self.learned_positions:
            integer(self.longest_context, "a context of learned positions", 1, min(self.context, limits.MAX_POSITIONS))
        dims = self.rope_dims
        if any(dims[r] != self.head_shape(w)[1] for r, w in zip(self.layer_ropes, self.layer_windows, strict=True)):
            raise ValueError("layers with heads of different sizes cannot share one of ropes")
        for rope, dim in zip(self.ropes, dims, strict=True):
            pairs = integer(rope.pairs or dim // 2, "RoPE's pairs", 1, dim // 2)
            if len(rope.factors) != (pairs if rope.kind == "longrope" else 0):
                raise ValueError(f"{rope.kind} RoPE with {pairs} pairs cannot have {len(rope.factors)} factors")
            if rope.pairs and self.whole_qk_norm:
                raise ValueError("partial RoPE cannot go with a QK-norm over all heads")

    def _check_experts(self) -> None:
        least = int(integer(self.experts, "experts", 0, limits.MAX_EXPERTS) > 0)
        integer(self.experts * self.layers, "experts in all layers", 0, limits.MAX_ALL_EXPERTS)
        integer(self.active_experts, "active_experts", least, self.experts)
        integer(self.expert_mlp, "expert_mlp", least, least * limits.MAX_MLP)

    def _check_mixers(self) -> None:
        has_state, has_delta = int(any(self.layer_mixers)), int(Mixer.DELTA_NET in self.layer_mixers)
        integer(self.conv_taps, "conv_taps", 2 * has_state, limits.MAX_TAPS * has_state)
        if has_state and self.two_sided:
            raise ValueError("two-sided attention cannot go with convolutions or delta nets")
        if has_state and max(self.layer_windows) >= 0:
            raise ValueError("sliding windows cannot go with convolutions or delta nets")
        for name in ("delta_key_heads", "delta_heads"):
            integer(getattr(self, name), name, has_delta, limits.MAX_HEADS * has_delta)
        for name in ("delta_key_dim", "delta_dim"):
            if integer(getattr(self, name), name, has_delta, limits.MAX_DELTA_DIM * has_delta) % 16:
                raise ValueError(f"{name} must be a multiple of 16, not {getattr(self, name)}")
        if has_delta and self.delta_heads % self.delta_key_heads:
            raise ValueError(f"delta_heads ({self.delta_heads}) must be a multiple of delta_key_heads")
        integer(self.delta_heads * self.delta_dim, "delta_heads * delta_dim", 0, limits.MAX_QUERY_WIDTH)
        words = self.layer_mixers.count(Mixer.DELTA_NET) * self.delta_heads * self.delta_key_dim * self.delta_dim
        integer(words, "the size of all delta nets' states", 0, limits.MAX_STATE_WORDS)

    def _check_sharing(self) -> None:
        integer(self.own_embedding, "own_embedding", 0, limits.MAX_HIDDEN)
        integer(self.shared_mlp, "shared_mlp", 0, limits.MAX_MLP)
        first = self.layers - integer(self.shared_layers, "shared_layers", 0, self.layers - 1)
        if not set(self.layer_windows[first:]) <= set(self.layer_windows[:first]):
            raise ValueError("a layer that shares keys and values has no layer of its kind to take them from")

    def head_shape(self, window: int) -> tuple[int, int]:
        """The key heads and the head size of a layer with that window."""
        if window >= 0:
            return self.kv_heads, self.head_dim
        return self.full_kv_heads or self.kv_heads, self.full_head_dim or self.head_dim

    @property
    def rope_dims(self) -> list[int]:
        """For each of `ropes`, the size of the heads that it turns."""
        windows = dict(zip(self.layer_ropes, self.layer_windows, strict=True))
        return [self.head_shape(windows.get(index, 0))[1] for index in range(len(self.ropes))]

    @property
    def unconverted(self) -> "Config":
        """As its checkpoint has it."""
        return replace(self, weights=PLAIN_WEIGHTS, layer_needs=(), fine_embedding=False, even_embedding=False)

    @property
    def long_context(self) -> int:
        """How far another conversion of its checkpoint reaches, with LongRoPE's long factors; or 0."""
        return max(rope.long_context for rope in self.ropes)

    def is_conversion_for(self, context: int | None) -> bool:
        """A LongRoPE checkpoint has two. The long one is for any context past the original."""
        spans = [rope.original_context for rope in self.ropes if rope.kind == "longrope"]
        return all((self.context > span) == ((context or 0) > span) for span in spans)

    @property
    def longest_context(self) -> int:
        """A YaRN factor may reach past `context`, which many checkpoints leave at the length before scaling."""
        layers = zip((self.ropes[rope] for rope in self.layer_ropes), self.layer_windows, strict=True)
        turning = [(rope.scaled_context, window) for rope, window in layers if rope.kind != "none"]
        reach = min([span for span, window in turning if window < 0] or [span for span, _ in turning], default=0)
        return min(max(reach, self.context), MAX_CONTEXT)

    def checked_context(self, context: int | None) -> int:
        """The positions that a caller asks for, or the model's own."""
        if context is None:
            return self.context
        if self.longest_context < integer(context, "context", 1, self.long_context or self.longest_context):
            raise ValueError(
                f"context {context} needs LongRoPE's long factors: convert the checkpoint with that context"
            )
        return integer(context, "context", 1, self.longest_context)

    def to_stored(self) -> dict[str, Any]:
        """As a model file holds it, and as the model's digest hashes it."""
        return stored_fields(self, CONFIG_FIELDS)

    def to_json(self) -> str:
        return canonical_json(self.to_stored())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Config":
        with stored_arguments(text, CONFIG_FIELDS, "model") as values:
            return cls.from_stored(values)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Config":
        """Of fields that have been checked."""
        values = _tupled(stored)
        values["ropes"] = tuple(map(Rope.from_stored, stored["ropes"]))
        return cls(**values)


def _tupled(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


@contextmanager
def stored_arguments(text: str | bytes, table: Fields, kind: str) -> Iterator[dict[str, Any]]:
    """Around making a config from its JSON, so that any fault is named as the config's."""
    try:
        if not isinstance(stored := json.loads(text), dict):
            raise ValueError("it must be a JSON object")
        check_fields("the config", stored, table)
        yield _tupled(stored)
    except NewerError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"invalid {kind} config: {error}") from None

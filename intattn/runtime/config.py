"""The shape of a decoder, in one spelling for every family."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args, get_origin

MAX_LAYERS = 1024
MAX_CONTEXT = 2**31 - 1
_MAX_SIZES = {
    "vocab": 2**20,
    "hidden": 8192,
    "mlp": 65536,
    "layers": MAX_LAYERS,
    "heads": 1024,
    "kv_heads": 1024,
    "head_dim": 512,
    "context": MAX_CONTEXT,
}
_MAX_QUERY_WIDTH = 65536


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r:.40}")
    return value


def _settle_numbers(settings: Any, **ranges: tuple[float, float]) -> None:
    """Range-check real fields and store them as floats, so that 10000 and 1e4 serialise alike."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if type(value) not in (int, float) or not low <= value <= high:
            raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
        object.__setattr__(settings, name, abs(float(value)))


def _check_choices(settings: Any) -> None:
    """Check the fields that are declared as bool, str, tuple or one of a few names."""
    for field in fields(settings):
        value, kind = getattr(settings, field.name), get_origin(field.type) or field.type
        if kind is Literal and value not in get_args(field.type):
            raise ValueError(f"{field.name} must be one of {', '.join(get_args(field.type))}, not {value!r:.40}")
        if kind in (bool, str, tuple) and type(value) is not kind:
            raise ValueError(f"{field.name} must be a {kind.__name__}, not {value!r:.40}")


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Channel d pairs with d + head_dim / 2."""

    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0  # slow channels turn this many times slower
    original_context: int = 0  # llama3, yarn: the span over which turns are counted
    slow_turns: float = 0.0  # llama3, yarn: channels with fewer turns are slowed in full
    fast_turns: float = 0.0  # llama3, yarn: channels with more turns are left alone
    truncate: bool = True  # yarn: the ramp between the two starts and ends on whole channels
    attention_factor: float = 0.0  # yarn: multiplies cos and sin; 0 derives it from the two below
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        _check_choices(self)
        blended = self.kind in ("llama3", "yarn")
        turns = (1e-6 if blended else 0, 1e6)
        _settle_numbers(self, theta=(2, 1e15), factor=(1, 1e6), slow_turns=turns, fast_turns=turns)
        _settle_numbers(self, attention_factor=(0, 16), mscale=(0, 16), mscale_all_dim=(0, 16))
        whole_number("original_context", self.original_context, int(blended), MAX_CONTEXT)
        if blended and self.fast_turns < self.slow_turns:
            raise ValueError(f"fast_turns ({self.fast_turns}) must not be below slow_turns ({self.slow_turns})")


@dataclass(frozen=True)
class Config:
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
    activation: Literal["silu", "gelu_tanh"] = "silu"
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

    def __post_init__(self) -> None:
        _check_choices(self)
        for name, limit in _MAX_SIZES.items():
            whole_number(name, getattr(self, name), 1, limit)
        _settle_numbers(
            self, norm_eps=(0, 1), score_divisor=(1e-3, 1e9), score_softcap=(0, 1e4), logit_softcap=(0, 1e4)
        )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, not {self.head_dim}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        whole_number("heads * head_dim", self.heads * self.head_dim, 1, _MAX_QUERY_WIDTH)
        if not 1 <= len(self.ropes) <= 2 or not all(isinstance(rope, Rope) for rope in self.ropes):
            raise ValueError("ropes must hold one or two Rope settings")
        for name in ("layer_ropes", "layer_windows"):
            if len(getattr(self, name)) != self.layers:
                raise ValueError(f"{name} must have one entry for each of the {self.layers} layers")
        for name, low, high in (
            ("layer_ropes", 0, len(self.ropes) - 1),
            ("layer_windows", -1, MAX_CONTEXT),
            ("stop_tokens", 0, self.vocab - 1),
        ):
            for value in getattr(self, name):
                whole_number(f"each of {name}", value, low, high)

    def to_json(self) -> str:
        """Canonical: equal configs give equal text, so the text can be hashed."""
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Config":
        try:
            values = _all_fields(cls, json.loads(text))
            values["ropes"] = [Rope(**_all_fields(Rope, rope)) for rope in values["ropes"]]
            for name in ("ropes", "layer_ropes", "layer_windows", "stop_tokens"):
                values[name] = tuple(values[name])
            return cls(**values)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"invalid model config: {error}") from None


def _all_fields(kind: type, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ValueError(f"{kind.__name__} must be a JSON object")
    if odd := values.keys() ^ {field.name for field in fields(kind)}:
        raise ValueError(f"missing or unknown field {min(odd)!r:.40}")
    return values

"""The one table of a model's tensors. A checkpoint's names, conversion, the file's schema and the engine follow it."""

from collections.abc import Iterator
from typing import NamedTuple

from ..tables.weight_formats import WEIGHT_FORMATS
from .config import Config, Need
from .encoder_config import AnyConfig, EncoderConfig
from .layers import LayerSpec, layer_spec

Shape = tuple[int, ...]
Roles = dict[str, int]  # a checkpoint's tensors, one under the other, each with its rows
TensorKey = tuple[str, int | None]  # a role, and its layer if it has one
EMBEDDING: TensorKey = ("embedding", None)
HEAD: TensorKey = ("head", None)


class Part(NamedTuple):
    """Something that the engine holds.

    Its kind is "matrix"; "table", a matrix that is only looked up; "norm", "gain" or "bias", which are vectors; "rows",
    a vector that holds several end to end; "ratios"; or "flags". A gain with no roles starts as ones.
    """

    name: str
    kind: str
    rows: int
    roles: Roles
    width: int = 0  # of a row, where it has more than one number
    maker: str = ""  # the part whose last outputs are a matrix's inputs, so that a balance can move between the two
    bits: int = 8
    planes: int = 1  # 2 for fine weights: what rounding left of each row follows, as a row of its own
    layer: int | None = None

    @property
    def path(self) -> str:
        """What its tensors' names start with in a model file."""
        return self.name if self.layer is None else f"layers.{self.layer}.{self.name}"


def all_parts(config: AnyConfig) -> list[Part]:
    """In a pass's order, so that the CPU's prefetch runs on from each matrix into the next."""
    return [part for layer in (None, *range(config.layers)) for part in parts_of(config, layer)]


def parts_of(config: AnyConfig, layer: int | None) -> list[Part]:
    """Of one layer; or, for None, all that lies outside the layers."""
    if isinstance(config, EncoderConfig):
        parts = _encoder_ends(config) if layer is None else _encoder_layer(config)
    elif layer is None:
        parts = _decoder_ends(config)
    else:
        parts = _decoder_layer(config, layer_spec(config, layer))
    return [part._replace(layer=layer) for part in parts]


def tensor_shapes(config: AnyConfig) -> dict[TensorKey, Shape]:
    """Every float tensor that conversion reads. Matrices are [outputs, inputs]; a tied model has no "head"."""
    return {
        (role, part.layer): (rows, part.width) if part.width else (rows,)
        for part in all_parts(config)
        for role, rows in part.roles.items()
    }


def _stack(name: str, kind: str, roles: Roles, width: int = 0, maker: str = "") -> Part:
    return Part(name, kind, sum(roles.values()), roles, width, maker)


def _own(name: str, kind: str, rows: int, width: int = 0, maker: str = "") -> Part:
    return _stack(name, kind, {name: rows}, width, maker)


def _with_bias(part: Part, has_one: bool = True) -> Iterator[Part]:
    yield part
    if has_one:
        yield _stack(f"{part.name}_bias", "bias", {f"{role}_bias": rows for role, rows in part.roles.items()})


# ---- Decoders ----


def _decoder_ends(config: Config) -> Iterator[Part]:
    vocab, hidden, bits = config.vocab, config.hidden, WEIGHT_FORMATS[config.weights].table_bits
    embedding = _own("embedding", "matrix", vocab, hidden, "final_norm" if config.even_embedding else "")
    yield embedding._replace(bits=bits)
    if config.fine_embedding:
        yield embedding._replace(name="embedding_rest")
    if not config.tied_head:
        yield _own("head", "matrix", vocab, hidden, "final_norm")._replace(bits=bits)
    if config.even_embedding:
        yield Part("embedding_gain", "gain", hidden, {})
    if config.learned_positions:
        yield _own("positions", "rows", config.context, hidden)
    yield from _with_bias(_own("final_norm", "norm", hidden), config.layer_norm)
    yield Part("wide_layers", "flags", config.layers, {})


def _decoder_layer(config: Config, spec: LayerSpec) -> Iterator[Part]:
    hidden, bits = config.hidden, WEIGHT_FORMATS[config.weights].layer_bits
    planes = 2 if spec.needs & Need.FINE_WEIGHTS else 1
    for name in ("attention_norm", "mlp_norm"):
        norm = Part(name, "norm", hidden, {name: hidden} if spec.input_norm else {})
        yield from _with_bias(norm, spec.input_norm == "layer")
    for part in (*_attention(spec, hidden), *_mlp(spec, hidden)):
        yield part._replace(bits=8 if part.name == "router" else bits, planes=planes) if part.kind == "matrix" else part
    if spec.output_norms:
        yield from (_own(name, "gain", hidden) for name in ("attention_output_norm", "mlp_output_norm"))


def _attention(spec: LayerSpec, hidden: int) -> Iterator[Part]:
    mixer = spec.mixer
    widths = {"q": mixer.query_width, "k": mixer.key_width, "v": mixer.key_width}
    yield from _with_bias(_stack("qkv", "matrix", widths, hidden, "attention_norm"), mixer.qkv_bias)
    yield from _with_bias(_own("out", "matrix", hidden, mixer.query_width, "qkv"), mixer.out_bias)
    for role in ("q", "k") if mixer.qk_norm else ():
        yield _own(f"{role}_norm", "gain", widths[role] if mixer.qk_norm == "whole" else mixer.head_dim)
    if mixer.qk_norm == "head":
        yield Part("ratios", "ratios", mixer.head_dim, {})


def _mlp(spec: LayerSpec, hidden: int) -> Iterator[Part]:
    kind, width, bias, experts, _ = spec.mlp
    if kind == "plain":  # a gated one whose up half is constant
        yield from _with_bias(_stack("gate_up", "matrix", {"gate": width}, hidden, "mlp_norm"), bias)
        yield Part("up_gain", "gain", width, {})
        yield from _with_bias(_own("down", "matrix", hidden, width, "up_gain"), bias)
        return
    if kind == "experts":
        yield _own("router", "matrix", experts, hidden, "mlp_norm")
    for owner in [f"experts.{expert}." for expert in range(experts)] or [""]:
        halves = {f"{owner}gate": width, f"{owner}up": width}
        yield from _with_bias(_stack(f"{owner}gate_up", "matrix", halves, hidden, "mlp_norm"), bias)
        yield from _with_bias(_own(f"{owner}down", "matrix", hidden, width, f"{owner}gate_up"), bias)


# ---- Encoders ----


def _encoder_ends(config: EncoderConfig) -> Iterator[Part]:
    hidden = config.hidden
    yield _own("words", "table", config.vocab, hidden)
    yield _own("positions", "rows", config.positions, hidden)
    yield _own("types", "rows", config.types, hidden)
    yield from _with_bias(_own("embedding_norm", "norm", hidden))
    if config.ranks:
        yield from _with_bias(_own("pooler", "matrix", hidden, hidden))
        yield from _with_bias(_own("scorer", "matrix", 1, hidden))


def _encoder_layer(config: EncoderConfig) -> Iterator[Part]:
    hidden, mlp = config.hidden, config.mlp
    for part in (
        _stack("qkv", "matrix", dict.fromkeys("qkv", hidden), hidden),
        _own("out", "matrix", hidden, hidden),
        _own("up", "matrix", mlp, hidden),
        _own("down", "matrix", hidden, mlp),
        _own("attention_norm", "norm", hidden),
        _own("mlp_norm", "norm", hidden),
    ):
        yield from _with_bias(part)

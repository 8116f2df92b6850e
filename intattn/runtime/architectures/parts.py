"""The one table of a model's tensors. A checkpoint's names, conversion, the file's schema and the engine follow it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..tables.weight_formats import WEIGHT_FORMATS
from .config import Config, Need
from .encoder_config import OFFSET_BUCKETS, AnyConfig, EncoderConfig
from .layers import Attention, Convolution, DeltaNet, LayerSpec, layer_spec

Shape = tuple[int, ...]
Roles = dict[str, int]  # a checkpoint's tensors, one under the other, each with its rows
TensorKey = tuple[str, int | None]  # a role, and its layer if it has one
EMBEDDING: TensorKey = ("embedding", None)
HEAD: TensorKey = ("head", None)
KEYS_AGAIN = "k_again"  # a role that is the tensor "k" once more, as the values' weights
OWN_TABLE = "own_table"  # a layer's own embedding: a matrix whose rows are only looked up


class Part(NamedTuple):
    """Something that the engine holds.

    Its kind is "matrix"; "table", a matrix that is only looked up; "norm", "gain" or "bias", which are vectors; "rows",
    a vector that no balance touches, and that may hold several end to end; "ratios"; or "flags". A gain with no roles
    starts as ones, and a bias as zeros. One whose role is shorter repeats it.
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
    parts: Iterable[Part]
    if isinstance(config, EncoderConfig):
        own = _encoder_ends if layer is None else _encoder_layer
        body = parts_of(config.decoder, layer) if config.decoder else own(config)
        parts = [*body, *(head_parts(config) if layer is None else ())]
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
        if not role.startswith(KEYS_AGAIN)
    }


def _stack(name: str, kind: str, roles: Roles, width: int = 0, maker: str = "") -> Part:
    return Part(name, kind, sum(roles.values()), roles, width, maker)


def _own(name: str, kind: str, rows: int, width: int = 0, maker: str = "") -> Part:
    return _stack(name, kind, {name: rows}, width, maker)


def _with_bias(part: Part, has_one: bool = True) -> Iterator[Part]:
    yield part
    if has_one:
        yield _stack(f"{part.name}_bias", "bias", {f"{role}_bias": rows for role, rows in part.roles.items()})


def _always_biased(part: Part, is_stored: bool) -> Iterator[Part]:
    """For the kernels that always add one."""
    part, bias = _with_bias(part)
    yield from (part, bias if is_stored else bias._replace(roles={}))


def _layer_norm(name: str, width: int, config: Config | None) -> Iterator[Part]:
    return _always_biased(_own(name, "norm", width), not (config and config.unbiased_norms))


def _stream_norm(name: str, kind: str, config: Config) -> Iterable[Part]:
    if kind == "layer":
        return _layer_norm(name, config.hidden, config)
    return [Part(name, "norm", config.hidden, {name: config.hidden} if kind else {})]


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
    if config.own_embedding:
        yield _own("own_norm", "gain", config.own_embedding)
    if config.embedding_norm:
        yield from _layer_norm("embedding_norm", hidden, config)
    yield from _stream_norm("final_norm", "layer" if config.layer_norm else "rms", config)
    yield Part("wide_layers", "flags", config.layers, {})


def _decoder_layer(config: Config, spec: LayerSpec) -> Iterator[Part]:
    hidden, bits = config.hidden, WEIGHT_FORMATS[config.weights].layer_bits
    planes = 2 if spec.needs & Need.FINE_WEIGHTS else 1
    for name, kind in spec.input_norms.items():
        yield from _stream_norm(name, kind, config)
    for part in (*_mixer(spec, hidden), *_mlp(spec, hidden), *_own_embedding(config.own_embedding, hidden)):
        yield part._replace(bits=8 if part.name == "router" else bits, planes=planes) if part.kind == "matrix" else part
    if spec.output_norms:
        yield from (_own(name, "gain", hidden) for name in ("attention_output_norm", "mlp_output_norm"))
    if config.own_embedding:
        table = _own(OWN_TABLE, "matrix", config.vocab, config.own_embedding)
        yield table._replace(bits=WEIGHT_FORMATS[config.weights].table_bits)
    if config.layer_gains:
        yield Part("layer_gain", "gain", hidden, {"layer_gain": 1})


def _mixer(spec: LayerSpec, hidden: int) -> Iterator[Part]:
    """Whatever the kind, "qkv" is its first product and "out" its last."""
    if isinstance(spec.mixer, Convolution):
        return _convolution(spec.mixer, hidden)
    if isinstance(spec.mixer, DeltaNet):
        return _delta_net(spec.mixer, hidden)
    return _attention(spec.mixer, hidden, spec.borrows_keys)


def _attention(mixer: Attention, hidden: int, borrows_keys: bool) -> Iterator[Part]:
    """A gate's rows are part of "q". A balance cannot pass a norm on the values, so it gets a gain of its own."""
    widths = {"q": mixer.width * (1 + mixer.is_gated)}
    if not borrows_keys:
        widths |= dict.fromkeys(("k", KEYS_AGAIN if mixer.keys_as_values else "v"), mixer.key_width)
    maker = "mixed_gain" if mixer.value_norm else "qkv"
    yield from _with_bias(_stack("qkv", "matrix", widths, hidden, "attention_norm"), mixer.qkv_bias)
    yield from _with_bias(_own("out", "matrix", hidden, mixer.width, maker), mixer.out_bias)
    for role in ("q", "k") if mixer.qk_norm else ():
        if role in widths:
            whole = mixer.width if role == "q" else mixer.key_width
            yield _own(f"{role}_norm", "gain", whole if mixer.qk_norm == "whole" else mixer.head_dim)
    if mixer.has_ratios:
        yield Part("ratios", "ratios", mixer.head_dim, {})
    if mixer.value_norm:
        yield Part("mixed_gain", "gain", mixer.width, {})
    if mixer.value_norm and not borrows_keys:
        yield Part("v_norm", "gain", mixer.head_dim, {})


def _convolution(mixer: Convolution, hidden: int) -> Iterator[Part]:
    yield from _with_bias(_stack("qkv", "matrix", {"conv_in": 3 * mixer.width}, hidden, "attention_norm"), mixer.bias)
    yield from _with_bias(_own("filter", "rows", mixer.width, mixer.taps), mixer.bias)
    yield from _with_bias(_stack("out", "matrix", {"conv_out": hidden}, mixer.width, "qkv"), mixer.bias)


def _delta_net(mixer: DeltaNet, hidden: int) -> Iterator[Part]:
    widths = {"delta_in": mixer.channels, "delta_gate": mixer.width, "steps": mixer.heads, "strengths": mixer.heads}
    yield _stack("qkv", "matrix", widths, hidden, "attention_norm")
    yield _own("filter", "rows", mixer.channels, mixer.taps)
    yield from (_own(name, "rows", mixer.heads) for name in ("step_offsets", "rate_logs"))
    yield Part("mixed_gain", "gain", mixer.width, {"delta_norm": mixer.dim})
    yield _stack("out", "matrix", {"delta_out": hidden}, mixer.width, "mixed_gain")


def _own_embedding(width: int, hidden: int) -> Iterator[Part]:
    """Its first two products read rows that no norm has made, so gains of their own take the balance."""
    if not width:
        return
    for name in ("own_projection", "own_gate"):
        yield Part(f"{name}_gain", "gain", hidden, {})
        yield _own(name, "matrix", width, hidden, f"{name}_gain")
    yield _own("own_out", "matrix", hidden, width)
    yield _own("own_output_norm", "gain", hidden)


def _mlp(spec: LayerSpec, hidden: int) -> Iterator[Part]:
    kind, width, bias, experts, _, has_shared = spec.mlp
    if kind == "plain":  # a gated one whose up half is constant
        yield from _with_bias(_stack("gate_up", "matrix", {"gate": width}, hidden, "mlp_norm"), bias)
        yield Part("up_gain", "gain", width, {})
        yield from _with_bias(_own("down", "matrix", hidden, width, "up_gain"), bias)
        return
    if kind == "experts":
        logits = {"router": experts - 1, "shared.router": 1} if has_shared else {"router": experts}
        yield _stack("router", "matrix", logits, hidden, "mlp_norm")
    for index, owner in enumerate([f"experts.{expert}." for expert in range(experts)] or [""], 1):
        source = "shared." if has_shared and index == experts else owner
        halves, down = {f"{source}gate": width, f"{source}up": width}, {f"{source}down": hidden}
        yield from _with_bias(_stack(f"{owner}gate_up", "matrix", halves, hidden, "mlp_norm"), bias)
        yield from _with_bias(_stack(f"{owner}down", "matrix", down, width, f"{owner}gate_up"), bias)


# ---- Encoders ----


def _encoder_ends(config: EncoderConfig) -> Iterator[Part]:
    hidden = config.hidden
    yield _own("words", "table", config.vocab, hidden)._replace(planes=1 + config.fine_layers)
    if not config.rope:
        yield _own("positions", "rows", config.positions, hidden)
    if not config.no_types:
        yield _own("types", "rows", config.types, hidden)
    if config.offset_biases:
        yield _own("offsets", "rows", OFFSET_BUCKETS, config.heads)
    yield from _layer_norm("embedding_norm", hidden, None)


def _encoder_layer(config: EncoderConfig) -> Iterator[Part]:
    hidden, mlp = config.hidden, config.mlp
    for part in (
        _stack("qkv", "matrix", dict.fromkeys("qkv", hidden), hidden),
        _own("out", "matrix", hidden, hidden),
        _stack("up", "matrix", dict.fromkeys(("gate", "up") if config.gated_mlp else ("up",), mlp), hidden),
        _own("down", "matrix", hidden, mlp),
    ):
        yield from _always_biased(part._replace(planes=1 + config.fine_layers), not config.unbiased_products)
    for name in ("attention_norm", "mlp_norm"):
        yield from _layer_norm(name, hidden, None)


def head_parts(config: EncoderConfig) -> Iterator[Part]:
    width = config.hidden
    for name, dense in config.head.items():
        yield from _always_biased(_own(name, "matrix", dense.outputs, width), dense.has_bias)
        if dense.has_norm:
            yield from _layer_norm(f"{name}_norm", dense.outputs, config.decoder)
        width = dense.outputs

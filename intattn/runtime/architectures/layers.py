"""What each layer of a decoder is made of. It follows from the config, and all that runs a layer reads it here."""

from typing import NamedTuple

from .config import Config, Mixer, Need


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rope: int  # an index into the config's
    window: int  # how many earlier keys a query sees; -1 for all
    qk_norm: str  # "" for none, else "head" or "whole"
    qkv_bias: bool
    out_bias: bool
    owner: int  # the layer that makes its keys and values
    has_ratios: bool  # which take up what is uneven in the QK-norm's gains
    is_gated: bool
    value_norm: bool
    keys_as_values: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim


class Convolution(NamedTuple):
    width: int
    taps: int
    bias: bool


class DeltaNet(NamedTuple):
    key_heads: int
    key_dim: int
    heads: int
    dim: int
    taps: int

    @property
    def width(self) -> int:
        return self.heads * self.dim

    @property
    def channels(self) -> int:
        """Of its convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.width


class Mlp(NamedTuple):
    kind: str  # "gated", "plain" or "experts"
    width: int  # of each expert, if it has those
    bias: bool = False
    experts: int = 0
    active: int = 0
    has_shared: bool = False  # the last expert, which both counts include


class LayerSpec(NamedTuple):
    number: int
    input_norms: dict[str, str]  # by part, before the mixer and before the MLP: "rms", "layer", or "" for none
    output_norms: bool
    mixer: Attention | Convolution | DeltaNet  # each gives `width` channels to its output product
    mlp: Mlp
    needs: Need

    @property
    def borrows_keys(self) -> bool:
        return isinstance(self.mixer, Attention) and self.mixer.owner != self.number


def layer_specs(config: Config) -> list[LayerSpec]:
    return [layer_spec(config, number) for number in range(config.layers)]


def layer_spec(config: Config, number: int) -> LayerSpec:
    needs = Need(config.layer_needs[number] if config.layer_needs else 0)
    if number == config.layers - 1:  # nothing averages its noise
        needs |= Need.FINE_INPUTS
    kind = "" if config.no_input_norms else "layer" if config.layer_norm else "rms"
    norms = {"attention_norm": "" if config.embedding_norm and number == 0 else kind, "mlp_norm": kind}
    return LayerSpec(number, norms, config.output_norms, _mixer(config, number), _mlp(config, number), needs)


def key_owner(config: Config, number: int) -> int:
    first_shared, windows = config.layers - config.shared_layers, config.layer_windows
    return number if number < first_shared else max(i for i in range(first_shared) if windows[i] == windows[number])


def _mixer(config: Config, number: int) -> Attention | Convolution | DeltaNet:
    kind, window = config.layer_mixers[number] if config.layer_mixers else Mixer.ATTENTION, config.layer_windows[number]
    if kind == Mixer.CONVOLUTION:
        return Convolution(config.hidden, config.conv_taps, config.conv_bias)
    if kind == Mixer.DELTA_NET:
        keys = config.delta_key_heads, config.delta_key_dim
        return DeltaNet(*keys, config.delta_heads, config.delta_dim, config.conv_taps)
    return Attention(
        config.heads,
        *config.head_shape(window),
        rope=config.layer_ropes[number],
        window=window,
        qk_norm="head" if config.qk_norm else "whole" if config.whole_qk_norm else "",
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
        owner=key_owner(config, number),
        has_ratios=config.qk_norm and not config.shared_layers,
        is_gated=config.gated_attention,
        value_norm=config.value_norm,
        keys_as_values=config.keys_as_values and window < 0,
    )


def _mlp(config: Config, number: int) -> Mlp:
    if config.experts and number not in config.dense_layers:
        shared = config.shared_expert
        return Mlp("experts", config.expert_mlp, False, config.experts + shared, config.active_experts + shared, shared)
    is_sharing = number >= config.layers - config.shared_layers
    width = config.shared_mlp if is_sharing and config.shared_mlp else config.mlp
    return Mlp("plain" if config.plain_mlp else "gated", width, config.mlp_bias)

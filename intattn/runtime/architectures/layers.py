"""What each layer of a decoder is made of. It follows from the config, and all that runs a layer reads it here."""

from typing import NamedTuple

from .config import Config, Need


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rope: int  # an index into the config's
    window: int  # how many earlier keys a query sees; -1 for all
    qk_norm: str  # "" for none, else "head" or "whole"
    qkv_bias: bool
    out_bias: bool

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim


class Mlp(NamedTuple):
    kind: str  # "gated", "plain" or "experts"
    width: int  # of each expert, if it has those
    bias: bool = False
    experts: int = 0
    active: int = 0


class LayerSpec(NamedTuple):
    number: int
    input_norm: str  # before the mixer and before the MLP: "rms", "layer", or "" for none
    output_norms: bool
    mixer: Attention
    mlp: Mlp
    needs: Need


def layer_specs(config: Config) -> list[LayerSpec]:
    return [layer_spec(config, number) for number in range(config.layers)]


def layer_spec(config: Config, number: int) -> LayerSpec:
    mixer = Attention(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rope=config.layer_ropes[number],
        window=config.layer_windows[number],
        qk_norm="head" if config.qk_norm else "whole" if config.whole_qk_norm else "",
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
    )
    if config.experts and number not in config.dense_layers:
        mlp = Mlp("experts", config.expert_mlp, experts=config.experts, active=config.active_experts)
    else:
        mlp = Mlp("plain" if config.plain_mlp else "gated", config.mlp, config.mlp_bias)
    needs = Need(config.layer_needs[number] if config.layer_needs else 0)
    if number == config.layers - 1:  # nothing averages its noise
        needs |= Need.FINE_INPUTS
    input_norm = "" if config.no_input_norms else "layer" if config.layer_norm else "rms"
    return LayerSpec(number, input_norm, config.output_norms, mixer, mlp, needs)

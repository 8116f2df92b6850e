"""The shapes of some well-known models, and engines of those shapes with random weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...backend import CODEBOOKS, Array, pack_rows
from ...runtime.architectures.config import Config, Rope
from ...runtime.architectures.parts import all_parts
from ...runtime.architectures.reading import read_config
from ...runtime.formats.tensors import schema


def _qwen(family: str, layers: int, head_dim: int, **settings: Any) -> Config:
    return Config(
        family=family,
        vocab=151_936,
        layers=layers,
        head_dim=head_dim,
        context=32_768,
        norm_eps=1e-6,
        ropes=(Rope(1e6),),
        layer_ropes=(0,) * layers,
        layer_windows=(-1,) * layers,
        score_divisor=head_dim,
        **settings,
    )


_QWEN3_5 = dict(
    model_type="qwen3_5_text", hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8,
    num_key_value_heads=2, linear_num_value_heads=16, tie_word_embeddings=True, max_position_embeddings=262_144,
)  # fmt: skip
_GEMMA4 = dict(
    model_type="gemma4_text", hidden_size=1536, intermediate_size=6144, num_hidden_layers=35, num_key_value_heads=1,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7, num_kv_shared_layers=20, use_double_wide_mlp=True,
    final_logit_softcapping=30,
)  # fmt: skip

# Those whose layers are all the same attention, so that one call or one row stands for the model.
ATTENTION_SHAPES = {
    "qwen2.5-0.5b": _qwen("qwen2", 24, 64, hidden=896, mlp=4864, heads=14, kv_heads=2, qkv_bias=True),
    "qwen3-0.6b": _qwen("qwen3", 28, 128, hidden=1024, mlp=3072, heads=16, kv_heads=8, qk_norm=True),
}
SHAPES = ATTENTION_SHAPES | {"qwen3.5-0.8b": read_config(_QWEN3_5), "gemma-4-e2b": read_config(_GEMMA4)}


def synthetic_tensors(config: Config) -> Iterator[tuple[str, Array]]:
    """Scaled so that activations and scores stay near 1, since the guards make speed depend a little on the data."""
    rng, tensors, matrices = (
        np.random.default_rng(0),
        schema(config),
        {part.path: part for part in all_parts(config) if part.kind == "matrix"},
    )
    bell = (rng.integers(-127, 128, (4, 2**20 + 1)).sum(axis=0) // 4).astype(np.int8)  # as rotated weights are
    for name, (dtype, shape) in tensors.items():
        owner, _, part = name.rpartition(".")
        if dtype == "int8" and part == "codes":
            yield name, np.resize(bell, shape)
        elif part == "indices":
            bits = matrices[owner].bits
            codes = CODEBOOKS[bits].nearest[bell[: 2**20].astype(np.int64) * 2 // 3 + 256]
            yield name, np.resize(pack_rows(codes[None], bits), shape)
        elif part == "exponent":
            # Codes of about 2^6, or packed 2^4, times row scales of about 2^30, summed over the root of the width.
            code_bits = 4 if f"{owner}.indices" in tensors else 6
            exponent = -30 - code_bits - matrices[owner].width.bit_length() // 2 if owner in matrices else -30
            is_undivided = config.score_divisor == 1 and owner.endswith("k_norm")  # its gains do the dividing
            yield name, np.array([exponent - 4 * is_undivided], dtype)
        elif part == "ratios":
            yield name, np.tile(rng.integers(64, 257, shape[0] // 2) << 23, 2)  # 8 bits, as conversion leaves them
        else:
            yield name, np.zeros(shape, dtype) if part == "wide_layers" else rng.integers(2**29, 2**30, shape, np.int32)

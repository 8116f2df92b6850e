"""Small models of every family, with weights from the formula; and the part of the real model that is pinned."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Array
from ..floats import bfloat16
from ..runtime.architectures.config import Weights
from ..runtime.architectures.parts import tensor_shapes
from ..runtime.architectures.reading import read_config
from ..runtime.conversion.derived import derived_tensors
from ..runtime.conversion.recipe import Recipe
from ..runtime.formats.model_writer import ModelWriter
from ..runtime.loading.loader import from_source
from ..runtime.model import Model
from ..runtime.text.assets import TextAssets
from ..writing import replacing
from .formula import Formula

_SHAPE = dict(
    vocab_size=150, hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=32, max_position_embeddings=256, eos_token_id=None, sliding_window=20,
)  # fmt: skip
_LLAMA3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=64)
_YARN = dict(rope_type="yarn", factor=4, original_max_position_embeddings=64)
_ODD_WIDTHS = dict(hidden_size=90, intermediate_size=101, num_attention_heads=3, num_key_value_heads=1, head_dim=22)
_SMALL = dict(hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=1)
_MULTIPLIERS = dict(embedding_multiplier=12, residual_multiplier=0.22, attention_multiplier=0.05, logits_scaling=6)
_LONGROPE = dict(type="longrope", factor=32, short_factor=[1, 1.1, 1.2, 1.3], long_factor=[1, 4, 16, 32.5])
_DELTA_NETS = _SMALL | dict(
    full_attention_interval=2, linear_num_key_heads=1, linear_key_head_dim=16, linear_num_value_heads=2,
    linear_value_head_dim=32,
)  # fmt: skip
_GEMMA4 = _SMALL | dict(
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=3, head_dim=16,
    global_head_dim=32, num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=10,
    vocab_size_per_layer_input=150, final_logit_softcapping=10,
)  # fmt: skip
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": dict(rope_scaling=_LLAMA3, attention_bias=True, mlp_bias=True),
    "mistral": _ODD_WIDTHS,
    "qwen2": dict(rope_scaling=_YARN, tie_word_embeddings=True),
    "qwen3": dict(head_dim=128, num_attention_heads=2, num_key_value_heads=1, intermediate_size=520, rope_theta=1e6),
    "gemma2": dict(query_pre_attn_scalar=48, attn_logit_softcapping=5, final_logit_softcapping=10),
    "gemma3_text": dict(query_pre_attn_scalar=32, sliding_window_pattern=2, rope_scaling=dict(type="linear", factor=8)),
    "smollm3": _SMALL | dict(no_rope_layer_interval=2),
    "granite": _SMALL | _MULTIPLIERS | dict(attention_bias=True, mlp_bias=True),
    "olmo2": _ODD_WIDTHS,
    "phi3": _SMALL | dict(partial_rotary_factor=0.25, rope_scaling=_LONGROPE, original_max_position_embeddings=4),
    "ministral": _SMALL | dict(layer_types=["full_attention", "sliding_attention"], sliding_window=3),
    "gpt2": dict(hidden_size=66, n_inner=101, num_attention_heads=3),
    "granitemoe": _SMALL | _MULTIPLIERS | dict(intermediate_size=40, num_local_experts=5, num_experts_per_tok=3),
    "qwen3_moe": _SMALL | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=72, mlp_only_layers=[1]),
    "lfm2": _ODD_WIDTHS | dict(full_attn_idxs=[0], conv_bias=True, block_multiple_of=7),
    "qwen3_5_text": _DELTA_NETS | dict(rope_scaling=_YARN, attention_bias=True),
    "qwen3_5_moe_text": _DELTA_NETS
    | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=40, shared_expert_intermediate_size=40),
    "gemma4_text": _GEMMA4,
}
_DTYPES = {"mistral": np.dtype(np.float16), "qwen2": np.dtype(np.float32)}
_EXPONENTS = dict.fromkeys(("out", "conv_out", "delta_out", "down"), -4) | {
    "filter": 0,
    "layer_gain": 1,
    "rate_logs": 3,
}
_REAL_PROMPT = "The capital of France is"


class FormulaWeights:
    """Uneven norm gains; and in Qwen2's first layer K biases in the hundreds, which make that layer wide."""

    def __init__(self, family: str, **settings: Any) -> None:
        settings = {"model_type": family} | _SHAPE | _SETTINGS[family] | settings
        self.config = read_config(settings, context=settings["max_position_embeddings"])
        self._shapes = tensor_shapes(self.config)

    def tensor(self, role: str, layer: int | None = None) -> Array:
        family, shape = self.config.family, self._shapes[role, layer]
        exponents = _EXPONENTS | ({"k_bias": 8} if (family, layer) == ("qwen2", 0) else {})
        exponent = 0 if role.endswith("norm") else exponents.get(role.rpartition(".")[2], -2)
        return Formula(f"{family} {role} {layer}").reals(shape, exponent, _DTYPES.get(family, bfloat16()))


def small_model(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    model = from_source(FormulaWeights(family), name=family, weights="int8", tier=tier, threads=threads)
    # Passes of 70, 15, 2, 16, 1 and 18 tokens reach each form of the linear layer.
    tokens = Formula("prompt").integers(70, 0, model.config.vocab - 1).tolist()
    yield model.digest.encode()  # of the converted tensors
    yield model.logits(tokens)

    sequence = model.sequence()
    yield from (sequence.feed(part) for part in (tokens[:15], tokens[15:17], tokens[17:33]))
    state = sequence.save()
    yield state
    yield model.restore(state).feed(tokens[33:34])

    filters: dict[str, Any] = {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}
    for settings in ({"temperature": 0.0}, {"temperature": 1.5}, {"temperature": 0.8, **filters}):
        result = model.generate(tokens[:18], max_tokens=5, seed=7, **settings)
        yield np.array(result.tokens, np.int64)
        yield result.digest.encode()


def fast_model(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    """A prompt that passes the first block of 64 keys, in passes of 50, 17 and 2 tokens; then one after a restore."""
    model = from_source(
        FormulaWeights(family), name=family, weights="int8", precision="fast", tier=tier, threads=threads
    )
    tokens = Formula("fast prompt").integers(70, 0, model.config.vocab - 1).tolist()
    yield model.digest.encode()
    sequence = model.sequence()
    yield from (sequence.feed(part) for part in (tokens[:50], tokens[50:67], tokens[67:69]))
    state = sequence.save()
    yield state
    yield model.restore(state).feed(tokens[69:])
    yield model.logits(tokens[:9])


def long_pass(tier: str, threads: int) -> Iterator[Array]:
    """Long enough for up to five threads to own their tokens. Then one deep enough for AMX to take it in chunks."""
    model = from_source(FormulaWeights("qwen2"), name="qwen2", weights="int8", tier=tier, threads=threads)
    yield model.logits(Formula("long prompt").integers(200, 0, model.config.vocab - 1))
    source = FormulaWeights("llama", hidden_size=32, intermediate_size=800)
    model = from_source(source, name="llama", weights="int8", tier=tier, threads=threads)
    yield from (model.logits(list(range(tokens))) for tokens in (8, 9))


def freed_windows(tier: str, threads: int) -> Iterator[Array | bytes]:
    """Past the first bands of keys, which then leave its passes and its saved state."""
    source = FormulaWeights("mistral", num_hidden_layers=1, num_attention_heads=1, hidden_size=16, intermediate_size=16)
    tokens = Formula("windows").integers(152, 0, source.config.vocab - 1).tolist()
    for precision in ("int8", "fast"):
        model = from_source(source, name="windows", weights="int8", precision=precision, tier=tier, threads=threads)
        sequence = model.sequence()
        yield from (sequence.feed(part) for part in (tokens[:100], tokens[100:150]))
        yield (state := sequence.save())
        yield model.restore(state).feed(tokens[150:])


def fitted_model(weights: Weights, family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    """A context of 6 keeps the samples short. Passes of 6, 1 and 50 tokens reach each form of the packed product."""
    source = FormulaWeights(family, max_position_embeddings=6)
    model = from_source(source, name=family, weights=weights, tier=tier, threads=threads)
    prompts = Formula("fitted").integers((10, 5), 0, model.config.vocab - 1).tolist()
    yield model.digest.encode()
    yield model.logits([*prompts[0], 1])
    yield model.sequence().feed([2])
    yield from (result.digest.encode() for result in model.generate_batch(prompts))


def export_small_model(
    path: Path, family: str, weights: Weights = "int8", precision: str = "int8", **settings: Any
) -> Path:
    """One of these models as an exported file, for checks of the C API. `settings` are config.json keys."""
    return export_source(path, FormulaWeights(family, **settings), weights, precision)


def export_source(path: Path, source: FormulaWeights, weights: Weights, precision: str) -> Path:
    family, text = source.config.family, TextAssets()
    config, tensors = Recipe(source, family, text, threads=1).conversion(weights)
    with replacing(path) as file:
        derived = derived_tensors(config, text)  # type: ignore[arg-type]
        writer = ModelWriter(file, config, text, name=family, revision=None, precision=precision, derived=derived)
        for part in tensors():
            writer.add(part)
        writer.finish()
    return path


def merged_adapter(tier: str, threads: int) -> Iterator[Array]:
    """Factors of each float type, and of very unlike sizes. The merge is the same code on every tier."""
    from ..runtime.sources.merge import merge  # imports numba

    formula = Formula("adapter")
    for dtype, rank, spread in ((bfloat16(), 1, 0), (np.float16, 8, 6), (np.float32, 65, 40)):
        shapes = (7, 33), (7, rank), (rank, 33)
        weights, b, a = (formula.reals(shape, formula.integers(shape, -spread, spread), dtype) for shape in shapes)
        yield merge(weights, b, a, Fraction(16, rank))


def real_model_logits(model: Model) -> Array:
    return model.logits(model.encode(_REAL_PROMPT))

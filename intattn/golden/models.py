"""Small models of every family, with weights from the formula; and the part of the real model that is pinned."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from .. import tiers
from ..backend import Array
from ..files import replacing
from ..floats import bfloat16
from ..runtime.checkpoint.families import read_config
from ..runtime.checkpoint.weights import tensor_shapes
from ..runtime.config import Weights
from ..runtime.derived import derived_tensors
from ..runtime.formats.model_file import write_model
from ..runtime.loading import from_source
from ..runtime.model import Model
from ..runtime.recipe import Recipe
from ..runtime.text.assets import TextAssets
from .formula import Formula

_SHAPE = dict(
    vocab_size=150, hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=32, max_position_embeddings=256, eos_token_id=None, sliding_window=20,
)  # fmt: skip
_LLAMA3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=64)
_YARN = dict(rope_type="yarn", factor=4, original_max_position_embeddings=64)
_ODD_WIDTHS = dict(hidden_size=90, intermediate_size=101, num_attention_heads=3, num_key_value_heads=1, head_dim=22)
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": dict(rope_scaling=_LLAMA3, attention_bias=True, mlp_bias=True),
    "mistral": _ODD_WIDTHS,
    "qwen2": dict(rope_scaling=_YARN, tie_word_embeddings=True),
    "qwen3": dict(head_dim=128, num_attention_heads=2, num_key_value_heads=1, intermediate_size=520, rope_theta=1e6),
    "gemma2": dict(query_pre_attn_scalar=48, attn_logit_softcapping=5, final_logit_softcapping=10),
    "gemma3_text": dict(query_pre_attn_scalar=32, sliding_window_pattern=2, rope_scaling=dict(type="linear", factor=8)),
}
_DTYPES = {"mistral": np.dtype(np.float16), "qwen2": np.dtype(np.float32)}
_REAL_PROMPT = "The capital of France is"


class FormulaWeights:
    """Uneven norm gains; and in Qwen2's first layer K biases in the hundreds, which make that layer wide."""

    def __init__(self, family: str, **settings: Any) -> None:
        self.config = read_config({"model_type": family} | _SHAPE | _SETTINGS[family] | settings)
        self._shapes = tensor_shapes(self.config)

    def tensor(self, role: str, layer: int | None = None) -> Array:
        family, shape = self.config.family, self._shapes[role, layer]
        exponents = {"out": -4, "down": -4} | ({"k_bias": 8} if (family, layer) == ("qwen2", 0) else {})
        exponent = 0 if role.endswith("norm") else exponents.get(role, -2)
        return Formula(f"{family} {role} {layer}").reals(shape, exponent, _DTYPES.get(family, bfloat16()))


def small_model(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    model = from_source(FormulaWeights(family), name=family, tier=tier, threads=threads)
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
    model = from_source(FormulaWeights(family), name=family, precision="fast", tier=tier, threads=threads)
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
    model = from_source(FormulaWeights("qwen2"), name="qwen2", tier=tier, threads=threads)
    yield model.logits(Formula("long prompt").integers(200, 0, model.config.vocab - 1))
    source = FormulaWeights("llama", hidden_size=32, intermediate_size=800)
    model = from_source(source, name="llama", tier=tier, threads=threads)
    yield from (model.logits(list(range(tokens))) for tokens in (8, 9))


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
    source, text = FormulaWeights(family, **settings), TextAssets()
    recipe = Recipe(weights, tiers.select(None).name, 1)
    config, tensors = recipe.config(source), recipe.tensors(source, family, text, lambda done, total: None)
    with replacing(path) as file:
        exported = tensors | derived_tensors(config, text)
        write_model(file, config, exported, text, name=family, revision=None, precision=precision)
    return path


def merged_adapter(tier: str, threads: int) -> Iterator[Array]:
    """Factors of each float type, and of very unlike sizes. The merge is the same code on every tier."""
    from ..runtime.checkpoint.merge import merge  # imports numba

    formula = Formula("adapter")
    for dtype, rank, spread in ((bfloat16(), 1, 0), (np.float16, 8, 6), (np.float32, 65, 40)):
        shapes = (7, 33), (7, rank), (rank, 33)
        weights, b, a = (formula.reals(shape, formula.integers(shape, -spread, spread), dtype) for shape in shapes)
        yield merge(weights, b, a, Fraction(16, rank))


def real_model_logits(model: Model) -> Array:
    return model.logits(model.encode(_REAL_PROMPT))

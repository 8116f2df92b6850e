"""Small encoders of every family, with weights from the formula."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import tiers
from ..backend import ACTIVATIONS, Array
from ..floats import bfloat16
from ..runtime.architectures.config import Rope
from ..runtime.architectures.encoder_config import DenseSpec, EncoderConfig
from ..runtime.architectures.encoder_reading import encoder_shape
from ..runtime.architectures.parts import all_parts, tensor_shapes
from ..runtime.conversion.assembly import Assembler
from ..runtime.conversion.encoder_fit import encoder_tensors
from ..runtime.conversion.recipe import Recipe
from ..runtime.engine import probabilities
from ..runtime.engine.bert_body import BertBody
from ..runtime.engine.encoder_engine import EncoderEngine
from ..runtime.formats.model_layout import hashes_of, model_digest
from ..runtime.text.assets import TextAssets
from ..runtime.text.encoder_text import Frame, Slot, Tokenized
from .formula import Formula

_COMMON: dict[str, Any] = dict(
    vocab=50, layers=2, positions=70, types=2, norm_eps=1e-12, pad_token=1, max_tokens=68, lower_case=False, prompts={},
    default_prompt="",
)  # fmt: skip
_SETTINGS: dict[str, dict[str, Any]] = {
    "bert": dict(hidden=64, mlp=160, heads=2, pad_token=-1, pooling="mean", output="unit_vector", dimensions=64),
    "roberta": dict(hidden=26, mlp=75, heads=2, pooling="first", output="logit", dimensions=1),
    "xlm-roberta": dict(hidden=24, mlp=41, heads=1, norm_eps=1e-5, pooling="first", output="vector", dimensions=24),
    "mpnet": dict(hidden=32, mlp=48, heads=2, no_types=True, offset_biases=True, pooling="max", output="unit_vector")
    | dict(dense=tuple(DenseSpec(21, name, name != "relu") for name in ACTIVATIONS), dimensions=21),
    "nomic_bert": dict(hidden=40, mlp=41, heads=2, pad_token=-1, rope=Rope(1000.0), gated_mlp=True)
    | dict(unbiased_products=True, pooling="last", output="vector", dimensions=40),
    "distilbert": dict(hidden=24, mlp=41, heads=1, pad_token=-1, no_types=True, pooling="first", output="softmax")
    | dict(dense=(DenseSpec(24, "relu"), DenseSpec(3)), labels=tuple("abc"), dimensions=3),
    "modernbert": dict(pooling="mean", output="sigmoids", labels=tuple("ab"), dimensions=2)
    | dict(dense=(DenseSpec(32, "gelu", has_bias=False, has_norm=True), DenseSpec(2))),
    "qwen3": dict(pooling="last", output="unit_vector", dimensions=32),
    "gemma3_text": dict(pooling="mean", output="vector", dense=(DenseSpec(9, has_bias=False),), dimensions=9),
}
# The bodies with a decoder's layers, as config.json has them. A short context keeps the trial short.
_SMALL_DECODER = dict(
    vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, head_dim=16, max_position_embeddings=9, eos_token_id=None,
)  # fmt: skip
_DECODERS: dict[str, dict[str, Any]] = {
    "modernbert": dict(local_attention=6),
    "qwen3": {},
    "gemma3_text": dict(use_bidirectional_attention=True, sliding_window=6, sliding_window_pattern=2),
}
_DTYPES = {"bert": np.dtype(np.float32), "roberta": np.dtype(np.float16)}
# Either side of a short text, of a set of lanes and of a block of keys. Together they take several passes.
_LENGTHS = (3, 6, 7, 8, 9, 16, 17, 33, 68)


class FormulaEncoder:
    """One layer of xlm-roberta has products so large that GELU takes its coarse form."""

    def __init__(self, family: str) -> None:
        body = encoder_shape(_SMALL_DECODER | _DECODERS[family] | {"model_type": family}) if family in _DECODERS else {}
        fields: dict[str, Any] = {"family": family} | body | {"positions": 70}
        self.config = EncoderConfig(**_COMMON | _SETTINGS[family] | fields)
        self._shapes = tensor_shapes(self.config)

    def tensor(self, role: str, layer: int | None = None) -> Array:
        family, shape = self.config.family, self._shapes[role, layer]
        exponent = 0 if role.endswith("norm") else 12 if (family, role, layer) == ("xlm-roberta", "up", 0) else -2
        return Formula(f"{family} {role} {layer}").reals(shape, exponent, _DTYPES.get(family, bfloat16()))


def _frame(config: EncoderConfig) -> Frame:
    second = [Slot(1, 0, 1)] if config.ranks else []
    return Frame((Slot(None, 0, 0), Slot(0, 0, 0), Slot(None, 2, 0), *second))


def _texts(config: EncoderConfig) -> list[Tokenized]:
    formula, frame = Formula("texts"), _frame(config)
    words = (formula.integers(length - frame.added, 0, config.vocab - 1).tolist() for length in _LENGTHS)
    return [frame.around([ids[:2], ids[2:]] if config.ranks else [ids]) for ids in words]


def fast_encoder(family: str, tier: str, threads: int) -> Iterator[Array]:
    """It leaves out the fit, which always runs at the default precision."""
    source = FormulaEncoder(family)
    tensors = Assembler(source, tiers.backend(tier), threads).tensors(all_parts(source.config))
    engine = EncoderEngine(source.config, tensors.items(), tier, threads, "fast")
    yield from engine.pool(_texts(source.config), 0)


def small_encoder(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    source = FormulaEncoder(family)
    config = source.config
    [tensors] = encoder_tensors(
        Assembler(source, tiers.backend(tier), threads), _frame(config), lambda done, total: None
    )
    yield model_digest(config, hashes_of(tensors), TextAssets()).encode()
    engine = EncoderEngine(config, tensors.items(), tier, threads)
    texts = _texts(config)
    pooled = engine.pool(texts, 0)
    yield from pooled
    yield engine.backend.grid_floats(pooled)
    assert isinstance(engine.body, BertBody)
    yield from engine.body.layer_inputs(texts[:3])  # each step's every bit, before a product rounds it
    if config.pooling == "mean":
        yield from engine.pool(texts[:4], 4)


def later_encoder(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    """At both precisions, through each head. An embedder with BERT's layers leaves out the fit, which others pin."""
    source, backend = FormulaEncoder(family), tiers.backend(tier)
    config = source.config
    if config.decoder or config.labels:
        converted, parts = Recipe(source, family, TextAssets(), tier, threads).conversion("even8")
        assert isinstance(converted, EncoderConfig)
        config, tensors = converted, {name: tensor for part in parts() for name, tensor in part.items()}
    else:
        tensors = Assembler(source, backend, threads).tensors(all_parts(config))
    yield model_digest(config, hashes_of(tensors), TextAssets()).encode()
    for precision, texts in (("fast", _texts(config)[::2]), ("int8", _texts(config)[1:6:4])):
        engine = EncoderEngine(config, tensors.items(), tier, threads, precision)
        yield from (pooled := engine.pool(texts, 0))
        if config.embeds:
            yield from engine.shortened(pooled, 5)
        else:
            yield from (probabilities.softmax if config.output == "softmax" else probabilities.sigmoids)(
                backend, pooled
            )

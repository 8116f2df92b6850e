"""Small encoders of every family, with weights from the formula."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import tiers
from ..backend import Array
from ..floats import bfloat16
from ..runtime.architectures.encoder_config import EncoderConfig
from ..runtime.architectures.parts import all_parts, tensor_shapes
from ..runtime.conversion.assembly import Assembler
from ..runtime.conversion.encoder_fit import encoder_tensors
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
}
_DTYPES = {"bert": np.dtype(np.float32), "roberta": np.dtype(np.float16)}
# Either side of a short text, of a set of lanes and of a block of keys. Together they take several passes.
_LENGTHS = (3, 6, 7, 8, 9, 16, 17, 33, 68)


class FormulaEncoder:
    """One layer of xlm-roberta has products so large that GELU takes its coarse form."""

    def __init__(self, family: str) -> None:
        self.config = EncoderConfig(family=family, **_COMMON | _SETTINGS[family])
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

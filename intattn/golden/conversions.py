"""The trial, and what it decides; the families that it is the default for; and experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .. import tiers
from ..backend import Array
from ..runtime.conversion.assembly import Assembler
from ..runtime.conversion.outliers import excesses
from ..runtime.conversion.plain import plain_tensors
from ..runtime.conversion.value_biases import WithoutValueBiases, bias_energy
from ..runtime.engine.engine import Engine
from ..runtime.loading.loader import from_source
from .encoders import FormulaEncoder
from .formula import Formula
from .models import FormulaWeights

_SHORT = {"max_position_embeddings": 7}  # which keeps the trial's samples short


def default_model(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    """At `even8` and `fast`. Passes of 7, 1 and 18 tokens, with a restore."""
    model = from_source(FormulaWeights(family, **_SHORT), name=family, tier=tier, threads=threads)
    prompts = Formula("default").integers((3, 6), 0, model.config.vocab - 1).tolist()
    yield model.digest.encode()
    yield model.logits([*prompts[0], 1])
    sequence = model.sequence()
    sequence.feed(prompts[1][:2])
    yield model.restore(sequence.save()).feed([2])
    yield from (result.digest.encode() for result in model.generate_batch(prompts))


def plain_model(family: str, tier: str, threads: int) -> Iterator[Array | bytes]:
    """At `int8` weights and precision."""
    source = FormulaWeights(family, **_SHORT)
    model = from_source(source, name=family, weights="int8", precision="int8", tier=tier, threads=threads)
    yield model.digest.encode()
    yield model.logits([5, 8, 13, 21])


class Spoilt(FormulaWeights):
    """Some tensors of the last layer have other sizes, which are given as exponents."""

    def __init__(self, family: str, **exponents: int) -> None:
        super().__init__(family, max_position_embeddings=16, hidden_size=64, intermediate_size=64)
        self._exponents = exponents

    def tensor(self, role: str, layer: int | None = None) -> Array:
        tensor = super().tensor(role, layer)
        is_spoilt = layer == 1 and role in self._exponents
        return Formula(f"spoilt {role}").reals(tensor.shape, self._exponents[role]) if is_spoilt else tensor


def spoilt_models() -> list[Spoilt]:
    """Scores that multiply the noise before them; ones that need only their own layer's weights to be fine; and wide
    attention, with a K bias and under a QK-norm.
    """
    return [
        Spoilt("llama", q=3, k=3, out=0, k_bias=7),
        Spoilt("llama", q=3, k=3, out=0),
        Spoilt("llama", q=0, k=0, out=0, k_bias=7),
        Spoilt("gemma3_text", q_norm=4, k_norm=5),
    ]


def needs(tier: str, threads: int) -> Iterator[Array | bytes]:
    for source in spoilt_models():
        model = from_source(source, name="needs", weights="even8", tier=tier, threads=threads)
        yield model.digest.encode()
        yield model.logits([3, 1, 4, 1, 5])


def defaults(tier: str, threads: int) -> Iterator[Array | bytes]:
    """The numbers that decide between `int8` and `even8`, and an encoder's cure."""
    backend, encoder = tiers.backend(tier), FormulaEncoder("bert")
    for source in spoilt_models():
        assembler = Assembler(source, backend, threads)
        yield repr([excess for layer in (1, None) for excess in excesses(assembler, layer)]).encode()
    yield repr(bias_energy(Assembler(encoder, backend, threads), 1)).encode()
    yield WithoutValueBiases(encoder, replace(encoder.config, weights="even8")).tensor("out_bias", 1)


class TiedRouter(FormulaWeights):
    """Experts 0, 2 and 3 always have the same logit, and expert 1 has a far larger one or a far smaller."""

    def __init__(self, active: int) -> None:
        sizes = dict(hidden_size=24, intermediate_size=24, num_hidden_layers=1, head_dim=2, num_key_value_heads=1)
        super().__init__("granitemoe", num_local_experts=4, num_experts_per_tok=active, num_attention_heads=1, **sizes)

    def tensor(self, role: str, layer: int | None = None) -> Array:
        if role != "router":
            return super().tensor(role, layer)
        return Formula("router").reals((2, self.config.hidden), np.array([[-2], [4]]))[[0, 1, 0, 0]]


def routing(tier: str, threads: int) -> Iterator[Array]:
    """Ties and vanishing shares. A token with one expert has the threads share it, and 200 tokens make long runs."""
    for active, tokens in ((1, 1), (3, 200)):
        source = TiedRouter(active)
        parts = plain_tensors(Assembler(source, tiers.backend(tier), threads))
        engine = Engine(source.config, (item for part in parts for item in part.items()), tier, threads, "fast")
        ids = Formula("routed").integers(tokens, 0, source.config.vocab - 1).tolist()
        yield engine.forward.decode(engine.placer.fixed_placement([(ids, 0)], tokens), threads)

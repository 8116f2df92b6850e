"""Whether `int8` would be far from float32 on a checkpoint, by its weights. docs/arithmetic-even.md specifies it."""

from collections.abc import Iterator
from fractions import Fraction

from ..architectures.parts import Part, parts_of
from .assembly import Assembler
from .balance import REACH, SPREAD, sampled_rows, squares_by_column
from .folding import naming
from .plain import bias_noise
from .scores import gain_noise

MAX_NOISE_GAIN = 16  # of a product's noise power, over what even gains would give. SmolLM2 has under 4
MAX_GAIN_NATS = Fraction(1, 10)  # of the scores' noise. Gemma 3 270M has 0.15
MAX_BIAS_NATS = Fraction(1, 5)  # a seeded Q bias of 30 gives 0.13 and does no harm; one of 100 gives 0.3
_READERS = {"attention_norm": "v", "mlp_norm": "up"}  # one matrix after each norm stands for the others


def is_poor_at_int8(assembler: Assembler) -> bool:
    """Of a gated decoder with norms before its products."""
    return any(excess > 1 for layer in (*range(assembler.config.layers), None) for excess in excesses(assembler, layer))


def excesses(assembler: Assembler, layer: int | None) -> Iterator[Fraction]:
    """Each kind of noise, over its limit."""
    config, parts = assembler.config, parts_of(assembler.config, layer)
    named, reals = {part.name: part for part in parts}, assembler.floats.reals
    readers = {"final_norm": "embedding" if config.tied_head else "head"} if layer is None else _READERS
    yield from (_noise_gain(assembler, named[norm], role) / MAX_NOISE_GAIN for norm, role in readers.items())
    if "ratios" in named:
        yield gain_noise(config, reals(named["q_norm"]), reals(named["k_norm"])) / MAX_GAIN_NATS**2
    if layer is not None:
        yield bias_noise(assembler, layer) / MAX_BIAS_NATS**2


def _noise_gain(assembler: Assembler, norm: Part, role: str) -> Fraction:
    """Rounding noise goes with |inputs|² · |weights|², but the signal only with what each column has of both."""
    weights, gains = assembler.floats.tensor(role, norm.layer), [gain**2 for gain in assembler.floats.reals(norm)]
    with naming(role, norm.layer):
        rows = assembler.backend.normalise_rows(sampled_rows(weights), None, SPREAD, REACH, assembler.threads)
    columns = squares_by_column(rows.codes)[: len(gains)].tolist()
    signal = sum(gain * column for gain, column in zip(gains, columns, strict=True))
    return Fraction(sum(gains) * sum(columns), len(gains) * signal) if signal else Fraction(1)

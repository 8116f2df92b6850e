"""A fast model's steps between products, on rows and weights that no small checkpoint gives. Each case is one layer,
whose taps show every step's bits before a product rounds them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import tiers
from ..backend import (
    ROW_MULTIPLE,
    Array,
    Backend,
    EncoderLayer,
    EncoderNetwork,
    GroupPlaces,
    Layer,
    Matrix,
    Network,
    Norm,
    Options,
    Packed,
    Placement,
    Rows,
    StoreShape,
    Texts,
    Vector,
    Words,
    aligned_zeros,
    padded_width,
)
from ..fixed import rotation_signs
from .formula import Formula

_TOP = 2**30
_TOKENS = 10


class Case(NamedTuple):
    hidden: int  # even
    mlp: int
    activation: str = "silu"  # a decoder's
    exponent: int = -40  # of the matrix before the activation, whose inputs are then about 1
    gain: int = _TOP  # the largest code of the second norm's gains
    eps: float = 1e-5
    wide: bool = False  # a decoder's attention


# From one block of the rotation to nine. Activations are far below their reach, around it and far past it, and small
# gains put rows on both sides of the least spread.
CASES = (
    Case(2, 1, eps=0),
    Case(64, 129, exponent=-62),
    Case(130, 255, "gelu_tanh", exponent=-38, gain=4500),
    Case(256, 320, exponent=-37, gain=1500, eps=0),
    Case(90, 576, "gelu_tanh", exponent=-24),
    Case(66, 31, exponent=-15, wide=True),
)


class _Parts:
    def __init__(self, case: Case, backend: Backend) -> None:
        self.formula, self._backend, self._hidden = Formula(f"fast rows {tuple(case)}"), backend, case.hidden

    def vector(self, width: int, top: int = _TOP) -> Vector:
        """Within 1 of zero."""
        return Vector(self.formula.integers(width, -top, top, np.int32), (_TOP, -29 - top.bit_length()))

    def ones(self) -> Vector:
        return Vector(np.full(self._hidden, _TOP, np.int32), (_TOP, -60))

    def matrix(self, rows: int, width: int, exponent: int = -40, biased: bool = True) -> Matrix:
        width, room_rows = padded_width(width, 64), padded_width(rows, ROW_MULTIPLE)
        [run] = aligned_zeros([room_rows * width])
        room = Packed(run.view(np.int8).reshape(room_rows, width), np.zeros(width // 16, np.int32))
        self._backend.pack(self.formula.integers((rows, width), -127, 127, np.int8), room, 0)
        row_scales = _TOP >> self.formula.integers(rows, 0, 3, np.int32)
        row_scales -= self.formula.integers(rows, 0, 2**26, np.int32)
        return Matrix(room, row_scales, exponent, self.vector(rows) if biased else None)

    def stream(self) -> Rows:
        """Ordinary rows, then: zeros, a massive channel, tiny codes, a constant, and the rotation's own signs."""
        codes = self.formula.integers((_TOKENS, self._hidden), -_TOP, _TOP, np.int32)
        codes[4] = 0
        codes[5] >>= 15
        codes[5, -1] = -_TOP
        codes[6] >>= 29
        codes[7] = -_TOP
        codes[8] = _TOP * np.resize(rotation_signs()[:64], self._hidden)
        scales = np.tile(np.array([_TOP, -60], np.int32), (_TOKENS, 1))
        scales[5, 1] = -45
        return Rows(codes, scales)


def decoder_layer(case: Case, tier: str, threads: int) -> Iterator[Array]:
    backend = tiers.backend(tier)
    parts, hidden, mlp, dim = _Parts(case, backend), case.hidden, case.mlp, 18
    store = backend.store(StoreShape(1, dim, dim, "wide" if case.wide else "fast"))
    store.resize(16)
    gemma_norms = {"q_norm": dim, "k_norm": dim, "attention_output_norm": hidden, "mlp_output_norm": hidden}
    layer = Layer(
        attention_norm=Norm(parts.ones()),
        qkv=parts.matrix(4 * dim, hidden, biased=case.wide),
        out=parts.matrix(hidden, 2 * dim),
        mlp_norm=Norm(parts.vector(hidden, case.gain)),
        gate_up=parts.matrix(2 * mlp, hidden, case.exponent, biased=False),
        down=parts.matrix(hidden, mlp, biased=False),
        store=store,
        options=Options(0.25, right=0),
        rope=0,
        mlp_width=mlp,
        fine_inputs=case.wide,
    )
    if case.activation == "gelu_tanh":
        layer = replace(layer, **{name: parts.vector(width) for name, width in gemma_norms.items()})  # type: ignore[arg-type]
    embedding = parts.matrix(1, hidden, biased=False)
    network = Network(hidden, 2, (layer,), (_TOP, -30), case.eps, case.activation, 0, "fast", embedding=embedding)
    forward = backend.forward(network)
    stream, taps = parts.stream(), np.zeros((_TOKENS, 2 * hidden + 2 * dim + mlp), np.int32)
    stream.scales[3, 0] += 12345678  # as an embedding's, which is on no grid
    stream.scales[9, 1] = 100  # so large that the layer adds nothing to it
    turns = parts.formula.integers((_TOKENS, dim), -_TOP, _TOP, np.int32)
    placement = Placement([0] * _TOKENS, turns, 16, GroupPlaces([0, 0, _TOKENS, _TOKENS, 0, 0], np.zeros(1, np.int64)))
    forward.run(stream, placement, 0, 1, threads, taps)
    yield from (taps, *stream)


def encoder_layer(case: Case, tier: str, threads: int) -> Iterator[Array]:
    backend = tiers.backend(tier)
    parts, hidden, mlp = _Parts(case, backend), case.hidden, case.mlp
    norm = Norm(parts.vector(hidden), parts.vector(hidden))
    layer = EncoderLayer(
        qkv=parts.matrix(3 * hidden, hidden, -42),
        out=parts.matrix(hidden, hidden),
        attention_norm=Norm(parts.vector(hidden, case.gain), parts.vector(hidden, case.gain)),
        up=parts.matrix(mlp, hidden, case.exponent),
        down=parts.matrix(hidden, mlp),
        mlp_norm=norm,
    )
    words = Words(np.zeros((1, padded_width(hidden, 64)), np.int8), np.ones(1, np.int32), 0)
    # The second of two layers, since the first starts from tokens.
    body = 1, hidden, mlp, 2, words, norm, (layer, layer)
    forward = backend.encoder(EncoderNetwork(*body, case.eps, Options(0.25), "fast"))
    stream, taps = parts.stream(), np.zeros((_TOKENS, 3 * hidden + mlp), np.int32)
    lengths = np.array([1, _TOKENS - 1])  # short texts take finer inputs
    forward.tap(Texts(np.zeros((_TOKENS, 3), np.int32), lengths), stream, 1, taps, threads)
    yield from (taps, *stream)


def layers(tier: str, threads: int) -> Iterator[Array]:
    for case in CASES:
        yield from decoder_layer(case, tier, threads)
        yield from encoder_layer(case, tier, threads)

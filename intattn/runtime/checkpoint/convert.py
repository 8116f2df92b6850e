"""From float weights to integer tensors, with no calibration and no floating-point arithmetic."""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ... import floats
from ...backend import Backend
from ...fixed import Scale, rnd
from ..config import Config
from ..formats.tensors import MATRICES, Tensors, biased_matrices, layer_norms
from .weights import WeightSource

RATIO_STEPS = 256  # 8 bits of the largest ratio, so that q * ratio fits one 16-bit piece
INT8_NOISE = Fraction(1, 100)  # of a score, relative to |q| |k| / sqrt(head_dim)
WIDE_ABOVE_NATS = Fraction(1, 20)
VANISHING = -100  # the exponent of a packed matrix of zeros, since a codebook may lack that code
_RUN = 2048  # rows quantised at a time, which bounds the numba tier's memory

Reals = list[Fraction]


class Quantised(NamedTuple):
    """Row r is its codes times mantissas[r] * 2^exponents[r]. A row of zeros has the mantissa 0."""

    stored: np.ndarray  # int8 codes, or uint8 packed indices
    mantissas: np.ndarray  # int64
    exponents: np.ndarray


def convert(
    source: WeightSource, backend: Backend, threads: int, progress: Callable[[int, int], None] | None = None
) -> Tensors:
    """The same tensors on every tier. `progress` gets the parts done and their total."""
    tensors: Tensors = {}
    for done, part in enumerate(_Conversion(source, backend, threads).parts(), 1):
        tensors |= part
        if progress:
            progress(done, source.config.layers + 1)
    return tensors


def vector_tensors(name: str, values: Reals) -> Tensors:
    """On the finest power-of-two grid that keeps the codes within 2^30."""
    exponent = Scale.from_float(max(map(abs, values)) or 1).exponent + 1
    unit = Fraction(2) ** exponent
    codes = np.array([rnd(value / unit) for value in values], np.int32)
    return {f"{name}.codes": codes, f"{name}.exponent": np.array([exponent], np.int32)}


def matrix_tensors(name: str, matrix: Quantised) -> Tensors:
    """Each row has its own scale, kept relative to the matrix's largest."""
    stored, mantissas, exponents = matrix
    is_packed, tops = stored.dtype == np.uint8, (floats.bit_lengths(mantissas) + exponents)[mantissas > 0]
    for_zeros = VANISHING if is_packed else 0
    exponent = int(tops.max()) - 30 if len(tops) else for_zeros
    row_scales = np.maximum(floats.rnd_shift(mantissas, exponent - exponents), 1).astype(np.int32)
    parts = {"indices" if is_packed else "codes": stored, "row_scales": row_scales}
    return {f"{name}.{part}": tensor for part, tensor in (parts | {"exponent": np.array([exponent], np.int32)}).items()}


def quantised_rows(backend: Backend, parts: Iterable[tuple[str, np.ndarray]], threads: int) -> Quantised:
    """Float matrices, one under the other. Each comes with what to call it in a message."""
    runs = []
    for description, weights in parts:
        try:
            for start in range(0, len(weights), _RUN):
                runs.append(backend.quantise_weights(weights[start : start + _RUN], threads))
        except ValueError:
            raise ValueError(f"{description} holds NaN or infinity") from None
    codes = np.concatenate([run.codes for run in runs])
    mantissas, exponents = np.concatenate([run.scales for run in runs]).astype(np.int64).T
    return Quantised(codes, mantissas * codes.any(axis=1), exponents)


def reals_of(source: WeightSource, role: str, layer: int | None) -> Reals:
    return floats.to_fractions(source.tensor(role, layer), describe_tensor(role, layer))


def gains_of(source: WeightSource, role: str, layer: int | None) -> Reals:
    return [gain + source.config.gain_offset for gain in reals_of(source, role, layer)]


def _split_gains(q_gains: Reals, k_gains: Reals) -> tuple[Reals, Reals, np.ndarray]:
    """Moves the uneven part of both QK-norm gains into Q31 ratios, so that the int8 codes are even.

    RoPE mixes channel d with d + head_dim / 2, so the two share a ratio. Each product of gains is kept.
    """
    half = len(q_gains) // 2
    q_sizes, k_sizes = ([max(abs(g[d]), abs(g[d + half])) for d in range(half)] * 2 for g in (q_gains, k_gains))
    products = [q * k for q, k in zip(q_sizes, k_sizes, strict=True)]
    largest = max(products) or 1
    steps = [max(math.ceil(RATIO_STEPS * product / largest), 1) for product in products]
    even_q = [gain * largest / size if size else gain for gain, size in zip(q_gains, q_sizes, strict=True)]
    even_k = [
        gain * size * RATIO_STEPS / (step * largest) for gain, size, step in zip(k_gains, q_sizes, steps, strict=True)
    ]
    return even_q, even_k, np.array(steps, np.int64) * (2**31 // RATIO_STEPS)


def _needs_wide(config: Config, qkv: Tensors, gains: Reals, biases: Reals) -> bool:
    """Whether some head's predicted int8 score noise is too high, as large Q and K biases make it."""
    codes, row_scales, exponent = qkv.values()
    unit = Fraction(4) ** int(exponent[0]) * sum(gain**2 for gain in gains) / len(gains)
    squares = (codes.astype(np.int64) ** 2).sum(axis=1).tolist()
    # A channel's mean square, were the normalised input white.
    channels = [
        n * scale**2 * unit + bias**2 for n, scale, bias in zip(squares, row_scales.tolist(), biases, strict=True)
    ]
    heads = [sum(channels[start : start + config.head_dim]) for start in range(0, len(channels), config.head_dim)]
    worst = max(heads[h] * heads[config.heads + h * config.kv_heads // config.heads] for h in range(config.heads))
    return worst * INT8_NOISE**2 > WIDE_ABOVE_NATS**2 * config.head_dim * Fraction(config.score_divisor)


class _Conversion:
    def __init__(self, source: WeightSource, backend: Backend, threads: int) -> None:
        self._source, self._config, self._backend, self._threads = source, source.config, backend, threads
        self._wide: list[bool] = []

    def parts(self) -> Iterator[Tensors]:
        yield from map(self._layer, range(self._config.layers))
        rest = vector_tensors("final_norm", gains_of(self._source, "final_norm", None)) | {
            "wide_layers": np.array(self._wide, np.int8)
        }
        for name in ("embedding",) if self._config.tied_head else ("embedding", "head"):
            rest |= self._matrix(name, (name,), None)
        yield rest

    def _layer(self, layer: int) -> Tensors:
        config, prefix = self._config, f"layers.{layer}."
        matrices = {name: self._matrix(prefix + name, roles, layer) for name, roles in MATRICES.items()}
        vectors = {name: gains_of(self._source, name, layer) for name in layer_norms(config)}
        for name in biased_matrices(config):
            vectors[f"{name}_bias"] = [
                value for role in MATRICES[name] for value in reals_of(self._source, f"{role}_bias", layer)
            ]
        tensors = {name: tensor for matrix in matrices.values() for name, tensor in matrix.items()}
        if config.qk_norm:
            split = _split_gains(vectors["q_norm"], vectors["k_norm"])
            vectors["q_norm"], vectors["k_norm"], tensors[prefix + "ratios"] = split
        at_risk = config.qkv_bias and not config.qk_norm
        self._wide.append(
            at_risk and _needs_wide(config, matrices["qkv"], vectors["attention_norm"], vectors["qkv_bias"])
        )
        for name, values in vectors.items():
            tensors |= vector_tensors(prefix + name, values)
        return tensors

    def _matrix(self, name: str, roles: tuple[str, ...], layer: int | None) -> Tensors:
        parts = ((describe_tensor(role, layer), self._source.tensor(role, layer)) for role in roles)
        return matrix_tensors(name, quantised_rows(self._backend, parts, self._threads))


def describe_tensor(role: str, layer: int | None) -> str:
    return f"the checkpoint's {role} tensor" + ("" if layer is None else f" in layer {layer}")

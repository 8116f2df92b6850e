"""A sequence as bytes that are the same on every tier. docs/saved-state.md specifies them."""

import math
import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from ...backend import (
    EXPONENT_LIMIT,
    INPUT_BITS,
    STATE_REACH,
    STEP_BIAS,
    Array,
    StateShape,
    Stored,
    StoreShape,
    padded_width,
    window_start,
)
from ...fixed import ARITHMETIC_VERSION
from ..identity import Identity
from ..tables.limits import MAX_LOGIT
from ..tables.versions import SAVED_STATE_VERSIONS, check_version

_MAGIC = b"IATTNSEQ"
_HEADER = struct.Struct("<8sII32sQ")  # magic, format, arithmetic, model, tokens
_CHECKSUM_BYTES = 32
_KEY_BITS, _VALUE_BITS = 4, 15  # of a step's mantissa
_LEAST_FAST_VALUE_STEP, _LARGEST_FAST_VALUE_STEP = 8192, 58427  # that quantising gives
_ZERO_STEP = (STEP_BIAS - EXPONENT_LIMIT) << 16 | 1  # of a vector of zeros


class Owner(NamedTuple):
    """The model that a state belongs to."""

    identity: Identity
    vocab: int
    stores: list[tuple[StoreShape, int]]  # of each layer that makes keys, with its window
    states: list[StateShape]  # of each convolution or delta net

    def extent(self, count: int, version: int | None = None) -> "Extent":
        """By default in the first version that fits. 1 has every token's keys, so it fits until some are freed."""
        window = max((window for _, window in self.stores), default=-1)
        version = version or (2 if count and (self.states or window_start(count, window)) else 1)
        return Extent(1, count, 0) if version == 1 else Extent(2, count - 1, window_start(count - 1, window))


class Extent(NamedTuple):
    version: int
    cached: int  # the tokens whose caches it holds. Version 2 leaves out the last, so that it can be run again
    first_key: int  # of the layers with a window


class Caches(NamedTuple):
    keys: Iterable[Stored]
    states: list[Array]


def _sections(owner: Owner, count: int, extent: Extent) -> list[tuple[np.dtype, tuple[int, ...]]]:
    """The arrays between the header and the checksum: tokens, logits, each store's `Stored`, and each state."""
    word = np.dtype("<i4")
    sections: list[tuple[np.dtype, tuple[int, ...]]] = [(word, (count,)), (word, (owner.vocab if count else 0,))]
    for shape, window in owner.stores:
        code, keys = word if shape.wide else np.dtype("i1"), extent.cached - (extent.first_key if window >= 0 else 0)
        sections += 2 * [(code, (keys, shape.kv_heads, padded_width(shape.head_dim, 16)))]
        sections += 2 * [(word, (keys, shape.kv_heads))]
    return sections + [(word, (shape.words,)) for shape in owner.states if count]


def write_state(owner: Owner, tokens: Array, logits: Array, caches: Caches) -> bytes:
    """`logits` are the last token's, and empty if there is none. The caches are those of the owner's extent."""
    extent = owner.extent(len(tokens))
    arrays = chain((tokens, logits), chain.from_iterable(caches.keys), caches.states if len(tokens) else ())
    parts = [_HEADER.pack(_MAGIC, extent.version, ARITHMETIC_VERSION, owner.identity.key, len(tokens))]
    for array, (dtype, _) in zip(arrays, _sections(owner, len(tokens), extent), strict=True):
        parts.append(array.astype(dtype, copy=False).tobytes())
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return b"".join([*parts, hasher.digest()])


def read_state(owner: Owner, blob: Any) -> tuple[Array, Array, Caches, Extent]:
    """What `write_state` took, as views of the blob. All but the tokens is checked to lie in the kernels' ranges."""
    (tokens, logits, *rest), extent = _read_arrays(owner, blob)
    if not _within(logits, MAX_LOGIT):
        raise ValueError("blob is not a valid saved state: its logits are out of range")
    end = 4 * len(owner.stores)
    caches = Caches([Stored(*rest[start : start + 4]) for start in range(0, end, 4)], rest[end:])
    for index, ((shape, _), stored) in enumerate(zip(owner.stores, caches.keys, strict=True)):
        for name, are_valid in (("keys", _keys_are_valid), ("values", _values_are_valid)):
            if not are_valid(stored, shape):
                raise ValueError(f"blob is not a valid saved state: the {name} of layer {index} are out of range")
    if not all(map(_state_is_valid, caches.states, owner.states)):
        raise ValueError("blob is not a valid saved state: the state of a layer is out of range")
    return tokens, logits, caches, extent


def _read_arrays(owner: Owner, blob: Any) -> tuple[list[Array], Extent]:
    """Views of the blob, once its header, size and checksum are right."""
    try:
        data = memoryview(blob).cast("B")
    except TypeError:
        raise TypeError(f"blob must be the bytes that Sequence.save gave, not {type(blob).__name__}") from None
    if not _MAGIC.startswith(data[: len(_MAGIC)].tobytes()):
        raise ValueError("blob is not an intattn saved state")
    if len(data) < _HEADER.size + _CHECKSUM_BYTES:
        raise ValueError(f"blob is truncated: it has only {len(data)} bytes")
    _, version, arithmetic, model, count = _HEADER.unpack_from(data)
    check_version("blob", "format", version, SAVED_STATE_VERSIONS)
    check_version("blob", "arithmetic", arithmetic, (ARITHMETIC_VERSION,))
    if model != owner.identity.key:
        raise ValueError(f"blob was saved by another model, not by {owner.identity.name}")
    if version != owner.extent(count).version and (version != 1 or owner.states):
        raise ValueError(f"blob is corrupted: this model saves no {count} tokens in format {version}")
    sections = _sections(owner, count, extent := owner.extent(count, version))
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in sections]
    expected = _HEADER.size + sum(sizes) + _CHECKSUM_BYTES
    if len(data) != expected:
        fault = "is truncated" if len(data) < expected else "has extra bytes"
        raise ValueError(f"blob {fault}: {count} tokens take {expected} bytes, not {len(data)}")
    if blake3(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise ValueError("blob is corrupted: its checksum does not match")
    parts = np.split(np.frombuffer(data[_HEADER.size : -_CHECKSUM_BYTES], np.uint8), np.cumsum(sizes)[:-1])
    return [part.view(dtype).reshape(shape) for part, (dtype, shape) in zip(parts, sections, strict=True)], extent


def _within(array: Array, limit: int) -> bool:
    return bool(-limit <= array.min(initial=0) and array.max(initial=0) <= limit)


def _state_is_valid(words: Array, shape: StateShape) -> bool:
    """A head's codes may be any."""
    _, inputs, units, grids = shape.parts(words)
    are_scales = bool(((units[:, 0] == 0) | (units[:, 0] >= 1 << 30)).all()) and _within(units[:, 1], STATE_REACH)
    return (
        are_scales and _within(inputs, 1 << INPUT_BITS) and _within(grids.astype(np.int64) - STATE_REACH, STATE_REACH)
    )


def _keys_are_valid(stored: Stored, shape: StoreShape) -> bool:
    return _is_quantised(stored.keys, stored.key_steps, shape, _KEY_BITS, rotated=shape.ratios is None)


def _values_are_valid(stored: Stored, shape: StoreShape) -> bool:
    codes, steps = stored.values, stored.value_steps
    if shape.arithmetic == "fast":
        in_range = (steps >= _LEAST_FAST_VALUE_STEP) & (steps <= _LARGEST_FAST_VALUE_STEP)
        return _within(codes, 127) and bool(in_range.all())
    return _is_quantised(codes, steps, shape, _VALUE_BITS, rotated=True)


def _is_quantised(codes: Array, steps: Array, shape: StoreShape, step_bits: int, rotated: bool) -> bool:
    """Whether these lie in the ranges that quantising a head gives."""
    mantissas, exponents = steps & 0xFFFF, (steps >> 16) - STEP_BIAS
    normal = mantissas == 1 if shape.wide else mantissas >> (step_bits - 1) == 1
    mixed = rotated and not shape.wide  # only a rotation fills the padding
    return (
        _within(codes, 2**22 if shape.wide else 127)
        and _within(exponents, EXPONENT_LIMIT)
        and bool((steps[~normal] == _ZERO_STEP).all())
        and not codes[~normal].any()
        and (mixed or not codes[..., shape.head_dim :].any())
    )

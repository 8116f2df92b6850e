"""A sequence as bytes that are the same on every tier. docs/saved-state.md specifies them."""

import math
import struct
from typing import Any

import numpy as np
from blake3 import blake3

from ...backend import EXPONENT_LIMIT, STEP_BIAS, Array, Stored, StoreShape, padded_width
from ...fixed import ARITHMETIC_VERSION
from ..engine.pages import Past
from ..engine.runner import Runner
from ..identity import Identity

FORMAT_VERSION = 1
_MAGIC = b"IATTNSEQ"
_HEADER = struct.Struct("<8sII32sQ")  # magic, format, arithmetic, model, tokens
_CHECKSUM_BYTES = 32
_LOGIT_LIMIT = 2**30
_KEY_BITS, _VALUE_BITS = 4, 15  # of a step's mantissa
_ZERO_STEP = (STEP_BIAS - EXPONENT_LIMIT) << 16 | 1  # of a vector of zeros


def _sections(runner: Runner, count: int) -> list[tuple[np.dtype, tuple[int, ...]]]:
    """The arrays between the header and the checksum: tokens, logits, then each layer's `Stored`."""
    word = np.dtype("<i4")
    sections = [(word, (count,)), (word, (runner.engine.config.vocab if count else 0,))]
    layers: list[tuple[np.dtype, tuple[int, ...]]] = []
    for store in runner.engine.stores:
        heads, head_dim, _, wide, _ = store.shape
        layers += 2 * [(word if wide else np.dtype("i1"), (count, heads, padded_width(head_dim, 16)))]
        layers += 2 * [(word, (count, heads))]
    return [*sections, *layers]


def save(runner: Runner, identity: Identity, past: Past, logits: Array | None) -> bytes:
    arrays, slots = [np.array(past.tokens), np.zeros(0, np.int32) if logits is None else logits], past.slots()
    for store in runner.engine.stores:
        with runner.lock:
            arrays += store.export(slots)
    parts = [_HEADER.pack(_MAGIC, FORMAT_VERSION, ARITHMETIC_VERSION, identity.key, len(slots))]
    parts += [arrays.pop(0).astype(dtype, copy=False).tobytes() for dtype, _ in _sections(runner, len(slots))]
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return b"".join([*parts, hasher.digest()])


def restore(runner: Runner, identity: Identity, blob: Any) -> tuple[Past, Array | None]:
    """Checks all of the blob before it takes a page, since the kernels trust what the pages hold."""
    tokens, logits, *rest = _read_arrays(runner, identity, blob)
    if not len(tokens):
        return Past(), None
    ids = runner.checked_ids(tokens, "blob")
    if not _within(logits, _LOGIT_LIMIT):
        raise ValueError("blob is not a valid saved state: its logits are out of range")
    layers = [(store, Stored(*rest[4 * i : 4 * i + 4])) for i, store in enumerate(runner.engine.stores)]
    for index, (store, stored) in enumerate(layers):
        for name, codes, steps, bits, rotated in (
            ("keys", stored.keys, stored.key_steps, _KEY_BITS, store.shape.ratios is None),
            ("values", stored.values, stored.value_steps, _VALUE_BITS, True),
        ):
            if not _is_quantised(codes, steps, store.shape, bits, rotated):
                raise ValueError(f"blob is not a valid saved state: the {name} of layer {index} are out of range")
    past = runner.reserve(Past(), len(ids))._replace(tokens=ids)
    slots = past.slots()
    for store, stored in layers:
        with runner.lock:
            store.restore(slots, stored)
    return past, logits.astype(np.int32)


def _read_arrays(runner: Runner, identity: Identity, blob: Any) -> list[Array]:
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
    for name, found, known in (("format", version, FORMAT_VERSION), ("arithmetic", arithmetic, ARITHMETIC_VERSION)):
        if found != known:
            raise ValueError(f"blob has {name} version {found}, but this intattn reads version {known}")
    if model != identity.key:
        raise ValueError(f"blob was saved by another model, not by {identity.name}")
    sections = _sections(runner, count)
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in sections]
    expected = _HEADER.size + sum(sizes) + _CHECKSUM_BYTES
    if len(data) != expected:
        fault = "is truncated" if len(data) < expected else "has extra bytes"
        raise ValueError(f"blob {fault}: {count} tokens take {expected} bytes, not {len(data)}")
    if blake3(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise ValueError("blob is corrupted: its checksum does not match")
    parts = np.split(np.frombuffer(data[_HEADER.size : -_CHECKSUM_BYTES], np.uint8), np.cumsum(sizes)[:-1])
    return [part.view(dtype).reshape(shape) for part, (dtype, shape) in zip(parts, sections, strict=True)]


def _within(array: Array, limit: int) -> bool:
    return bool(-limit <= array.min() and array.max() <= limit)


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

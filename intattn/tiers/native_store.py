"""A C tier's keys and values. native/src/layout.h describes the blocks that these arrays hold."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..backend import ARITHMETICS, Array, Layout, Options, Stored, StoreShape, aligned_zeros, padded_width
from ..floats import readable
from .binding import PAGE_TABLE, SPANS, attend_form, check, extras, ffi, lib, pointer, write_form

_QUAD_BYTES = np.array([0, 2, 1, 3])  # where each depth of a quad lies; its own inverse


class Memory(NamedTuple):
    """Replaced whole when the store is resized, so a call in another thread keeps the arrays that it reads."""

    keys: Array  # uint8 [heads, slots / 16, planes, dim / 4, 16 keys, 4 channels]
    values: Array  # uint8 [heads, slots / 16, planes, dim / 16, 4 quads, 16 channels, 4 keys]
    key_steps: Array  # int32 [heads, slots]
    value_steps: Array
    residuals: Array  # uint8 [2 planes x heads, slots / 16, dim / 4, 16 keys, 4 channels]; of no heads if none are kept
    peaks: Array  # int32 [heads, slots], likewise
    bounds: Array  # int32 [heads, 2]
    struct: Any


class NativeStore:
    epoch = object()  # replaced whenever any store moves, so that a decoder need not look at each for every token

    def __init__(self, tier: Any, shape: StoreShape) -> None:
        self.shape = shape
        self._tier = tier
        self._flip = np.uint8(lib.intattn_tier_flip(tier) & 255)
        self._value_flip = np.uint8(0) if shape.arithmetic == "fast" else self._flip
        self.memory = self._allocate(0)

    def _allocate(self, slots: int) -> Memory:
        heads, head_dim, v_head_dim, arithmetic, ratios, keeps_residuals = self.shape
        groups, key_block = (heads, slots // 16, 3 if self.shape.wide else 1), (padded_width(head_dim, 16) // 4, 16, 4)
        detailed = heads if keeps_residuals else 0
        kinds = (
            (np.uint8, (*groups, *key_block)),
            (np.uint8, (*groups, padded_width(v_head_dim, 16) // 16, 4, 16, 4)),
            (np.int32, (heads, slots)),
            (np.int32, (heads, slots)),
            (np.uint8, (2 * detailed, slots // 16, *key_block)),
            (np.int32, (detailed, slots)),
            (np.int32, (detailed, 2)),
        )
        rooms = aligned_zeros([np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in kinds])
        arrays = [room.view(dtype).reshape(shape) for room, (dtype, shape) in zip(rooms, kinds, strict=True)]
        store = (
            *map(pointer, arrays[:4]),
            pointer(ratios),
            slots,
            heads,
            head_dim,
            v_head_dim,
            ARITHMETICS.index(arithmetic),
        )
        residuals = tuple(map(pointer, arrays[4:])) if keeps_residuals else ()
        return Memory._make([*arrays, ffi.new("intattn_cache *", (store, residuals))])

    def resize(self, slots: int) -> None:
        if slots == self.memory.key_steps.shape[1]:
            return
        resized = self._allocate(slots)
        for old, new in zip(self.memory[:-1], resized[:-1], strict=True):
            new[:, : old.shape[1]] = old[:, : new.shape[1]]
        NativeStore.epoch, self.memory = object(), resized

    def write(self, k: Array, v: Array, slots: Array, threads: int) -> None:
        memory, k, v = self.memory, readable(k), readable(v)
        form, sources = write_form(k.dtype, k.strides, v.dtype, v.strides), (pointer(k), pointer(v))
        check(lib.intattn_form_write(self._tier, form, memory.struct, *sources, pointer(slots), len(slots), threads))

    def attend(self, q: Array, layout: Layout, options: Options, threads: int) -> Array:
        memory, q, (spans, pages, page_size) = self.memory, readable(q), layout
        y, form = self._result_and_form(q, 0, options, threads)
        where = ffi.new(SPANS, spans), len(spans), ffi.new(PAGE_TABLE, (pointer(pages), len(pages), page_size))
        check(lib.intattn_form_attend(self._tier, form, memory.struct, pointer(q), pointer(y), *where, extras(options)))
        return y

    def attend_newest(self, q: Array, keys: int, options: Options, threads: int) -> Array:
        memory, q, rest = self.memory, readable(q), extras(options)
        y, form = self._result_and_form(q, 1, options, threads)
        check(lib.intattn_form_attend_newest(self._tier, form, memory.struct, pointer(q), pointer(y), keys, rest))
        return y

    def _result_and_form(self, q: Array, token_axis: int, options: Options, threads: int) -> tuple[Array, Any]:
        dtype, (outer, inner, _) = q.dtype, q.shape
        shape = outer, inner, self.shape.v_head_dim
        form = attend_form(dtype, q.strides, shape, token_axis, options[:4], options.scalar_sites, threads)
        return np.empty(shape, dtype), form

    def copy_pages(self, source: Array, target: Array, page_size: int) -> None:
        memory = self.memory
        slots = memory.key_steps.shape[1]
        for array in (memory.keys, memory.values, memory.key_steps, memory.value_steps, memory.residuals, memory.peaks):
            if array.size:
                pages = array.reshape(len(array), slots // page_size, -1)
                pages[:, target] = pages[:, source]

    def export(self, slots: Array) -> Stored:
        memory, (group, key) = self.memory, np.divmod(slots, 16)
        byte = _QUAD_BYTES[key % 4]
        keys = (memory.keys[:, group, :, :, key] ^ self._flip)[..., _QUAD_BYTES]
        values = memory.values[:, group, :, :, key // 4, :, byte] ^ self._value_flip
        return Stored(_joined(keys), _joined(values), memory.key_steps[:, slots].T, memory.value_steps[:, slots].T)

    def restore(self, slots: Array, stored: Stored) -> None:
        memory, (group, key) = self.memory, np.divmod(slots, 16)
        byte = _QUAD_BYTES[key % 4]
        memory.keys[:, group, :, :, key] = _planes(stored.keys, 4)[..., _QUAD_BYTES] ^ self._flip
        values = _planes(stored.values, 16) ^ self._value_flip
        memory.values[:, group, :, :, key // 4, :, byte] = values
        memory.key_steps[:, slots], memory.value_steps[:, slots] = stored.key_steps.T, stored.value_steps.T


def _joined(planes: Array) -> Array:
    """Codes [tokens, heads, dim] from bytes [tokens, heads, planes, dim / run, run]."""
    signed = planes.view(np.int8).reshape(*planes.shape[:3], planes.shape[3] * planes.shape[4])
    if signed.shape[2] == 1:
        return signed[:, :, 0]
    return (signed * np.array([[1], [1 << 8], [1 << 16]], np.int32)).sum(axis=2, dtype=np.int32)


def _planes(codes: Array, run: int) -> Array:
    parts = [codes] if codes.dtype == np.int8 else [codes, (codes + 0x80) >> 8, (codes + 0x8080) >> 16]
    return np.stack(parts, axis=2).astype(np.uint8).reshape(*codes.shape[:2], len(parts), codes.shape[2] // run, run)

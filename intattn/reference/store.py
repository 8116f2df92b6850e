"""The numba tier's keys and values, and attention over them, one row at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import backend, floats
from ..backend import STEP_BIAS, Array, Layout, Options, Pair, Span, Stored, StoreShape, padded_width
from ..fixed import scale_pair
from . import attention as row
from . import precision
from .base import Row, bit_length, land, power_of_two, scale_mul
from .precision import Choice, Keys
from .rotate import head_block, padded
from .score import dots, q31_scores, wide_dots
from .softmax import LOG2E, cap_in_units, logit_bits, softcap
from .visibility import Sight, sight_of


class Place(NamedTuple):
    """One row of a call."""

    span: Span
    query: int
    head: int
    kv_head: int
    slots: Array  # of all the sequence's keys

    @property
    def token(self) -> int:
        return self.span.first_query + self.query


def places(layout: Layout, heads: int, kv_heads: int) -> Iterator[Place]:
    for span in map(Span._make, layout.spans):
        page, within = np.divmod(np.arange(span.keys), layout.page_size)
        slots = layout.pages[span.first_page + page] * layout.page_size + within
        for query, head in np.ndindex(span.queries, heads):
            yield Place(span, query, head, head // (heads // kv_heads), slots)


def read_heads(x: Array) -> tuple[Array, Array, Array]:
    """Floats as codes and exponents, and which vectors are usable (the others read as zeros)."""
    codes, exponents, finite = floats.to_codes(x)
    usable = finite & (exponents + 30 <= backend.INPUT_EXPONENT_LIMIT)
    return np.multiply(codes, usable[..., None], dtype=np.int64, order="C"), exponents, usable


def _unpack(steps: Array) -> tuple[Array, Array]:
    return steps.astype(np.int64) & 0xFFFF, (steps.astype(np.int64) >> 16 & 0x3FF) - STEP_BIAS


def _rotation_gain(width: int) -> int:
    """The doublings by which rotating both sides raises a dot product."""
    return bit_length(head_block(width)) - 1


def _scaled(q: Array, scale: Pair, score_scale: float) -> Row:
    """The query takes on the score scale and log2(e), so that a dot product needs only the two steps."""
    mantissa, exponent = scale_pair(score_scale)
    if mantissa:
        scale = scale_mul(scale, scale_mul((abs(mantissa), exponent), LOG2E))
    return q * np.sign(mantissa), scale


def _capped(logits: Array, cap: float, wide: bool) -> Array:
    return softcap(logits, cap_in_units(scale_mul(scale_pair(cap), LOG2E), logit_bits(wide))) if cap else logits


def _softmax_terms(raw: Array, sight: Sight, head: int, options: Options, wide: bool) -> tuple[Array, Pair]:
    """The gaps and the denominator, from the raw logits of the keys in sight."""
    logits = row.biased(_capped(raw, options.softcap, wide), sight.biases, wide)
    best = int(logits.max())
    if abs(best) >= 1 << (35 + logit_bits(wide)):
        raise ValueError(backend.SCORE_OUT_OF_RANGE)
    sink_gaps = []
    if options.sinks is not None and options.sinks[head] != -np.inf:
        sink = int(floats.to_q24(options.sinks)[head]) - sight.largest
        sink_gaps.append(best - row.nats_to_logit(sink, wide))
    gaps = row.gaps_of(logits, wide)
    return gaps, row.denominator(gaps, np.array(sink_gaps, np.int64), wide)


class ReferenceStore:
    def __init__(self, shape: StoreShape) -> None:
        self.shape = shape
        dtype = np.int32 if shape.wide else np.int8
        self._data = Stored(
            np.zeros((0, shape.kv_heads, padded_width(shape.head_dim, 16)), dtype),
            np.zeros((0, shape.kv_heads, padded_width(shape.v_head_dim, 16)), dtype),
            np.zeros((0, shape.kv_heads), np.int32),
            np.zeros((0, shape.kv_heads), np.int32),
        )

    def grow(self, slots: int) -> None:
        self._data = Stored(*(np.pad(a, [(0, max(slots - len(a), 0))] + [(0, 0)] * (a.ndim - 1)) for a in self._data))

    def export(self, slots: Array) -> Stored:
        return Stored(*(array[slots] for array in self._data))

    def restore(self, slots: Array, stored: Stored) -> None:
        for array, source in zip(self._data, stored, strict=True):
            array[slots] = source

    def put(self, slot: int, head: int, key: tuple[Array, Pair | None], value: Row) -> None:
        """A key with no scale is int8 already, and its step is 1."""
        data, wide = self._data, self.shape.wide
        codes, mantissa, exponent = (
            (padded(key[0], 16), 8, -3)
            if key[1] is None
            else row.quantise_head(*key, row.KEY_BITS, wide, self.shape.ratios is None)
        )
        data.keys[slot, head], data.key_steps[slot, head] = codes, exponent + STEP_BIAS << 16 | mantissa
        codes, mantissa, exponent = row.quantise_head(*value, row.VALUE_BITS, wide, True)
        data.values[slot, head], data.value_steps[slot, head] = codes, exponent + STEP_BIAS << 16 | mantissa

    def write(self, k: Array, v: Array, slots: Array, threads: int) -> None:
        coded = k.dtype == np.int8
        keys, key_exponents, good_keys = read_heads(k.astype(np.float32)) if coded else read_heads(k)
        values, value_exponents, good_values = read_heads(v)
        for at in np.ndindex(k.shape[:2]):
            slot, head = int(slots[at[0]]), at[1]
            if slot >= 0:
                key = (k[at].astype(np.int64), None) if coded else (keys[at], power_of_two(key_exponents[at]))
                self.put(slot, head, key, (values[at], power_of_two(value_exponents[at])))
                self._data.key_steps[slot, head] |= (
                    backend.BAD_KEY * ~good_keys[at] | backend.BAD_VALUE * ~good_values[at]
                )

    def attend(self, q: Array, layout: Layout, options: Options, threads: int) -> Array:
        y = np.zeros((*q.shape[:2], self.shape.v_head_dim), q.dtype)
        self.attend_floats(q[None].swapaxes(1, 2), y[None].swapaxes(1, 2), layout, options)
        return y

    def attend_newest(self, q: Array, keys: int, options: Options, threads: int) -> Array:
        heads, tokens, _ = q.shape
        y = np.zeros((heads, tokens, self.shape.v_head_dim), q.dtype)
        layout = Layout([(0, 0, tokens, keys, keys - tokens, 0)], np.arange(1), max(keys, 1))
        self.attend_floats(q[None], y[None], layout, options)
        return y

    def attend_floats(
        self,
        q: Array,
        y: Array,
        layout: Layout,
        options: Options,
        scores: Array | None = None,
        choice: Choice | None = None,
    ) -> None:
        """Tensors are [batch, heads, tokens, ...]. An int8 store chooses rows, and a wide one serves only those."""
        codes, exponents, usable = read_heads(q)
        if not usable.all():
            raise ValueError(backend.QUERY_NOT_FINITE)
        if options.mask is not None:
            options = options._replace(mask=np.broadcast_to(options.mask, (*q.shape[:3], options.mask.shape[3])))
        for place in places(layout, q.shape[1], self.shape.kv_heads):
            at = (place.span.batch, place.head, place.token)
            if choice and self.shape.wide and not choice.wide_rows[at]:
                continue
            result = self.attend_row(
                (codes[at], power_of_two(exponents[at])),
                place,
                options,
                None if scores is None else scores[at],
                None if self.shape.wide else choice,
            )
            if result is not None:
                out, exponent = land(*result, 30)
                y[at] = floats.from_fixed(out, exponent, y.dtype)
            elif choice:
                choice.wide_rows[at] = True

    def attend_row(
        self,
        q: Row,
        place: Place,
        options: Options,
        scores: Array | None = None,
        choice: Choice | None = None,
    ) -> Row | None:
        """The output row, or None for one that is too noisy for int8."""
        data, wide, kv_head = self._data, self.shape.wide, place.kv_head
        q = _scaled(*q, options.scale)
        query = self._quantise_query(*q)
        sight = sight_of(place.span, place.query, place.head, options)
        slots = place.slots[sight.keys]
        coarsest = int(data.key_steps[slots, kv_head].max(initial=0))
        if coarsest >= backend.BAD_VALUE:
            raise ValueError(backend.KEY_NOT_FINITE if coarsest >= backend.BAD_KEY else backend.VALUE_NOT_FINITE)
        noise = query[1] * (coarsest & 0xFFFF), query[2] + (coarsest >> 16) - STEP_BIAS
        if choice and len(slots) and precision.is_noisy(*noise, len(query[0])):
            return None
        if choice and not choice.careful_differs and self._needs_care(q, query, choice.keys, place, sight, options):
            if choice.careful:
                return None
            choice.careful_differs = True
        if scores is not None and options.scores != "softmax":
            cap = options.softcap if options.scores == "capped" else 0.0
            nats = row.logits_to_nats(_capped(self._logits(query, place.slots, kv_head), cap, wide), wide)
            bad = data.key_steps[place.slots, kv_head] >= backend.BAD_KEY
            scores[: len(nats)] = np.where(bad, backend.NO_SCORE, nats)
        if not len(slots):
            return np.zeros(self.shape.v_head_dim, np.int64), power_of_two(0)

        gaps, total = _softmax_terms(self._logits(query, slots, kv_head), sight, place.head, options, wide)
        if scores is not None and options.scores == "softmax":
            scores[sight.keys] = row.probabilities(gaps, total, wide)
        out, scale = row.mix(gaps, total, data.values[slots, kv_head], *_unpack(data.value_steps[slots, kv_head]), wide)
        return out[: self.shape.v_head_dim], scale

    def _needs_care(
        self, q: Row, query: tuple[Array, int, int], all_keys: Keys, place: Place, sight: Sight, options: Options
    ) -> bool:
        """`careful`'s own rule, on the scaled query before and after it is quantised."""
        at, width = (place.slots[sight.keys], place.kv_head), len(query[0])
        keys, step = Keys(all_keys.codes[at], all_keys.grids[at]), (query[1], query[2] + _rotation_gain(width))
        if not precision.roundings_may_add_up(q, step, keys, *_unpack(self._data.key_steps[at])):
            return False
        if width > 16:
            return True
        # In a head this small ordinary vectors are spikes too, so the harm is measured.
        both = self._logits(query, *at), precision.exact_logits(q, keys)
        terms = (_softmax_terms(logits, sight, place.head, options, False) for logits in both)
        return precision.moves_softmax(*(row.probabilities(gaps, total, False) for gaps, total in terms))

    def _quantise_query(self, q: Array, scale: Pair) -> tuple[Array, int, int]:
        wide, rotated = self.shape.wide, self.shape.ratios is None
        codes, mantissa, exponent = row.quantise_head(q, scale, row.KEY_BITS, wide, rotated)
        if wide:
            exponent += 8  # the unit of `wide_dots`
        elif rotated:
            exponent -= _rotation_gain(len(codes))
        return codes, mantissa, exponent

    def _logits(self, query: tuple[Array, int, int], slots: Array, kv_head: int) -> Array:
        codes, mantissa, exponent = query
        keys, wide = self._data.keys[slots, kv_head], self.shape.wide
        if self.shape.ratios is not None:
            products = q31_scores(codes, keys, padded(self.shape.ratios[kv_head], 16))
        else:
            products = wide_dots(codes, keys) if wide else dots(codes, keys)
        mantissas, exponents = _unpack(self._data.key_steps[slots, kv_head])
        return row.logits_of(products, mantissas * mantissa, exponents + exponent, wide)

"""The numba tier's keys and values, and attention over them, one row at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import backend, floats
from ..backend import STEP_BIAS, Array, Layout, Options, Pair, Span, Stored, StoreShape, padded_width
from ..fixed import scale_pair
from . import attention as row
from . import precision, residuals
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


class Details(NamedTuple):
    """What is kept beside int8 keys, by slot and head, to find the rows that they would get wrong."""

    residuals: Array
    peaks: Array


class Query(NamedTuple):
    """Under the score scale: as it was read, and as codes whose step includes the unit of a dot product."""

    row: Row
    codes: Array
    mantissa: int
    exponent: int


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


def unpack(steps: Array) -> tuple[Array, Array]:
    return steps.astype(np.int64) & 0xFFFF, (steps.astype(np.int64) >> 16 & 0x3FF) - STEP_BIAS


def rotation_gain(width: int) -> int:
    """The doublings by which rotating both sides raises a dot product."""
    return bit_length(head_block(width)) - 1


def scaled(q: Array, scale: Pair, score_scale: float) -> Row:
    """The query takes on the score scale and log2(e), so that a dot product needs only the two steps."""
    mantissa, exponent = scale_pair(score_scale)
    if mantissa:
        scale = scale_mul(scale, scale_mul((abs(mantissa), exponent), LOG2E))
    return q * np.sign(mantissa), scale


def capped(logits: Array, cap: float, wide: bool) -> Array:
    return softcap(logits, cap_in_units(scale_mul(scale_pair(cap), LOG2E), logit_bits(wide))) if cap else logits


def settled(raw: Array, sight: Sight, options: Options, wide: bool) -> Array:
    return row.biased(capped(raw, options.softcap, wide), sight.biases, wide)


def _softmax_terms(raw: Array, sight: Sight, head: int, options: Options, wide: bool) -> tuple[Array, Pair]:
    """The gaps and the denominator, from the raw logits of the keys in sight."""
    logits = settled(raw, sight, options, wide)
    best = int(logits.max())
    if abs(best) >= 1 << (35 + logit_bits(wide)):
        raise ValueError(backend.SCORE_OUT_OF_RANGE)
    sink_gaps = []
    if options.sinks is not None and options.sinks[head] != -np.inf:
        sink = int(floats.to_q24(options.sinks)[head]) - sight.largest
        sink_gaps.append(best - row.nats_to_logit(sink, wide))
    gaps = row.gaps_of(logits, wide)
    return gaps, row.denominator(gaps, np.array(sink_gaps, np.int64), wide)


def _resized(array: Array, slots: int) -> Array:
    return np.pad(array[:slots], [(0, max(slots - len(array), 0))] + [(0, 0)] * (array.ndim - 1))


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
        self._details = Details(self._data.keys.astype(np.int16), self._data.key_steps.copy())

    def resize(self, slots: int) -> None:
        self._data = Stored(*(_resized(array, slots) for array in self._data))
        if self.shape.residuals:
            self._details = Details(*(_resized(array, slots) for array in self._details))

    def copy_pages(self, source: Array, target: Array, page_size: int) -> None:
        for array in (*self._data, *self._details) if self.shape.residuals else self._data:
            pages = array.reshape(-1, page_size, *array.shape[1:])
            pages[target] = pages[source]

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
        if self.shape.residuals:
            self._details.residuals[slot, head] = residuals.key_residuals(*key, codes, mantissa)
            self._details.peaks[slot, head] = precision.flagged_peak(
                *key, (mantissa, exponent), precision.KEY_SPIKE_STEPS
            )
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
        if not read_heads(q)[2].all():
            raise ValueError(backend.QUERY_NOT_FINITE)
        if options.mask is not None:
            options = options._replace(mask=np.broadcast_to(options.mask, (*q.shape[:3], options.mask.shape[3])))
        for place in places(layout, q.shape[1], self.shape.kv_heads):
            at = (place.span.batch, place.head, place.token)
            if choice and self.shape.wide and not choice.wide_rows[at]:
                continue
            result = self.attend_vector(
                q[at],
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

    def attend_vector(
        self, q: Array, place: Place, options: Options, scores: Array | None, choice: Choice | None
    ) -> Row | None:
        """`attend_row` on floats."""
        codes, exponent, _ = read_heads(q)
        return self.attend_row((codes, power_of_two(int(exponent))), place, options, scores, choice)

    def coarsest_step(self, at: tuple[Array, int]) -> int:
        """Among these keys, which a row sees. It is 0 if there are none."""
        coarsest = int(self._data.key_steps[at].max(initial=0))
        if coarsest >= backend.BAD_VALUE:
            raise ValueError(backend.KEY_NOT_FINITE if coarsest >= backend.BAD_KEY else backend.VALUE_NOT_FINITE)
        return coarsest

    def attend_row(
        self,
        q: Row,
        place: Place,
        options: Options,
        scores: Array | None = None,
        choice: Choice | None = None,
    ) -> Row | None:
        """The output row. One that int8 would get wrong is None under a `choice`, and else takes any residuals."""
        data, wide, kv_head = self._data, self.shape.wide, place.kv_head
        query = self._quantise_query(*scaled(*q, options.scale))
        sight = sight_of(place.span, place.query, place.head, options)
        slots = place.slots[sight.keys]
        coarsest = self.coarsest_step((slots, kv_head))
        chooses = choice is not None or self.shape.residuals
        fine = (
            chooses
            and coarsest > 0
            and self._leaves_int8(query, place, sight, options, choice.floats if choice else None)
        )
        if fine and choice:
            return None
        if scores is not None and options.scores != "softmax":
            cap = options.softcap if options.scores == "capped" else 0.0
            nats = row.logits_to_nats(capped(self._logits(query, place.slots, kv_head), cap, wide), wide)
            bad = data.key_steps[place.slots, kv_head] >= backend.BAD_KEY
            scores[: len(nats)] = np.where(bad, backend.NO_SCORE, nats)
        if not len(slots):
            return np.zeros(self.shape.v_head_dim, np.int64), power_of_two(0)

        gaps, total = _softmax_terms(
            (self._fine_logits if fine else self._logits)(query, slots, kv_head), sight, place.head, options, wide
        )
        if scores is not None and options.scores == "softmax":
            scores[sight.keys] = row.probabilities(gaps, total, wide)
        out, scale = row.mix(gaps, total, data.values[slots, kv_head], *unpack(data.value_steps[slots, kv_head]), wide)
        return out[: self.shape.v_head_dim], scale

    def _leaves_int8(self, query: Query, place: Place, sight: Sight, options: Options, exact: Keys | None) -> bool:
        """For a row that sees some keys. With those as they came, `exact`, the rule is `careful`'s."""
        at, width = (place.slots[sight.keys], place.kv_head), len(query.codes)
        mantissa, exponent = map(int, unpack(self._data.key_steps[at].max()))
        if precision.is_noisy(query.mantissa * mantissa, query.exponent + exponent, width):
            return True
        if not self.shape.residuals:
            return False

        def terms(logits: Array) -> tuple[Array, Pair]:
            return _softmax_terms(logits, sight, place.head, options, False)

        step, rounded = (query.mantissa, query.exponent + rotation_gain(width)), self._logits(query, *at)
        peak, key_peaks = precision.query_peak(query.row, step), self._details.peaks[at]
        spiked = precision.roundings_may_add_up(peak, key_peaks)
        if exact:
            if not spiked or width > 16:  # in a head of one block ordinary vectors are spikes too, so it measures
                return spiked
            unrounded = precision.exact_logits(query.row, Keys(exact.codes[at], exact.grids[at]))
            before, after = (row.probabilities(*terms(logits), False) for logits in (rounded, unrounded))
            return precision.moves_softmax(before, after, 60)
        is_large = abs(settled(rounded, sight, options, False).max()) >= precision.LARGE_LOGIT
        if not (spiked or is_large):
            return False
        corrected = self._stepped(residuals.corrected_dots(*self._fine_operands(query, at)), query, at)
        corrected = np.where(is_large | ((peak | key_peaks) & precision.SPIKE > 0), corrected, rounded)
        return precision.moves_softmax(precision.shares(*terms(rounded)), precision.shares(*terms(corrected)), 61)

    def _quantise_query(self, q: Array, scale: Pair) -> Query:
        wide, rotated = self.shape.wide, self.shape.ratios is None
        codes, mantissa, exponent = row.quantise_head(q, scale, row.KEY_BITS, wide, rotated)
        if wide:
            exponent += 8  # the unit of `wide_dots`
        elif rotated:
            exponent -= rotation_gain(len(codes))
        return Query((q, scale), codes, mantissa, exponent)

    def _logits(self, query: Query, slots: Array, kv_head: int) -> Array:
        keys = self._data.keys[slots, kv_head]
        if self.shape.ratios is not None:
            products = q31_scores(query.codes, keys, padded(self.shape.ratios[kv_head], 16))
        else:
            products = wide_dots(query.codes, keys) if self.shape.wide else dots(query.codes, keys)
        return self._stepped(products, query, (slots, kv_head))

    def _fine_logits(self, query: Query, slots: Array, kv_head: int) -> Array:
        at = slots, kv_head
        products = residuals.fine_dots(*self._fine_operands(query, at), residuals.RESIDUAL_BITS)
        return self._stepped(products, query, at, residuals.fine_bits(residuals.RESIDUAL_BITS))

    def _fine_operands(self, query: Query, at: tuple[Array, int]) -> tuple[Array, Array, Array]:
        return residuals.fine_query(*query.row, query.mantissa), self._data.keys[at], self._details.residuals[at]

    def _stepped(self, products: Array, query: Query, at: tuple[Array, int], extra_bits: int = 0) -> Array:
        """Logits, from dot products with `extra_bits` after the point."""
        mantissas, exponents = unpack(self._data.key_steps[at])
        return row.logits_of(
            products, mantissas * query.mantissa, exponents + query.exponent - extra_bits, self.shape.wide
        )

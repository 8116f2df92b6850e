"""The numba tier's store at the `fast` precision, and which of its rows are scored finely."""

from typing import Literal, NamedTuple

import numpy as np

from .. import backend, floats
from ..backend import BAND, EXPONENT_LIMIT, STEP_BIAS, Array, Options, Pair, StoreShape
from . import attention as row
from . import fast, precision, residuals
from .base import Row, peak_of, power_of_two
from .precision import Choice
from .rotate import flip, padded
from .store import Place, ReferenceStore, capped, read_heads, rotation_gain, scaled, settled, unpack
from .visibility import Sight, sight_of

REACH = 64 << fast.LOGIT_BITS  # with its best logit within this, a row loses nothing where others saturate
Doubt = Literal["row", "spikes"] | None  # the logits to find finely: all, or those up to the last spike among the keys


class Head(NamedTuple):
    """One vector: as 32-bit codes; and in 12 bits, with the rotation's signs, and the doublings between their units."""

    row: Row
    landed: Array
    doublings: int


class Quantised(NamedTuple):
    codes: Array
    step: Pair
    peak: int  # as `precision.flagged_peak` packs it


def _from_codes(x: Row) -> Head:
    halves, doublings = fast.land_codes(padded(x[0], 16))
    return Head(x, fast.mul_round(halves, flip(np.full(len(halves), 4095), 0)), doublings)


def _from_floats(x: Array) -> Head:
    codes, grid, usable = read_heads(x)
    landed = floats.truncated(x, int(grid) + 30 - fast.LANDED_BITS) * usable
    return Head((codes, power_of_two(int(grid))), flip(padded(landed, 16), 0), 30 - fast.LANDED_BITS)


def _quantise(x: Head, is_value: bool = False, spike_steps: int = precision.KEY_SPIKE_STEPS) -> Quantised:
    unit = x.row[1][0], x.row[1][1] + x.doublings
    codes, *step = fast.quantise(x.landed, unit, is_value)
    mantissa, exponent = map(int, step)
    short_unit = unit[0] >> 15, unit[1] + 15
    peak = 0 if is_value else precision.flagged_peak(x.landed, short_unit, (mantissa, exponent), spike_steps)
    return Quantised(codes, (mantissa, exponent), peak)


class FastStore(ReferenceStore):
    def put(self, slot: int, head: int, key: tuple[Array, Pair | None], value: Row) -> None:
        assert key[1] is not None
        self._put_heads(slot, head, _from_codes((key[0], key[1])), _from_codes(value))

    def write(self, k: Array, v: Array, slots: Array, threads: int) -> None:
        flags = backend.BAD_KEY * ~read_heads(k)[2] | backend.BAD_VALUE * ~read_heads(v)[2]
        for at in np.ndindex(k.shape[:2]):
            slot, head = int(slots[at[0]]), at[1]
            if slot >= 0:
                self._put_heads(slot, head, _from_floats(k[at]), _from_floats(v[at]))
                self._data.key_steps[slot, head] |= flags[at]

    def _put_heads(self, slot: int, head: int, k: Head, v: Head) -> None:
        data, at, key, value = self._data, (slot, head), _quantise(k), _quantise(v, is_value=True)
        data.keys[at], data.key_steps[at] = key.codes, key.step[1] + STEP_BIAS << 16 | key.step[0]
        data.values[at], data.value_steps[at] = value.codes, value.step[0]
        if self.shape.residuals:
            vanished = key.step == (1, -EXPONENT_LIMIT)
            fine = 0 if vanished else fast.in_steps(*k.row, key.step, fast.RESIDUAL_BITS)
            self._details.residuals[at], self._details.peaks[at] = fine - (key.codes << fast.RESIDUAL_BITS), key.peak

    def attend_row(
        self, q: Row, place: Place, options: Options, scores: Array | None = None, choice: Choice | None = None
    ) -> Row:
        return self._attend(_from_codes(q), place, options, None)

    def attend_vector(
        self, q: Array, place: Place, options: Options, scores: Array | None, choice: Choice | None
    ) -> Row:
        return self._attend(_from_floats(q), place, options, choice)

    def _attend(self, q: Head, place: Place, options: Options, choice: Choice | None) -> Row:
        data, codes, sign = self._data, q.row[0], int(np.sign(options.scale))
        q = Head(scaled(codes, q.row[1], options.scale), q.landed * sign, q.doublings)
        query = _quantise(q, spike_steps=precision.QUERY_SPIKE_STEPS)
        sight = sight_of(place.span, place.query, place.head, options)
        at = place.slots[sight.keys], place.kv_head
        if not self.coarsest_step(at):
            return np.zeros(self.shape.v_head_dim, np.int64), power_of_two(0)

        sinks = np.zeros(0, np.int64)
        if options.sinks is not None and options.sinks[place.head] != -np.inf:
            sinks = np.array([row.nats_to_logit(int(floats.to_q24(options.sinks)[place.head]) - sight.largest, False)])
        logits = self._quick_logits(query, at, sight, options)
        doubt = "row" if logits is None else self._doubt(q, query, at, logits)
        if logits is None or doubt == "row":
            logits = settled(self._finely(q, query, at), sight, options, False)
            best = int(logits.max())
            if abs(best) >= 1 << 47:
                raise ValueError(backend.SCORE_OUT_OF_RANGE)
            logits, sinks = fast.shortened(logits - best), sinks - best
        elif doubt == "spikes":
            bands = sight.keys // BAND
            doubted = bands <= bands[self._details.peaks[at] >= precision.SPIKE].max()
            logits[doubted] = fast.shortened(settled(self._finely(q, query, at), sight, options, False))[doubted]
        if doubt and choice:
            choice.wide_rows[place.span.batch, place.head, place.token] = True
        out, exponent = fast.mix(logits, sight.keys, data.values[at], data.value_steps[at].astype(np.int64), sinks)
        return out[: self.shape.v_head_dim], power_of_two(exponent)

    def _steps(self, query: Quantised, at: tuple[Array, int]) -> tuple[Array, Array]:
        """What a dot product with each key counts."""
        mantissas, exponents = unpack(self._data.key_steps[at])
        return mantissas * query.step[0], exponents + query.step[1] - rotation_gain(len(query.codes))

    def _quick_logits(self, query: Quantised, at: tuple[Array, int], sight: Sight, options: Options) -> Array | None:
        """None if 16 bits cannot hold them."""
        mantissas, exponents = self._steps(query, at)
        if exponents.max() > -14:
            return None
        raw = fast.logits_of(self._data.keys[at] @ query.codes, mantissas, exponents)
        logits = fast.shortened(capped(raw << 6, options.softcap, False))
        if sight.entries is not None:
            logits = fast.biased(logits, _bias_gaps(sight.entries))
        return logits if max(abs(raw.max()), abs(logits.max())) < REACH else None

    def _doubt(self, q: Head, query: Quantised, at: tuple[Array, int], logits: Array) -> Doubt:
        """Of the rows that the default leaves int8 for, or measures."""
        if not self.shape.residuals:
            return None
        mantissa, exponent = map(int, unpack(self._data.key_steps[at].max()))
        width = len(query.codes)
        step = query.step[0] * mantissa, query.step[1] - rotation_gain(width) + exponent
        if precision.is_noisy(*step, width) or abs(logits.max()) << 6 >= precision.LARGE_LOGIT:
            return "row"
        stands_alone = (np.abs(q.landed) > peak_of(q.landed) >> 2).sum() == 1
        peak = int(query.peak | precision.SPIKE * stands_alone)
        if not precision.roundings_may_add_up(peak, self._details.peaks[at]):
            return None
        return "row" if peak & precision.SPIKE else "spikes"

    def _finely(self, q: Head, query: Quantised, at: tuple[Array, int]) -> Array:
        """Logits in int8's format."""
        keys, (mantissas, exponents) = self._data.keys[at], self._steps(query, at)
        dropped = self._details.residuals[at] if self.shape.residuals else np.zeros_like(keys)
        fine = fast.in_steps(*q.row, query.step, residuals.QUERY_BITS)
        dots = residuals.fine_dots(fine, keys, dropped, fast.RESIDUAL_BITS)
        return row.logits_of(dots, mantissas, exponents - residuals.fine_bits(fast.RESIDUAL_BITS), False)


def _bias_gaps(entries: Array) -> Array:
    """In Q7 nats, below the largest."""
    nats = floats.truncated(entries, -7)
    return np.asarray(nats.max() - nats)


def new_store(shape: StoreShape) -> ReferenceStore:
    return FastStore(shape) if shape.arithmetic == "fast" else ReferenceStore(shape)

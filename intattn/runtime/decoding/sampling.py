"""Choosing a token from logits, and its log-probability, in integers. docs/generation.md specifies both."""

import math
import struct
from fractions import Fraction

import numpy as np
from blake3 import blake3

from ...backend import Array, Backend, DrawRule
from ...fixed import LN2_Q31, rnd, scale_pair
from ..engine.engine import LOGIT_SCALE
from ..tables.limits import MAX_LOGIT
from .guide import MaskSource
from .settings import Settings

_ONE = 1 << 16  # of the repetition penalty
_NATS = scale_pair(LOGIT_SCALE)
_COLDEST = Fraction(64)  # nats for one unit of a logit: only the best tokens have any weight left


def draw(seed: int, position: int) -> int:
    """64 random bits for the token at a position, whatever was drawn before it."""
    return int.from_bytes(blake3(b"intattn draw" + struct.pack("<QQ", seed, position)).digest(8), "little")


def log_probability(backend: Backend, logits: Array, token: int) -> float:
    """In nats: a multiple of LOGIT_SCALE, which the float holds exactly."""
    return log_probabilities(backend, logits, [token])[0]


def log_probabilities(backend: Backend, logits: Array, tokens: list[int]) -> list[float]:
    total = backend.token_weights(logits, _NATS)[1]
    log2 = total.bit_length() - 31
    mantissa = total >> log2  # Q30 in [1, 2): each squaring gives one more bit of the logarithm
    for _ in range(24):
        mantissa = mantissa * mantissa >> 30
        bit = mantissa >> 31
        log2, mantissa = 2 * log2 + bit, mantissa >> bit
    log_total = int(logits.max()) + ((log2 * LN2_Q31 + (1 << 38)) >> 39)
    return [math.ldexp(int(logits[token]) - log_total, -16) for token in tokens]


def likeliest(logits: Array, count: int) -> list[int]:
    """That many tokens, by falling logit and then by rising id."""
    count = min(count, len(logits))
    ids = _largest(logits, count, np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids].astype(np.int64), kind="stable")].tolist()


def _in_logit_units(nats: float) -> int:
    return rnd(Fraction(nats) / LOGIT_SCALE)


def _draw_rule(settings: Settings) -> DrawRule:
    scale = scale_pair(min(LOGIT_SCALE / Fraction(settings.temperature), _COLDEST))
    return DrawRule(
        scale, settings.top_k, *(rnd(Fraction(share) * 2**30) for share in (settings.top_p, settings.min_p))
    )


class Sampler:
    def __init__(
        self, backend: Backend, settings: Settings, prompt: list[int], masks: MaskSource | None = None
    ) -> None:
        self._backend, self._settings, self._masks = backend, settings, masks
        self._presence, self._frequency = map(_in_logit_units, (settings.presence_penalty, settings.frequency_penalty))
        self._offsets = {token: _in_logit_units(bias) for token, bias in settings.logit_bias}
        self._said: set[int] = set()  # in the reply
        self._position = len(prompt)
        self._penalty = rnd(Fraction(settings.repetition_penalty) * _ONE)
        self._seen = np.unique(prompt) if self._penalty != _ONE else None
        self._rule = _draw_rule(settings) if settings.temperature else None

    def next_token(self, logits: Array) -> int:
        """Chooses the next token, and counts it as part of the sequence."""
        logits = self._adjusted(logits, [])
        if self._masks is None:
            token = self._choose(logits, self._position)
        else:
            token = self._choose_allowed(logits, self._masks.next_mask())
            self._masks.consume(token)
        self._position += 1
        self._count(token, self._offsets, self._said)
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def token_after(self, others: list[int], logits: Array) -> int:
        """What it would choose if those tokens came first, and there were no mask."""
        return self._choose(self._adjusted(logits, others), self._position + len(others))

    def _count(self, token: int, offsets: dict[int, int], said: set[int]) -> None:
        if self._presence or self._frequency:
            offsets[token] = offsets.get(token, 0) - self._frequency - (0 if token in said else self._presence)
            said.add(token)

    def _adjusted(self, logits: Array, others: list[int]) -> Array:
        if self._seen is not None:
            logits = self._penalised(logits, np.append(self._seen, others) if others else self._seen)
        offsets = self._offsets
        if others:
            offsets, said = dict(offsets), set(self._said)
            for token in others:
                self._count(token, offsets, said)
        if offsets:
            ids, added = (np.fromiter(values, np.int64, len(offsets)) for values in (offsets, offsets.values()))
            logits = logits.copy()
            logits[ids] = (logits[ids] + added).clip(-MAX_LOGIT, MAX_LOGIT)
        return logits

    def _choose_allowed(self, logits: Array, mask: bytes) -> int:
        if self._rule is None:
            best = int(logits.argmax())
            if mask[best >> 3] >> (best & 7) & 1:
                return best
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little").view(np.bool_)
        ids = np.flatnonzero(allowed)
        return int(ids[self._choose(logits.take(ids), self._position)])

    def _penalised(self, logits: Array, seen: Array) -> Array:
        z, penalty = logits[seen].astype(np.int64), self._penalty
        z = np.where(z > 0, (2 * _ONE * z + penalty) // (2 * penalty), -((_ONE // 2 - z * penalty) // _ONE))
        logits = logits.copy()
        logits[seen] = z.clip(-MAX_LOGIT, MAX_LOGIT)
        return logits

    def _choose(self, logits: Array, position: int) -> int:
        if self._rule is None:
            return int(logits.argmax())
        return self._backend.choose(logits, self._rule, draw(self._settings.seed, position))


def _largest(values: Array, count: int, least: int) -> Array:
    """The rising indices of the `count` largest values, of which `least` is the last. Lower indices win ties."""
    indices = np.flatnonzero(values >= least)
    surplus = len(indices) - count
    return np.delete(indices, np.flatnonzero(values[indices] == least)[-surplus:]) if surplus else indices

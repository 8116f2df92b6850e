"""Guesses at a request's next tokens: from its own text, and from a smaller model. No guess decides a result."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from ...backend import Array
from ..engine.past import Keeping, Past, Tokens, as_tokens
from ..engine.prefixes import CacheOwner, turn_mark
from ..engine.runner import Addition, Runner
from .sampling import Sampler, log_probability

# How often a guess is right, until the request has shown better: by the tokens matched, longest first.
_BY_MATCH = {8: 0.85, 4: 0.6, 2: 0.3, 1: 0.12}
# And by the draft model's own probability for it, between these bounds.
_LOG_BOUNDS = [math.log(bound) for bound in (0.2, 0.4, 0.6, 0.8, 0.95)]
_BY_CONFIDENCE = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_OF_THE_MODEL = 0.65
_MEMORY = 16  # outcomes
_IMPOSSIBLE = -(1 << 30)


class Chance:
    """The share of some kind of guess that has lately been right."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior

    def observe(self, was_right: bool) -> None:
        self.value += (was_right - self.value) / _MEMORY

    def relax(self) -> None:
        """A kind that is no longer tried drifts back, so that one day it is tried again."""
        self.value += (self._prior - self.value) / _MEMORY**2


class Guess(NamedTuple):
    token: int
    chance: Chance


class Lookup:
    """Guesses what followed the same tokens last time. Every token of the reply tests that, drafted or not."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._prompt_length = tokens, len(tokens)
        self._followers: dict[bytes, int] = {}
        self._indexed = 1
        self._chances = {length: Chance(prior) for length, prior in _BY_MATCH.items()}

    def guess(self, drafts: list[int]) -> Guess | None:
        """For the token after the text and these drafts."""
        self._catch_up()
        tail = (self._tokens[-max(_BY_MATCH) :] + as_tokens(drafts)).tobytes()
        for length, chance in self._chances.items():
            if (token := self._followers.get(tail[-length * self._tokens.itemsize :])) is not None:
                return Guess(token, chance)
        return None

    def _catch_up(self) -> None:
        tokens, followers = self._tokens, self._followers
        for end in range(self._indexed, len(tokens)):
            token, is_tested = tokens[end], end < self._prompt_length
            for length, chance in self._chances.items():
                if length <= end:
                    key = tokens[end - length : end].tobytes()
                    if not is_tested and key in followers:
                        chance.observe(followers[key] == token)
                        is_tested = True
                    followers[key] = token
        self._indexed = len(tokens)


class Follower:
    """A draft model's caches for one request, and how well it has guessed there."""

    def __init__(self, runner: Runner, tokens: Tokens, sampler: Sampler, vocab: int, cache: CacheOwner | None) -> None:
        self._runner, self._tokens, self._sampler, self._vocab = runner, tokens, sampler, vocab
        self._cache = cache
        self._keeping = Keeping(1, (turn_mark(len(tokens)),)) if cache else Keeping()
        self._past: Past | None = None
        self._certain = 0  # of the past's tokens: the others may have been drafts
        self.chance = Chance(_OF_THE_MODEL)
        # Where the text so far suggests the same token, it is likelier.
        self._chances = [(Chance(prior), Chance((1 + prior) / 2)) for prior in _BY_CONFIDENCE]
        self._untested: list[tuple[int, Guess]] = []  # with their positions

    def has_room(self, drafts: list[int]) -> bool:
        return len(self._tokens) + len(drafts) <= min(self._runner.context, self._runner.most_tokens)

    def review(self) -> None:
        """Learns from its last guesses, up to the first that was wrong."""
        untested, self._untested = self._untested, []
        if not untested:
            self.chance.relax()
        for position, guess in untested:
            if position < len(self._tokens):  # the text stops at the first wrong draft
                for chance in (guess.chance, self.chance):
                    chance.observe(self._tokens[position] == guess.token)

    def missing(self, drafts: list[int], room: int) -> Addition:
        """Up to `room` tokens to feed, to reach the end of the drafts. Any more are fed first."""
        past, self._past = self._past, None  # after an interrupt, it starts afresh
        if past is None:
            past = self._recalled()
            self._certain = past.length
        wanted = self._readable(self._tokens[self._certain :] + as_tokens(drafts))
        kept, held = 0, past.log[self._certain : past.length]
        while kept < min(len(held), len(wanted) - 1) and held[kept] == wanted[kept]:
            kept += 1
        past = past.rewound(self._certain + kept)
        wanted = self._readable(
            self._tokens[past.length :] + as_tokens(drafts[max(past.length - len(self._tokens), 0) :])
        )
        keeping = self._keeping._replace(guesses_from=len(self._tokens) - 1)
        return Addition(self._runner.after(past, wanted[:-room], keeping), wanted[-room:], keeping)

    def guess(self, past: Past, logits: Array, drafts: list[int], looked_up: Guess | None) -> Guess:
        """Takes in the pass over what was missing. The request's own draw serves here too, so the two often agree."""
        self._past, self._certain = past, len(self._tokens) - 1  # so that there is always one to feed
        if len(logits) != self._vocab:  # one tokenizer, but other padding
            logits = np.concatenate([logits, np.full(self._vocab, _IMPOSSIBLE, np.int32)])[: self._vocab]
        token = self._sampler.token_after(drafts, logits)
        confidence = bisect.bisect(_LOG_BOUNDS, log_probability(self._runner.backend, logits, token))
        guess = Guess(token, self._chances[confidence][looked_up is not None and looked_up.token == token])
        self._untested.append((len(self._tokens) + len(drafts), guess))
        return guess

    def remember(self) -> None:
        """So that a conversation's next turn need not be read from its start."""
        if self._cache and self._past is not None:
            with self._runner.lock:
                self._runner.pages.remember(self._cache, self._past.cut(self._certain))

    def _recalled(self) -> Past:
        with self._runner.lock:
            known = self._readable(self._tokens[:-1])
            return self._runner.pages.recall(self._cache, known)[0] if self._cache else Past()

    def _readable(self, tokens: Tokens) -> Tokens:
        last = self._runner.config.vocab - 1
        return tokens if last >= self._vocab - 1 else as_tokens(min(token, last) for token in tokens)

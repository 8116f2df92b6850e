"""How many drafts a pass should check, from what passes have cost and how often guesses have been right.

This uses clocks and floats, and may: a draft is kept only where the sampler picks it, so nothing here decides a result.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ..engine.runner import Pass, Runner
from .drafting import Follower, Guess, Lookup

MAX_DRAFTS = 15  # of one request in one pass
_FORGETTING = 0.97  # for each pass
_PRIOR_WEIGHT = 3.0  # against the passes' spread of drafts: their number times its variance
_SPARE_ROWS = 6  # until it is measured, reading the weights is taken to cost as much as this many rows
_DOUBT = 0.08  # about the error of a chance: one that only just pays has mostly been lucky
_OUTLIER = 2.0  # a pass counts as at most this many times its prediction, since it may have been held up


class PassCost:
    """Seconds for a pass over some number of requests: a line in its drafts, fitted to recent passes."""

    def __init__(self) -> None:
        self.plain = self.per_draft = 0.0  # 0 until a pass has been seen
        self._sums: tuple[float, ...] = (0.0,) * 5

    def observe(self, requests: int, drafts: int, seconds: float) -> None:
        if self.plain:
            seconds = min(seconds, _OUTLIER * (self.plain + drafts * self.per_draft))
        terms = 1, drafts, seconds, drafts * drafts, drafts * seconds
        self._sums = sums = tuple(_FORGETTING * old + new for old, new in zip(self._sums, terms, strict=True))
        count, x, y, xx, xy = sums
        prior = y / (count * (requests + _SPARE_ROWS) + x)
        slope = (xy - x * y / count + _PRIOR_WEIGHT * prior) / (xx - x * x / count + _PRIOR_WEIGHT)
        self.per_draft = min(max(slope, prior / 8), y / (count * requests + x))  # no row costs more than its share
        self.plain = (y - self.per_draft * x) / count


@dataclass
class Drafting:
    """One request's drafts for the next pass."""

    lookup: Lookup | None  # None if it does not speculate
    follower: Follower | None
    lead: float  # the tokens that it expects to have in hand after the pass
    room: int  # for drafts, before the request must end
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that they are all right

    def lead_with(self, chance: float) -> float:
        return self.lead + self.chance * chance

    def hoped_lead(self, guess: Guess | None) -> float:
        return self.lead_with(guess.chance.value - _DOUBT) if guess else self.lead

    def add(self, guess: Guess) -> None:
        self.tokens.append(guess.token)
        self.chance *= guess.chance.value
        self.lead += self.chance


class Speculator:
    """For one model. A batch's requests give a token each at every step, so only the one furthest behind counts."""

    def __init__(self, runner: Runner, draft: Runner | None) -> None:
        self.draft = draft
        self._draft_share = draft.engine.weight_bytes / runner.engine.weight_bytes if draft else 0.0
        self._costs: dict[int, PassCost] = defaultdict(PassCost)  # by the number of requests
        self._draft_costs: dict[int, PassCost] = defaultdict(PassCost)

    def observe(self, requests: int, drafts: int, seconds: float) -> None:
        self._costs[requests].observe(requests, drafts, seconds)

    def fill(self, requests: list[Drafting]) -> None:
        """Adds drafts in rounds, for as long as a round raises the tokens expected for each second."""
        cost = self._costs[len(requests)]
        seconds = cost.plain
        for request in requests:
            if request.follower:
                request.follower.review()
        for _ in range(MAX_DRAFTS if seconds else 0):
            unfinished = [request for request in requests if len(request.tokens) < request.room]
            lead = min((request.lead for request in unfinished), default=0)
            behind = [request for request in unfinished if request.lead < lead + 1]
            if not behind:
                return
            checking = len(behind) * cost.per_draft
            drafting = self._draft_costs[len(behind)].plain or self._draft_share * cost.plain
            by_model = _lead_by_model(behind) if self.draft else 0.0
            model_pays = by_model > lead * (1 + (checking + drafting) / seconds)
            guesses = _look_up(behind, 0 if model_pays else lead * (1 + checking / seconds))
            if guesses is None:
                return
            if model_pays and by_model > min(map(Drafting.hoped_lead, behind, guesses)):
                guesses, seconds = self._ask_model(behind, guesses), seconds + drafting
            if min(map(Drafting.hoped_lead, behind, guesses)) <= lead * (1 + checking / seconds):
                return
            seconds += checking
            for request, guess in zip(behind, guesses, strict=True):
                if guess:
                    request.add(guess)

    def _ask_model(self, requests: list[Drafting], looked_up: list[Guess | None]) -> list[Guess | None]:
        followers = [request.follower for request in requests if request.follower]
        assert self.draft is not None
        room = min(self.draft.chunk_tokens // len(requests), MAX_DRAFTS + 1)
        additions = [follower.missing(r.tokens, room) for follower, r in zip(followers, requests, strict=True)]
        start = time.perf_counter()
        current = Pass(self.draft, additions, ends_only=True)
        current.run()
        rows = zip(followers, current.pasts, current.logits([end - 1 for end in current.ends]), strict=True)
        guesses: list[Guess | None] = [
            follower.guess(past, logits, request.tokens, known)
            for (follower, past, logits), request, known in zip(rows, requests, looked_up, strict=True)
        ]
        extra = current.rows - len(requests)
        self._draft_costs[len(requests)].observe(len(requests), extra, time.perf_counter() - start)
        return guesses


def _look_up(requests: list[Drafting], least_lead: float) -> list[Guess | None] | None:
    """None as soon as one request cannot hope for more than that, which spares a batch most look-ups."""
    guesses = []
    for request in requests:
        if request.lookup is None:
            return None
        guesses.append(request.lookup.guess(request.tokens))
        if request.hoped_lead(guesses[-1]) <= least_lead:
            return None
    return guesses


def _lead_by_model(requests: list[Drafting]) -> float:
    return min(
        r.lead_with(r.follower.chance.value) if r.follower and r.follower.has_room(r.tokens) else -math.inf
        for r in requests
    )

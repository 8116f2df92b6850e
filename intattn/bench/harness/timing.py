"""Times contestants in turns, until their medians settle or the time is up."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

MIN_ROUNDS = 2
SETTLING_ROUNDS = 5
SETTLED_WITHIN = 0.02  # the median's standard error, as a share of the median
HOPELESS = 1.25  # a contestant whose best sample is this far behind a team mate's median stops early
SHORTEST_SAMPLE = 0.02  # seconds: a quick call is repeated, so that waking its threads counts for little
LONG_CALL = 0.25  # seconds: past this, a first call is no colder than any other and counts as a sample
# Longer than a scheduler tick, which is when other threads' time is booked.
_IDLE_WINDOW = 0.02 if sys.platform == "win32" else 0.012


def wait_until_idle() -> None:
    """Thread pools spin after a call, and would take a core from the next contestant. Waits a second at most."""
    for _ in range(round(1 / _IDLE_WINDOW)):
        used = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - used < _IDLE_WINDOW / 4:
            return


@dataclass(frozen=True)
class Contestant:
    name: str
    run: Callable[[], object]
    setting: str = ""  # contestants of one name are its settings, of which the best counts
    work: int = 1  # the tokens or rows of one call
    before: Callable[[], object] | None = None  # untimed, before each call
    after: Callable[[], object] | None = None  # untimed, after each sample
    times_itself: bool = False  # `run` returns its seconds, since only a part of it is the work
    team: str = ""  # of several names, where only the fastest needs a settled time; else its name is its team


class Timing(NamedTuple):
    setting: str
    seconds: float  # the median, for one unit of work
    rounds: int
    settled: bool


@dataclass
class _Lane:
    contestant: Contestant
    repeats: int = 0  # not known before the first call
    turn: float = 0.0  # the seconds that its last sample took, with its hooks
    samples: list[float] = field(default_factory=list)

    def sample(self, clock: Callable[[], float]) -> None:
        if not self.repeats:
            first = self._call(clock)
            if first >= LONG_CALL:
                self.repeats = 1
                return self._record(first)
            self.repeats = math.ceil(SHORTEST_SAMPLE / max(self._call(clock), 1e-6))
        self._record(statistics.fmean(self._call(clock) for _ in range(self.repeats)))

    def _call(self, clock: Callable[[], float]) -> float:
        if self.contestant.before:
            self.contestant.before()
        start = clock()
        result = self.contestant.run()
        return cast(float, result) if self.contestant.times_itself else clock() - start

    def _record(self, seconds: float) -> None:
        self.samples.append(seconds / self.contestant.work)
        if self.contestant.after:
            self.contestant.after()

    def team(self) -> str:
        return self.contestant.team or self.contestant.name

    def timing(self) -> Timing:
        median, count = statistics.median(self.samples), len(self.samples)
        # For normal noise, the median's standard error is 1.86 median deviations over the root of the count.
        error = 1.86 * statistics.median(abs(sample - median) for sample in self.samples) / math.sqrt(count)
        settled = count >= SETTLING_ROUNDS and error <= SETTLED_WITHIN * median
        return Timing(self.contestant.setting, median, count, settled)


def _fastest(lanes: Sequence[_Lane], key: Callable[[_Lane], str]) -> dict[str, Timing]:
    return {
        group: min((lane.timing() for lane in lanes if key(lane) == group), key=lambda timing: timing.seconds)
        for group in dict.fromkeys(map(key, lanes))
    }


def race(
    contestants: Sequence[Contestant], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Timing]:
    """Each name's best setting. After MIN_ROUNDS, no round starts that would end past `seconds`."""
    lanes, start, rounds = [_Lane(contestant) for contestant in contestants], clock(), 0
    racing = lanes
    while True:
        for lane in reversed(racing) if rounds % 2 else racing:  # to and fro, so that a drift favours nobody
            began = clock()
            lane.sample(clock)
            lane.turn = clock() - began
        rounds, leaders, left = rounds + 1, _fastest(lanes, _Lane.team), seconds - (clock() - start)
        if rounds >= MIN_ROUNDS or sum(lane.turn for lane in racing) > left:
            racing = [lane for lane in lanes if min(lane.samples) <= HOPELESS * leaders[lane.team()].seconds]
        out_of_time = rounds >= MIN_ROUNDS and sum(lane.turn for lane in racing) > left
        if out_of_time or all(timing.settled for timing in leaders.values()):
            return _fastest(lanes, lambda lane: lane.contestant.name)

import sys
from itertools import count, cycle, groupby

import pytest

from intattn.bench.harness import timing
from intattn.bench.harness.timing import Contestant, race


class Track:
    """A clock that moves only when a contestant runs."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def spend(self, seconds):
        self.now += seconds

    def entry(self, name, durations, setting="", **options):
        durations = cycle(durations)

        def run():
            self.calls.append(name + setting)
            self.spend(next(durations))

        return Contestant(name, run, setting, **options)

    def race(self, seconds, *contestants):
        return race(contestants, seconds, lambda: self.now)


def test_contestants_take_turns_until_they_settle():
    track = Track()
    result = track.race(1000, track.entry("a", [1], work=4), track.entry("b", [2, 2, 50, 2, 2]))
    assert "".join(track.calls) == "abbaabbaab"
    assert result == {"a": ("", 0.25, 5, True), "b": ("", 2, 5, True)}


@pytest.mark.parametrize(("budget", "rounds"), [(0, 2), (45, 8)])
def test_noise_runs_to_the_budget_and_is_reported(budget, rounds):
    track = Track()
    assert track.race(budget, track.entry("a", [1, 3, 7, 9, 2, 4, 6, 8]))["a"][2:] == (rounds, False)


def test_the_best_setting_counts_and_only_hopeless_ones_stop_early():
    track = Track()
    settings = [track.entry("p", [9], "slow"), track.entry("p", [1.1], "near"), track.entry("p", [1], "best")]
    assert track.race(1000, track.entry("a", [0.5]), *settings)["p"] == ("best", 1, 5, True)
    assert [track.calls.count(name) for name in ("pslow", "pnear")] == [2, 5]


def test_a_hopeless_team_mate_stops_early_but_keeps_its_time():
    track = Track()
    slow, quick = track.entry("slow", [5, 9], team="peers"), track.entry("quick", [1], team="peers")
    result = track.race(1000, track.entry("ours", [20]), slow, quick)
    assert {name: timing[1:3] for name, timing in result.items()} == {"ours": (20, 5), "slow": (7, 2), "quick": (1, 5)}


def test_a_quick_call_is_warmed_up_and_repeated_and_its_hooks_are_not_timed():
    track, hooks = Track(), []

    def hook(name):
        return lambda: (hooks.append(name), track.spend(1))

    entry = track.entry("a", [0.125] + [1 / 128] * 100, before=hook("before"), after=hook("after"))
    assert track.race(1000, entry)["a"] == ("", 1 / 128, 5, True)
    assert [len(list(run)) for _, run in groupby(hooks)] == [2 + 3, 1] + [3, 1] * 4


@pytest.mark.parametrize(("busy_windows", "waits"), [(0, 1), (3, 4), (10**6, 50 if sys.platform == "win32" else 83)])
def test_waiting_ends_when_no_thread_spins_or_after_a_second(monkeypatch, busy_windows, waits):
    track, windows = Track(), count()

    class Time:
        process_time = staticmethod(lambda: track.now)
        sleep = staticmethod(lambda seconds: track.spend(seconds * (next(windows) < busy_windows)))

    monkeypatch.setattr(timing, "time", Time)
    timing.wait_until_idle()
    assert next(windows) == waits


def test_a_contestant_may_time_itself():
    assert Track().race(0, Contestant("a", lambda: 6.0, work=3, times_itself=True))["a"].seconds == 2

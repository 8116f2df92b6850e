import pytest

from intattn import tiers
from intattn.bench.harness.report import Report
from intattn.bench.harness.timing import Timing


def scripted_report(seconds_of, threads=2):
    """A report whose races run each contestant once, and then give it the time `seconds_of(contestant)`."""

    def timer(contestants, budget):
        for contestant in contestants:
            for call in filter(None, (contestant.before, contestant.run)):
                call()
        return {c.name: Timing(c.setting, seconds_of(c), 5, True) for c in contestants}

    return Report("test", tiers.select(None).name, threads, 0, lambda message: None, timer)


needs_library = pytest.mark.skipif(not tiers.select(None).compiled, reason="the benchmark times the C tiers")

"""A run's settings and what it has found, as plain data."""

import platform
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...fixed import ARITHMETIC_VERSION
from .timing import Contestant, Timing, race

OURS = "intattn"
FAST = f"{OURS} fast"
STANDINGS = "A peer's ratio is its time over our default's; ours is our speed over the fastest peer"
Record = dict[str, Any]


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


@dataclass
class Table:
    title: str
    rows: list[Record] = field(default_factory=list)
    bars: dict[str, dict[str, float]] = field(default_factory=dict)  # what a plot shows: by label, then by series
    leads: dict[str, dict[str, float]] = field(default_factory=dict)  # and our speeds over the fastest peer's
    points: dict[str, tuple[float, float]] = field(default_factory=dict)  # and each engine's decode speed and KL


@dataclass
class Report:
    benchmark: str
    tier: str
    threads: int
    seconds: float  # for each case
    progress: Callable[[str], None]
    timer: Callable[[Sequence[Contestant], float], dict[str, Timing]] = race
    plain_avx2: bool = False  # whether the peers are held to it
    tables: dict[str, Table] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by name

    def race(self, case: str, contestants: Sequence[Contestant]) -> dict[str, Timing]:
        self.progress(case)
        return self.timer(contestants, self.seconds)

    def table(self, name: str, title: str) -> Table:
        return self.tables.setdefault(name, Table(title))

    def standings(
        self, table: Table, case: Record, timings: dict[str, Timing], *, unranked: Collection[str] = (), title: str = ""
    ) -> None:
        """A row for each engine, as STANDINGS tells. No peer in `unranked` counts as the fastest."""
        default = timings[OURS].seconds
        table.bars[title or " ".join(map(str, case.values()))] = {
            name: default / t.seconds for name, t in timings.items()
        }
        fastest = min(
            (t.seconds for name, t in timings.items() if not is_ours(name) and name not in unranked), default=None
        )
        for name, (setting, seconds, rounds, settled) in timings.items():
            speed: Record = {"ms": 1e3 * seconds, "per_second": 1 / seconds, "ratio": seconds / default}
            if is_ours(name):
                speed |= {"ratio": None if fastest is None else fastest / seconds, "default_ratio": default / seconds}
            table.rows.append(
                case | {"engine": name, "setting": setting, **speed, "rounds": rounds, "settled": settled}
            )

    def compare(self, subject: str, contestants: Sequence[Contestant]) -> None:
        """Races the contestants, and records each of the others beside the first."""
        timings, baseline = self.race(subject, contestants), contestants[0].name
        base = timings.pop(baseline)
        table = self.table("comparisons", "intattn beside itself: time and speed are multiples of the baseline's")
        for name, timing in timings.items():
            row = {"subject": subject, "case": name, "baseline": baseline, "ms": 1e3 * timing.seconds}
            ratios = {"time_ratio": timing.seconds / base.seconds, "speed_ratio": base.seconds / timing.seconds}
            table.rows.append(row | ratios | {"settled": timing.settled and base.settled})

    def machine(self) -> Record:
        held = {"peers": "held to AVX2"} if self.plain_avx2 else {}
        return {"cpu": cpu_name(), "tier": self.tier, "threads": self.threads} | held

    def to_json(self) -> Record:
        tables = {name: table.rows for name, table in self.tables.items()}
        head = {"benchmark": self.benchmark, "arithmetic_version": ARITHMETIC_VERSION, "machine": self.machine()}
        return head | {"tables": tables, "skipped": self.skipped}


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()

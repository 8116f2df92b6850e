"""Runs the digest on every build, CPU and tier that this machine can run or emulate, and checks each library."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import scan
from builds import (
    ADDRESS,
    ARM,
    CLANG,
    EMULATED,
    EMULATED_TIERS,
    GCC,
    HOST,
    NATIVE,
    THREAD,
    X86,
    Build,
    CheckFailed,
    run,
)

from intattn import _native

HOST_TIERS = ("amx", *EMULATED_TIERS, "avx2", "sse2", "scalar") if HOST == "x86_64" else ("neon", "scalar")


class Skipped(Exception):
    """The CPU lacks something."""


class ToolMissing(Skipped):
    pass


class Leg(NamedTuple):
    build: Build
    tier: str
    threads: int = 2
    cpu: str | None = None  # qemu's model
    features: tuple[str, ...] = ()  # what the library must find on that model


LEGS = (
    *(Leg(build, tier, 1 if build is CLANG else 3) for build in (GCC, CLANG) for tier in ("auto", *HOST_TIERS)),
    *(Leg(EMULATED, tier) for tier in EMULATED_TIERS if HOST == "x86_64"),
    Leg(X86, "auto", cpu="qemu64", features=("sse2",)),
    *(Leg(ARM, tier, cpu="neoverse-n1", features=("dotprod", "neon")) for tier in ("neon", "scalar")),
    *(Leg(ARM, tier, cpu="cortex-a53", features=("neon",)) for tier in ("auto", "scalar")),
    *(Leg(ADDRESS, tier, 3) for tier in ADDRESS.tiers),
    Leg(THREAD, "auto", 4),
)
Check = tuple[str, Callable[[], str]]  # its name, and what gives its line of the table


def _launcher(build: Build, cpu: str | None = None) -> tuple[str, ...]:
    if cpu is None:
        # Older sanitizer runtimes crash at start-up under the address randomisation of newer kernels.
        return ("setarch", "-R") if build.sanitized and _can_run("setarch", "-R", "true") else ()
    if not shutil.which(qemu := f"qemu-{build.arch}"):
        raise ToolMissing(f"no {qemu}")
    return qemu, "-cpu", cpu, *(() if build.arch == HOST else ("-L", f"/usr/{build.arch}-linux-gnu"))


def _can_run(*command: str) -> bool:
    try:
        run(*command)
    except (CheckFailed, OSError):
        return False
    return True


def _verdict(report: dict) -> str:
    if report["differing"]:
        raise CheckFailed(f"{report['global']} on {report['tier']}: {', '.join(report['differing'])} differ")
    return f"{report['global']}  {report['added'][:16]}  {report['tier']}"


def _remote_report(leg: Leg, library: Path) -> dict:
    server = leg.build.program("checks/serve.c")
    command = (*_launcher(leg.build, leg.cpu), str(server), str(library))
    return json.loads(run(sys.executable, NATIVE / "checks/remote.py", leg.tier, str(leg.threads), *command))


def _wrong_bit_missed(build: Build) -> list[str]:
    faulty = build.program("checks/wrong_bit.c", "-shared", "-fPIC", "-Wl,--no-as-needed")
    report = _remote_report(Leg(build, "auto"), faulty)
    sections = report["sections"] | report["added_sections"]
    models = [name for name in sections if name.startswith(("model.", "weights."))]
    return [] if report["differing"] == models else [f"{report['differing']} differ, not {models}"]


def _remote_digest(leg: Leg) -> str:
    report = _remote_report(leg, leg.build.library)
    if leg.cpu and tuple(report["features"]) != leg.features:
        raise CheckFailed(f"the library found {report['features']} on {leg.cpu}, not {list(leg.features)}")
    if "global" not in report:
        if leg.cpu or leg.tier == "scalar" or leg.tier in report["features"]:
            raise CheckFailed(f"the build lacks {leg.tier}")
        raise Skipped(f"this CPU lacks {leg.tier}")
    return _verdict(report)


def _package_digest(tier: str) -> str:
    return _verdict(json.loads(run(sys.executable, "-m", "intattn", "digest", "--json", "--tier", tier))["tiers"][0])


def _clean(check: Callable[..., list[str]], *arguments: object) -> str:
    if findings := check(*arguments):
        raise CheckFailed("\n".join(findings))
    return "ok"


def _example(build: Build) -> str:
    printed = run(*_launcher(build), build.program("examples/embed.c")).strip()
    expected = run(sys.executable, NATIVE / "examples/embed.py").strip()
    if printed != expected:
        raise CheckFailed(f"C prints {printed!r}, and Python {expected!r}")
    return f"ok, {printed}"


def _refusals(build: Build) -> str:
    return "ok, " + run(*_launcher(build), build.program("checks/refusals.c")).strip()


def _stale_constants() -> list[str]:
    fresh = run(sys.executable, NATIVE / "tools/make_tables.py") == (NATIVE / "src/kernels/constants.h").read_text()
    return [] if fresh else ["kernels/constants.h is not what make_tables.py prints"]


def _package_checks() -> Iterator[Check]:
    yield from ((f"digest, {tier}", partial(_package_digest, tier)) for tier in ("numba", "auto"))
    yield "constants.h is current", partial(_clean, _stale_constants)
    yield "only intattn_* exported", partial(_clean, scan.stray_exports, GCC, Path(_native.__file__))


def _build_checks(build: Build) -> Iterator[Check]:
    for leg in (leg for leg in LEGS if leg.build == build):
        yield f"digest, {leg.tier}" + (f" on qemu {leg.cpu}" if leg.cpu else ""), partial(_remote_digest, leg)
    if not build.sanitized and not build.emulate:
        yield "no floating point", partial(_clean, scan.floating_point, build, build.library)
        yield "tiers keep to their objects", partial(_clean, scan.stray_instructions, build)
        yield "only intattn_* exported", partial(_clean, scan.stray_exports, build, build.library)
        yield "planted faults are found", partial(_clean, scan.planted_faults_missed, build)
    if build == GCC:
        yield "a planted wrong bit is found", partial(_clean, _wrong_bit_missed, build)
    if build in (GCC, ADDRESS):
        yield "C example equals Python", partial(_example, build)
        yield "bad arguments are refused", partial(_refusals, build)


def _make(build: Build) -> str:
    if missing := build.missing():
        raise ToolMissing(f"no {missing}")
    build.make()
    return "ok"


def _attempt(check: Callable[[], str], strict: bool) -> tuple[str, str]:
    try:
        return "passed", check()
    except Skipped as reason:
        return "failed" if strict and isinstance(reason, ToolMissing) else "skipped", str(reason)
    except CheckFailed as error:
        return "failed", str(error)


def _rows(build: Build | None, strict: bool) -> Iterator[tuple[str, str, str]]:
    """The name, outcome and text of each check of a build, or of the installed package."""
    checks = dict(_build_checks(build) if build else _package_checks())
    outcome, text = _attempt(partial(_make, build), strict) if build else ("passed", "")
    if outcome != "passed":
        yield from ((name, outcome, text) for name in (checks if outcome == "skipped" else ["build"]))
        return
    with ThreadPoolExecutor(2) as pool:
        for name, result in zip(checks, pool.map(partial(_attempt, strict=strict), checks.values()), strict=True):
            yield name, *result


def main() -> int:
    builds = {"package": None} | {leg.build.name: leg.build for leg in LEGS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=builds, default=builds, help="the builds to run (default: all)")
    parser.add_argument("--strict", action="store_true", help="fail, instead of skipping, where a tool is missing")
    args = parser.parse_args()
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    print(f"{'build':<12} {'check':<35} GLOBAL, the start of ADDED and the tier, or result", flush=True)
    for build_name in args.only:
        for name, outcome, text in _rows(builds[build_name], args.strict):
            counts[outcome] += 1
            label = {"passed": "", "failed": "FAILED: ", "skipped": "skipped: "}[outcome]
            print(f"{build_name:<12} {name:<35} {label}{text}", flush=True)
    print("legs: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())

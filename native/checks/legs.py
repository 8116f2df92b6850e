"""Runs the digest on every build, CPU and tier that this machine can run or emulate, and checks each library."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fuzz
import outside
import remote
import scan
from builds import (
    ADDRESS,
    ARM,
    CLANG,
    EMULATED,
    EMULATED_TIERS,
    FUZZ,
    GCC,
    HOST,
    MACOS,
    MINGW,
    MINGW_CLANG,
    MUSL,
    NATIVE,
    THREAD,
    WASM,
    WORK,
    X86,
    Build,
    CheckFailed,
    Skipped,
    ToolMissing,
    run,
)
from whole_models import same_as_python

from intattn import _native

HOST_TIERS = ("amx", *EMULATED_TIERS, "avx2", "sse2", "scalar") if HOST == "x86_64" else ("neon", "scalar")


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
    Leg(MUSL, "auto", 3),
    *(Leg(MINGW, tier, threads) for tier, threads in (("auto", 5), ("avx2", 2), ("sse2", 3), ("scalar", 1))),
    Leg(MINGW_CLANG, "avx2", 3),
    *(Leg(WASM, tier, 1) for tier in ("wasm", "scalar")),
)
_HOSTS = {"Windows": " under wine", "WASI": " under Node"}
Check = tuple[str, Callable[[], str]]  # its name, and what gives its line of the table


def _verdict(report: dict) -> str:
    if report["differing"]:
        raise CheckFailed(f"{report['global']} on {report['tier']}: {', '.join(report['differing'])} differ")
    return f"{report['global']}  {report['added'][:8]}  {report['added2'][:8]}  {report['tier']}"


def _remote_report(leg: Leg, *faults: str | Path) -> dict:
    server = leg.build.program("checks/serve.c", f"-I{WORK}", *faults, name="faulty" if faults else "serve")
    command = *leg.build.launcher(leg.cpu), server
    return json.loads(run(sys.executable, NATIVE / "checks/remote.py", leg.tier, str(leg.threads), *command))


def _wrong_bit_missed(build: Build) -> list[str]:
    report = _remote_report(Leg(build, "auto"), NATIVE / "checks/wrong_bit.c", "-Wl,--wrap=intattn_logits")
    sections = report["sections"] | report["added_sections"] | report["added2_sections"]
    models = [name for name in sections if name.startswith(("model.", "weights."))]
    models.remove("weights.default")  # which runs no model
    return [] if report["differing"] == models else [f"{report['differing']} differ, not {models}"]


def _remote_digest(leg: Leg) -> str:
    report = _remote_report(leg)
    if leg.cpu and tuple(report["features"]) != leg.features:
        raise CheckFailed(f"the library found {report['features']} on {leg.cpu}, not {list(leg.features)}")
    if "global" not in report:
        if leg.cpu or leg.tier in ("scalar", "wasm") or leg.tier in report["features"]:
            raise CheckFailed(f"the build lacks {leg.tier}")
        raise Skipped(f"this CPU lacks {leg.tier}")
    return _verdict(report)


def _package_digest(tier: str) -> str:
    return _verdict(json.loads(run(sys.executable, "-m", "intattn", "digest", "--json", "--tier", tier))["tiers"][0])


def _clean(check: Callable[..., list[str]], *arguments: object) -> str:
    if findings := check(*arguments):
        raise CheckFailed("\n".join(findings))
    return "ok"


def _example(build: Build, name: str) -> str:
    printed = run(*build.launcher(), build.program(f"examples/{name}.c")).strip()
    expected = run(sys.executable, NATIVE / f"examples/{name}.py").strip()
    if printed != expected:
        raise CheckFailed(f"C prints {printed!r}, and Python {expected!r}")
    return f"ok, {printed}"


def _refusals(build: Build) -> str:
    return "ok, " + run(*build.launcher(), build.program("checks/refusals.c")).strip()


def _stale_constants() -> list[str]:
    fresh = run(sys.executable, NATIVE / "tools/make_tables.py") == (NATIVE / "src/kernels/constants.h").read_text()
    return [] if fresh else ["kernels/constants.h is not what make_tables.py prints"]


def _package_checks() -> Iterator[Check]:
    yield from ((f"digest, {tier}", partial(_package_digest, tier)) for tier in ("numba", "auto"))
    yield "constants.h is current", partial(_clean, _stale_constants)
    yield "only intattn_* exported", partial(_clean, scan.stray_exports, GCC, Path(_native.__file__))


def _build_checks(build: Build) -> Iterator[Check]:
    for leg in (leg for leg in LEGS if leg.build == build):
        where = f" on qemu {leg.cpu}" if leg.cpu else _HOSTS.get(build.system, "")
        yield f"digest, {leg.tier}{where}", partial(_remote_digest, leg)
    if not build.sanitized and not build.emulate:
        yield "no floating point", partial(_clean, scan.floating_point, build, scan.own_code(build))
        yield "tiers keep to their objects", partial(_clean, scan.stray_instructions, build)
        yield "only intattn_* exported", partial(_clean, scan.stray_exports, build, build.library, build.static_library)
        yield "planted faults are found", partial(_clean, scan.planted_faults_missed, build)
    if build == FUZZ:
        yield "models; states", fuzz.short_run
    if build == MACOS:
        yield "the example links; it is not run", partial(_clean, scan.is_not_for_apple_silicon, build)
    if build == GCC:
        yield "a planted wrong bit is found", partial(_clean, _wrong_bit_missed, build)
        yield "an outside project finds it", partial(outside.finds_the_installed_library, build)
    if build in (GCC, ADDRESS, MINGW, WASM):
        yield from ((f"{name}.c equals Python", partial(_example, build, name)) for name in ("embed", "paged"))
        yield "bad arguments are refused", partial(_refusals, build)
    if build in (GCC, CLANG, ADDRESS, THREAD, MUSL, MINGW, MINGW_CLANG, WASM):
        yield "every family equals Python", partial(same_as_python, build, False)
    if build == ARM and ARM.arch != HOST:
        yield "every family equals Python on qemu", partial(same_as_python, build, False, "neoverse-n1")
    if build in (GCC, MINGW, WASM):
        yield "SmolLM2-135M equals Python", partial(same_as_python, build, True)


def _make(build: Build | None) -> str:
    if not build:
        return "installed"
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


def _rows(build: Build | None, made: tuple[str, str], strict: bool) -> Iterator[tuple[str, str, str]]:
    """The name, outcome and text of each check of a build, or of the installed package."""
    checks = dict(_build_checks(build) if build else _package_checks())
    outcome, text = made
    if outcome != "passed":
        yield from ((name, outcome, text) for name in (checks if outcome == "skipped" else ["build"]))
        return
    with ThreadPoolExecutor(2) as pool:
        for name, result in zip(checks, pool.map(partial(_attempt, strict=strict), checks.values()), strict=True):
            yield name, *result


def main() -> int:
    builds = {"package": None} | {build.name: build for build in (*(leg.build for leg in LEGS), MACOS, FUZZ)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=builds, default=builds, help="the builds to run (default: all)")
    parser.add_argument("--strict", action="store_true", help="fail, instead of skipping, where a tool is missing")
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / "calls.h").write_text(remote.calls_header())
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    print(f"{'build':<12} {'check':<35} GLOBAL, the starts of ADDED and ADDED2, and the tier, or result", flush=True)
    compiler = ThreadPoolExecutor(1)  # it runs ahead, on the cores that checks leave idle
    try:
        making = compiler.map(lambda name: _attempt(partial(_make, builds[name]), args.strict), args.only)
        for build_name, made in zip(args.only, making, strict=True):
            for name, outcome, text in _rows(builds[build_name], made, args.strict):
                counts[outcome] += 1
                label = {"passed": "", "failed": "FAILED: ", "skipped": "skipped: "}[outcome]
                print(f"{build_name:<12} {name:<35} {label}{text}", flush=True)
    finally:
        compiler.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the builds still queued
    print("legs: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""The kinds of flag that several benchmarks have."""

import argparse
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ...bench.harness.report import Report
from ...bench.peers.libraries import can_be_held

MAX_COUNT = 32768


class _Distinct(argparse.Action):
    """A list that is given once, and in which a repeated item counts once."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest) is not self.default:
            raise argparse.ArgumentError(self, "cannot be given twice")
        setattr(namespace, self.dest, list(dict.fromkeys(values)))


def _between(low: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= MAX_COUNT:
            raise argparse.ArgumentTypeError(f"must be between {low} and {MAX_COUNT}, not {text:.40}")
        return int(text)

    return number


def _with_default(summary: str, default: float | list[Any] | None) -> str:
    """A flag whose default depends on other flags has None, and tells of it in its summary."""
    if default is None:
        return summary
    shown = " ".join(map(str, default)) if isinstance(default, list) else f"{default:g}"
    return f"{summary} (default: {shown or 'none'})"


def add_count(parser: argparse.ArgumentParser, flags: str, summary: str, default: int | None, *, low: int = 1) -> None:
    parser.add_argument(
        *flags.split(), type=_between(low), default=default, metavar="N", help=_with_default(summary, default)
    )


def add_counts(
    parser: argparse.ArgumentParser, flag: str, summary: str, default: list[int] | None, *, low: int = 1
) -> None:
    options: dict[str, Any] = {"default": default, "metavar": "N", "help": _with_default(summary, default)}
    parser.add_argument(flag, action=_Distinct, nargs="+", type=_between(low), **options)


def add_names(
    parser: argparse.ArgumentParser,
    flag: str,
    summary: str,
    names: Collection[str],
    default: list[str] | None,
    nargs: str = "+",
) -> None:
    shown = f"{summary}: {', '.join(names)}"
    shown = f"{shown} (default: all)" if default == list(names) else _with_default(shown, default)
    parser.add_argument(
        flag, action=_Distinct, nargs=nargs, choices=list(names), default=default, metavar="NAME", help=shown
    )


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be between 0 and 3600, not {text:.40}")


def add_run_flags(parser: argparse.ArgumentParser, seconds: float | None, *, plot: bool = False) -> None:
    summary = _with_default("each case's time budget; two rounds always run", seconds)
    parser.add_argument("--seconds", type=_seconds, default=seconds, help=summary)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    if plot:
        parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the ratios, as .png, .svg or .pdf")


def add_one_thread_tier(parser: argparse.ArgumentParser, summary: str) -> None:
    """The engine's flags, for a benchmark that has no model and runs on one thread."""
    parser.add_argument("--tier", help=summary)
    parser.set_defaults(threads=1)


def add_avx2_flag(parser: argparse.ArgumentParser) -> None:
    summary = "hold every engine to AVX2, and skip the peers that cannot be held"
    parser.add_argument("--plain-avx2", action="store_true", help=summary)


def usable_peers(report: Report, peers: Sequence[str]) -> list[str]:
    refused = [peer for peer in peers if report.plain_avx2 and not can_be_held(peer)]
    report.skipped |= dict.fromkeys(refused, "it cannot be held to AVX2")
    return [peer for peer in peers if peer not in refused]


def refuse_empty_plot(args: argparse.Namespace, *drawn: str) -> None:
    if args.plot and not set(drawn) & set(args.parts):
        raise ValueError(f"--plot has nothing to draw from --parts {' '.join(args.parts)}")

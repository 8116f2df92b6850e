"""`intattn digest`"""

import argparse
import sys
from typing import TYPE_CHECKING

from .common import add_engine_arguments, print_fields, print_json

if TYPE_CHECKING:
    from ..golden import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all-tiers", action="store_true", help="check every tier that this machine runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser, model=False)


def run(args: argparse.Namespace) -> int:
    from .. import ARITHMETIC_VERSION, available_tiers, golden

    if args.all_tiers and args.tier is not None:
        raise ValueError("--tier and --all-tiers cannot be given together")
    reports: list[Report] = []
    for tier in available_tiers() if args.all_tiers else [args.tier]:
        report = golden.check(tier=tier, threads=args.threads)
        if not args.json:
            _print_report(report, all_sections=not reports)  # later tiers show only what is news
        reports.append(report)
    failed = [report for report in reports if report.differing]
    if args.json:
        summaries = [report.summary() for report in reports]
        print_json({"arithmetic_version": ARITHMETIC_VERSION, "ok": not failed, "tiers": summaries})
    for report in failed:
        print(
            f"intattn: on {report.tier}, these differ from their pins: {', '.join(report.differing)}", file=sys.stderr
        )
    return 1 if failed else 0


def _print_report(report: "Report", *, all_sections: bool) -> None:
    groups = {name.upper(): group for name, group in report.groups.items()}
    width = max(len(name) for group in groups.values() for name in group.sections)
    fields = {}
    for label, group in groups.items():
        for name, digest in group.sections.items():
            if all_sections or name in group.differing:
                fields[name] = _line(digest, name in group.differing)
        fields[f"{label} {report.tier}".ljust(width)] = _line(group.total, bool(group.differing))
    print_fields(fields)


def _line(digest: str, differs: bool) -> str:
    return f"{digest}  {'DIFFERS' if differs else 'ok'}"

"""`intattn digest`"""

import argparse
import sys

from .common import add_engine_arguments, print_fields, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all-tiers", action="store_true", help="check every tier that this machine runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser, model=False)


def run(args: argparse.Namespace) -> int:
    from .. import ARITHMETIC_VERSION, available_tiers, golden

    if args.all_tiers and args.tier is not None:
        raise ValueError("--tier and --all-tiers cannot be given together")
    reports: list[golden.Report] = []
    for tier in available_tiers() if args.all_tiers else [args.tier]:
        report = golden.check(tier=tier, threads=args.threads)
        if not args.json:
            # Later tiers show only what is news.
            shown = [name for name in report.sections if not reports or name in report.differing]
            fields = {name: _line(report.sections[name], name in report.differing) for name in shown}
            whole = _line(report.summary()["global"], bool(report.differing))
            print_fields(fields | {f"GLOBAL {report.tier}".ljust(max(map(len, report.sections))): whole})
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


def _line(digest: str, differs: bool) -> str:
    return f"{digest}  {'DIFFERS' if differs else 'ok'}"

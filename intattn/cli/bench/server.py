"""`intattn bench server`"""

import argparse
import sys

import intattn

from ...bench.harness.report import Report
from ...bench.model import server
from ..common import add_engine_arguments
from . import flags

_PARTS = ["throughput", "fairness", "constraint", "soak"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "--parts", "what to measure", _PARTS, _PARTS)
    flags.add_count(parser, "--reply", "tokens of each reply", 128, low=2)
    flags.add_count(parser, "--requests --depths", "how many the soak makes", 5000)
    flags.add_run_flags(parser, 40.0)
    add_engine_arguments(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    model = intattn.load(args.model, revision=args.revision, tier=report.tier, threads=report.threads)
    if "constraint" in args.parts:
        server.constraint_cost(report, model, args.reply)
    engine = [f"--model={args.model}", f"--tier={report.tier}", f"--threads={report.threads}"]
    engine += [f"--revision={args.revision}"] if args.revision else []
    if "throughput" in args.parts:
        with server.serving(engine) as running:
            server.throughput(report, model, running, args.reply)
    if "fairness" in args.parts:
        with server.serving(engine) as running:
            server.fairness(report, model, running)
    if "soak" in args.parts and sys.platform != "linux":
        report.skipped["soak"] = "it reads the server's memory as Linux shows it"
    elif "soak" in args.parts:
        with server.serving(engine) as running:
            server.soak(report, running, args.requests)

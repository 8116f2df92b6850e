"""`intattn bench scaling`"""

import argparse

from ...bench.harness.report import Report
from ...bench.model import scaling
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_count(parser, "--depth", "the lesser number of tokens in a context", 10_000)
    flags.add_count(parser, "--length", "the lesser length of a reply or a queue", 1000, low=2)
    flags.add_run_flags(parser, 3.0)
    flags.add_one_thread_tier(parser, "one that `intattn info` lists (default: INTATTN_TIER, else the best)")


def run(args: argparse.Namespace, report: Report) -> None:
    scaling.run(report, depth=args.depth, length=args.length)

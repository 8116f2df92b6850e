"""`intattn bench sites`"""

import argparse

import intattn

from ...bench.attention import sites
from ...bench.harness.report import Report
from ...bench.harness.shapes import ATTENTION_SHAPES
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "--shapes", "the models whose sizes to take", ATTENTION_SHAPES, list(ATTENTION_SHAPES))
    flags.add_counts(parser, "--lengths", "tokens of a prefill", [128, 512, 1024], low=2)
    flags.add_counts(parser, "--depths", "keys of a decode", [300, 1024])
    flags.add_run_flags(parser, 0.6, plot=True)
    flags.add_one_thread_tier(parser, "the one to race against scalar (default: every one)")


def run(args: argparse.Namespace, report: Report) -> None:
    chosen = [report.tier] if args.tier else [tier for tier in intattn.available_tiers() if tier != "numba"]
    names, configs = list(dict.fromkeys(["scalar", *chosen])), {name: ATTENTION_SHAPES[name] for name in args.shapes}
    sites.run(report, configs, names=names, lengths=args.lengths, depths=args.depths)

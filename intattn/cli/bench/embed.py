"""`intattn bench embed`"""

import argparse
from functools import partial

import intattn

from ...bench.harness.report import Report
from ...bench.model import embed
from ..common import add_engine_arguments
from . import flags

_PARTS = ["speed", "accuracy"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "--parts", "what to measure", _PARTS, _PARTS)
    flags.add_names(parser, "--peers", "the engines to race", embed.PEERS, list(embed.PEERS), "*")
    flags.add_avx2_flag(parser)
    flags.add_run_flags(parser, 45.0, plot=True)
    add_engine_arguments(parser, default_model=intattn.DEFAULT_ENCODER)


def run(args: argparse.Namespace, report: Report) -> None:
    flags.refuse_empty_plot(args, "speed")
    load = partial(intattn.load_encoder, args.model, revision=args.revision, tier=report.tier, threads=report.threads)
    embed.run(report, load(), load(precision="fast"), args.parts, flags.usable_peers(report, args.peers))

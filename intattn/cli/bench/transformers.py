"""`intattn bench transformers`"""

import argparse
import os

from ...bench.harness.report import Report
from ...bench.model import plug_in
from ...bench.peers.libraries import require
from ..common import add_engine_arguments
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_counts(parser, "--depths", "tokens of the prompt", [1024])
    flags.add_count(parser, "--reply", "tokens decoded after it in each sample", 32)
    flags.add_avx2_flag(parser)
    flags.add_run_flags(parser, 40.0)
    add_engine_arguments(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    require("torch", "transformers")
    os.environ.update(INTATTN_TIER=report.tier, INTATTN_THREADS=str(report.threads))  # the plug-in has no arguments
    plug_in.run(report, args.model, args.revision, args.depths, args.reply)

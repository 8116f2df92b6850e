"""`intattn bench attention`"""

import argparse

from ...bench.attention import calls, cases, costs, options
from ...bench.attention.entrants import PEERS
from ...bench.harness.report import Report
from ...bench.harness.shapes import ATTENTION_SHAPES
from ...runtime.sources.checkpoint import Checkpoint
from ..common import add_engine_arguments
from . import flags

_WITH_CASES = ("ordinary", "cache", "random", "captured")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "--parts", "what to time", [*_WITH_CASES, "options", "costs"], ["ordinary", "cache"])
    names = ", ".join(case.name for case in cases.ORDINARY + cases.CACHED)
    summary = f"only these cases of those parts; * stands for any text. The default parts have {names}"
    parser.add_argument("--cases", nargs="+", metavar="NAME", help=summary)
    flags.add_names(parser, "--peers", "the libraries to race", PEERS, list(PEERS), "*")
    flags.add_avx2_flag(parser)
    flags.add_names(parser, "--shapes", "for the parts random and options", ATTENTION_SHAPES, list(ATTENTION_SHAPES))
    flags.add_counts(parser, "--lengths", "tokens of a prefill in random, captured and options", [1024, 4096], low=2)
    flags.add_counts(parser, "--depths", "keys of a decode in random and options", [1024, 8192])
    flags.add_run_flags(parser, 3.0, plot=True)
    add_engine_arguments(parser)


def _cases(args: argparse.Namespace, report: Report, part: str) -> list[cases.Case]:
    if part == "random":
        return [case for shape in args.shapes for case in cases.at_shape(shape, args.lengths, args.depths)]
    if part != "captured":
        return cases.ORDINARY if part == "ordinary" else cases.CACHED
    report.progress(f"Capturing tensors from {args.model}")
    try:
        return cases.captured(Checkpoint.open(args.model, args.revision), min(args.lengths))
    except ValueError as reason:  # such as being offline, which should not cost the rest of the run
        report.skipped["captured tensors"] = str(reason)
        return []


def run(args: argparse.Namespace, report: Report) -> None:
    flags.refuse_empty_plot(args, *_WITH_CASES)
    peers = flags.usable_peers(report, args.peers)
    found = [case for part in args.parts if part in _WITH_CASES for case in _cases(args, report, part)]
    calls.run(report, cases.chosen(found, args.cases) if args.cases else found, peers)
    if "options" in args.parts:
        for shape in args.shapes:
            options.run(report, shape, min(args.lengths), max(args.depths))
    if "costs" in args.parts:
        costs.run(report, peers)

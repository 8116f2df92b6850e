"""`intattn bench`. Each benchmark is a module with `add_arguments(parser)` and `run(args, report)`."""

import argparse
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec

from ... import tiers
from ...bench.harness import plot, render
from ...bench.harness.report import Report
from ...bench.peers import libraries
from ...writing import replacing
from ..common import print_json
from . import attention, embed, model, scaling, server, sites, transformers

BENCHMARKS = {
    "model": (model, "A language model's prefill and decode, beside other engines"),
    "attention": (attention, "Attention calls and the cache, beside other libraries"),
    "embed": (embed, "An encoder, beside other int8 engines"),
    "transformers": (transformers, "Decoding in transformers, with its own attention and with the plug-in's"),
    "server": (server, "The server beside a batch, a constraint's cost, and memory over many requests"),
    "scaling": (scaling, "The runtime's own cost at ten times the depth, the reply or the queue"),
    "sites": (sites, "The row sites on each tier"),
}
DEFAULT_SUBCOMMAND = "model"
PLOT_FORMATS = ("png", "svg", "pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(plot=None, plain_avx2=False)  # for the benchmarks that lack these flags
    title = f"benchmarks (default: {DEFAULT_SUBCOMMAND})"
    commands = parser.add_subparsers(title=title, dest="benchmark", metavar="BENCHMARK", required=True)
    for name, (module, summary) in BENCHMARKS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=f"{summary}."))


def _plot_format(args: argparse.Namespace) -> str:
    if (suffix := args.plot.suffix[1:].lower()) not in PLOT_FORMATS:
        raise ValueError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}, not {args.plot.name!r}")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install 'intattn[plot]'")
    return suffix


def _report(args: argparse.Namespace) -> Report:
    if args.plain_avx2 and args.tier not in (None, "avx2"):
        raise ValueError(f"--plain-avx2 runs the tier avx2, but --tier is {args.tier}")
    tier, start = tiers.select("avx2" if args.plain_avx2 else args.tier), time.monotonic()
    if not tier.compiled:
        raise ValueError("bench times the C tiers; the numba tier is the specification, and is not built for speed")

    def progress(message: str) -> None:
        # Plain lines: an animated bar would need a thread, which would disturb the timings.
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    threads = tiers.thread_count(args.threads)
    return Report(args.benchmark, tier.name, threads, args.seconds, progress, plain_avx2=args.plain_avx2)


def run(args: argparse.Namespace) -> int:
    report = _report(args)
    if args.plain_avx2:
        libraries.hold_to_avx2()
    with ExitStack() as stack:
        if args.plot:  # a bad name or path fails before the run
            file_format, file = _plot_format(args), stack.enter_context(replacing(args.plot))
        BENCHMARKS[args.benchmark][0].run(args, report)
        if args.json:
            print_json(report.to_json())
        else:
            render.print_tables(report)
        if args.plot:
            plot.plot(report, file, file_format)
    return 0

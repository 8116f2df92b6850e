"""intattn export"""

import argparse

from ..runtime.export import export_to_file
from .convert import add_file_arguments, checked_output, report_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "FILE", default="int8, or a converted file's own")


def run(args: argparse.Namespace) -> int:
    identity, digest = export_to_file(
        args.model,
        checked_output(args),
        revision=args.revision,
        weights=args.weights,
        precision=args.precision,
        adapter=args.adapter,
        tier=args.tier,
        threads=args.threads,
    )
    report_file(identity, args.json, export=digest)
    return 0

"""intattn convert"""

import argparse
import os

from ..runtime.loading import convert_to_file
from .common import add_engine_arguments, print_fields, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="the file to write, such as smol.safetensors")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    name, revision, digest, path, _ = convert_to_file(
        args.model, args.output, revision=args.revision, tier=args.tier, threads=args.threads
    )
    fields = {"model": name, "revision": revision, "digest": digest, "file": path, "bytes": os.path.getsize(str(path))}
    if args.json:
        print_json(fields)
    else:
        print_fields({name: value for name, value in fields.items() if value is not None})
    return 0

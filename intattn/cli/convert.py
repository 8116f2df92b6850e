"""intattn convert"""

import argparse
import os

from ..runtime.loading import convert_to_file
from .common import (
    adapter_argument,
    add_adapter_arguments,
    add_engine_arguments,
    add_weights_argument,
    print_fields,
    print_json,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="the file to write, such as smol.safetensors")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser)
    add_weights_argument(parser, default="int8")
    add_adapter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.output == "-":
        raise ValueError("a model file cannot go to standard output; for a file named -, write ./-")
    name, revision, digest, path, adapter, weights = convert_to_file(
        args.model,
        args.output,
        revision=args.revision,
        weights=args.weights,
        adapter=args.adapter,
        tier=args.tier,
        threads=args.threads,
    )
    fields = {"model": name, "revision": revision, "digest": digest, "file": path, "bytes": os.path.getsize(str(path))}
    if adapter:
        fields["adapter"] = adapter_argument(adapter)
    if weights != "int8":
        fields["weights"] = weights
    if args.json:
        print_json(fields)
    else:
        print_fields({name: value for name, value in fields.items() if value is not None})
    return 0

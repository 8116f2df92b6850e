"""intattn convert"""

import argparse
import os

from ..runtime.identity import Identity
from ..runtime.loading import convert_to_file
from .common import (
    adapter_argument,
    add_adapter_arguments,
    add_engine_arguments,
    add_precision_argument,
    add_weights_argument,
    print_fields,
    print_json,
    readable,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "OUTPUT", default="int8")


def run(args: argparse.Namespace) -> int:
    identity = convert_to_file(
        args.model,
        checked_output(args),
        revision=args.revision,
        weights=args.weights,
        precision=args.precision,
        adapter=args.adapter,
        tier=args.tier,
        threads=args.threads,
    )
    report_file(identity, args.json)
    return 0


def add_file_arguments(parser: argparse.ArgumentParser, metavar: str, default: str) -> None:
    parser.add_argument("output", metavar=metavar, help="the file to write, such as smol.safetensors")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser)
    add_weights_argument(parser, default=default)
    add_precision_argument(parser, default=default)
    add_adapter_arguments(parser)


def checked_output(args: argparse.Namespace) -> str:
    if args.output == "-":
        raise ValueError("a model file cannot go to standard output; for a file named -, write ./-")
    return args.output


def report_file(identity: Identity, as_json: bool, **more: str) -> None:
    described: dict[str, object] = {"model": identity.name, "revision": identity.revision}
    described |= {"digest": identity.full_digest or identity.digest, **more}
    described |= {"file": identity.source, "bytes": os.path.getsize(str(identity.source))}
    if identity.adapter:
        described["adapter"] = adapter_argument(identity.adapter)
    described |= identity.choices
    if identity.file:  # they are copied from its header, which no digest covers
        described["not_checked"] = [name for name in ("model", "revision", "adapter") if described.get(name)]
    if as_json:
        print_json(described)
    else:
        print_fields(readable(described))

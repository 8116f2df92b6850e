"""intattn convert"""

import argparse
import os

from ..runtime.identity import Identity
from ..runtime.loading.files import convert_to_file
from .common import (
    adapter_argument,
    add_adapter_arguments,
    add_engine_arguments,
    add_precision_argument,
    add_weights_argument,
    model_choices,
    print_fields,
    print_json,
    readable,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, "OUTPUT")


def run(args: argparse.Namespace) -> int:
    report_file(convert_to_file(args.model, checked_output(args), **model_choices(args)), args.json)
    return 0


def add_file_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("output", metavar=metavar, help="the file to write, such as smol.safetensors")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_arguments(parser)
    add_weights_argument(parser)
    add_precision_argument(parser)
    add_adapter_arguments(parser)
    summary = "with LongRoPE, a context past the original one writes the model with its long factors"
    parser.add_argument("--context", type=int, metavar="N", help=summary)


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

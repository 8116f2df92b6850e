"""intattn verify"""

import argparse
from typing import Any

from ..files import read_text
from ..runtime.formats.receipt import ReceiptError, read
from .common import add_engine_arguments, load_model, print_json
from .prompting import json_object


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="from `intattn generate --receipt`")
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
    parser.add_argument("--model", help="a hub name, a checkpoint folder or a converted file (default: the receipt's)")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model (default: the receipt's)")
    add_engine_arguments(parser, model=False)


def run(args: argparse.Namespace) -> int:
    receipt = json_object(read_text(args.file), args.file)
    try:
        read(receipt)
        model = load_model(args) if args.model is not None else _named_model(receipt["model"], args)
        result = model.verify(receipt)
    except ReceiptError as error:
        if args.json:
            print_json({"valid": False, "error": str(error), "index": error.index})
        raise
    if args.json:
        print_json({"valid": True, "model": model.name, "tokens": len(result.tokens), "digest": result.digest})
    else:
        print(f"valid: {len(result.tokens)} tokens from {model.name}, digest {result.digest}")
    return 0


def _named_model(named: dict[str, Any], args: argparse.Namespace) -> Any:
    args.model, args.revision = named["name"], args.revision or named["revision"]
    try:
        return load_model(args)
    except ValueError as error:
        raise ValueError(f"{error} (the receipt names this model; --model gives another place to find it)") from None

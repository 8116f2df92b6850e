"""intattn verify"""

import argparse
from typing import TYPE_CHECKING

import intattn

from ..files import decode_text, json_object, printable
from ..runtime.checkpoint.lora import AdapterChoice
from ..runtime.formats.receipt import ReceiptError, read
from ..runtime.identity import Identity
from ..runtime.loading import converted_file
from .common import adapter_argument, add_adapter_arguments, add_engine_arguments, add_weights_argument, print_json
from .stdio import read_input

if TYPE_CHECKING:
    from ..runtime.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="from `intattn generate --receipt`; - is standard input")
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
    parser.add_argument("--model", help="a hub name, a checkpoint folder or a converted file (default: the receipt's)")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model (default: the receipt's)")
    add_weights_argument(parser, default="the receipt's")
    add_adapter_arguments(parser, default="the receipt's, unless --model is given")
    add_engine_arguments(parser, model=False)


def run(args: argparse.Namespace) -> int:
    data, name = read_input(args.file)
    if not data.strip():
        raise ValueError(f"{name} is empty: it holds no receipt")
    receipt = json_object(decode_text(data, name), name)
    try:
        named = read(receipt).model
        model = _named_model(named, args) if args.model is None else _expected_model(named, args)
        result = model.verify(receipt)
    except ReceiptError as error:
        if args.json:
            print_json({"valid": False, "error": str(error), "index": error.index})
        raise
    adapter, is_fitted = adapter_argument(model.adapter), model.weights != "int8"
    if args.json:
        verdict = {"valid": True, "model": model.name, "tokens": len(result.tokens), "digest": result.digest}
        print_json(
            verdict | ({"adapter": adapter} if adapter else {}) | ({"weights": model.weights} if is_fitted else {})
        )
    else:
        source = (
            model.name + (f" at {model.weights}" if is_fitted else "") + (f" with adapter {adapter}" if adapter else "")
        )
        print(printable(f"valid: {len(result.tokens)} tokens from {source}, digest {result.digest}"))
    return 0


def _load(
    place: str, revision: str | None, adapter: AdapterChoice, named: Identity, args: argparse.Namespace
) -> "Model":
    weights = args.weights or (None if converted_file(place) else named.weights)  # a file has its own
    return intattn.load(
        place, revision=revision, weights=weights, adapter=adapter, tier=args.tier, threads=args.threads
    )


def _named_model(named: Identity, args: argparse.Namespace) -> "Model":
    revision, adapter = args.revision or named.revision, args.adapter
    try:
        if adapter is None and not converted_file(named.name):  # a file has its adapter merged
            adapter = adapter_argument(named.adapter)
        return _load(named.name, revision, adapter, named, args)
    except ValueError as error:
        hint = "this model; --model gives another place to find it"
        if named.adapter:
            hint = "this model and an adapter; --model and --adapter give other places to find them"
        raise ValueError(f"{error} (the receipt names {hint})") from None


def _expected_model(named: Identity, args: argparse.Namespace) -> "Model":
    """The receipt adds no weights to these: with an adapter of its maker's choice, a model can say anything."""
    adapter = args.adapter
    if adapter is None and named.adapter is None and not converted_file(args.model):
        adapter = False  # one may lie beside the checkpoint
    model = _load(args.model, args.revision, adapter, named, args)
    if named.adapter and not model.adapter and model.digest != named.digest:
        raise ReceiptError(
            f"receipt is for another model: it names the adapter {adapter_argument(named.adapter)!r:.200}, "
            "which --adapter adds to --model"
        )
    return model

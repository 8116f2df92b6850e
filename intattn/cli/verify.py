"""intattn verify"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import intattn

from ..runtime.audit.checker import check_digest, judge
from ..runtime.audit.wording import in_words
from ..runtime.decoding.verify import check_model
from ..runtime.formats.receipt import OtherModelError, ReceiptError, UncheckedReceiptError
from ..runtime.identity import Identity, may_be_full_digest
from ..runtime.loading.places import converted_file
from ..runtime.sources.lora import AdapterChoice
from ..runtime.text.quoting import visible
from .common import (
    adapter_argument,
    add_adapter_arguments,
    add_engine_arguments,
    add_precision_argument,
    add_weights_argument,
    print_json,
)
from .receipt_sources import find_results
from .stdio import report

if TYPE_CHECKING:
    from ..runtime.model import Model

INVALID, UNCHECKED = 1, 3
_KEPT_MODELS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It exits with {INVALID} if a receipt is invalid, else with {UNCHECKED} if one was not checked."
    parser.add_argument(
        "file", metavar="FILE", help="receipts, results or streams, or a folder of them; - is standard input"
    )
    parser.add_argument("more", nargs="*", metavar="FILE", help="more of them")
    parser.add_argument("--json", action="store_true", help="print each verdict as one JSON object")
    parser.add_argument("--model", help="a hub name, a checkpoint folder or a converted file (default: the receipt's)")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model (default: the receipt's)")
    parser.add_argument("--digest", type=_digest, help="a receipt for a model with another digest is invalid")
    add_weights_argument(parser, default="the receipt's")
    add_precision_argument(parser, default="the receipt's")
    add_adapter_arguments(parser, default="the receipt's, unless --model is given")
    add_engine_arguments(parser, model=False)


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise argparse.ArgumentTypeError("a model's digest is 64 hex digits, as `intattn info MODELFILE` shows it")
    return text.lower()


def run(args: argparse.Namespace) -> int:
    models = _Models(args)
    judged = (
        (found.place, verdict)
        for saved in find_results([args.file, *args.more])
        for found, verdict in zip(saved.replies, judge(saved, models.model_for), strict=True)
    )
    first = list(islice(judged, 2))
    is_one, counts = len(first) == 1, Counter[str]()
    separator = "\n  " if sys.stdout.isatty() else "; "  # a program gets one line for each
    for place, verdict in chain(first, judged):
        counts[verdict["verdict"]] += 1
        if args.json:
            print_json(verdict | {"source": place})
        elif verdict["valid"] or not is_one:
            print(("" if is_one else f"{visible(place)}: ") + separator.join(in_words(verdict)), flush=True)
        if is_one and not verdict["valid"]:
            report(visible(verdict["error"]))
    if not is_one:
        report(", ".join(f"{counts[kind]} {kind}" for kind in ("valid", "invalid", "unchecked")))
    return INVALID if counts["invalid"] else UNCHECKED if counts["unchecked"] else 0


class _Models:
    """It keeps the last models, and remembers those that it could not load."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._loaded: Callable[..., Model] = lru_cache(_KEPT_MODELS)(self._load)
        self._faults: dict[tuple[Any, ...], str] = {}

    def model_for(self, named: Identity) -> "Model":
        args = self._args
        if args.digest and not may_be_full_digest(args.digest, named.digest):
            cause = f"its digest is {named.digest!r:.80}, not {args.digest}"
            if "precision" in named.choices:
                cause += f" (it names the precision {named.precision}, and each precision has its own digest)"
            raise ReceiptError(f"receipt is for another model: {cause}")
        model = self._named_model(named) if args.model is None else self._expected_model(named)
        try:
            check_model(named, model.identity)
        except OtherModelError as error:  # unless the caller chose the model, the right one may just be elsewhere
            is_chosen = args.model or args.revision or args.weights or args.precision or args.adapter is not None
            raise (error if is_chosen else UncheckedReceiptError(str(error))) from None
        if args.digest:
            check_digest(model, args.digest)
        return model

    def _named_model(self, named: Identity) -> "Model":
        revision, adapter = self._args.revision or named.revision, self._args.adapter
        try:
            if adapter is None and not converted_file(named.name):  # a file has its adapter merged
                adapter = adapter_argument(named.adapter)
            return self._conversion_for(named, named.name, revision, adapter)
        except ValueError as error:
            hint = "this model; --model gives another place to find it"
            if named.adapter:
                hint = "this model and an adapter; --model and --adapter give other places to find them"
            raise ValueError(f"{error} (the receipt names {hint})") from None

    def _expected_model(self, named: Identity) -> "Model":
        """The receipt adds no weights to these: with an adapter of its maker's choice, a model can say anything."""
        args, adapter = self._args, self._args.adapter
        if adapter is None and named.adapter is None and not converted_file(args.model):
            adapter = False  # one may lie beside the checkpoint
        model = self._conversion_for(named, args.model, args.revision, adapter)
        if named.adapter and not model.adapter and model.digest != named.digest:
            raise ReceiptError(
                f"receipt is for another model: it names the adapter {adapter_argument(named.adapter)!r:.200}, "
                "which --adapter adds to --model"
            )
        return model

    def _conversion_for(self, named: Identity, place: str, revision: str | None, adapter: AdapterChoice) -> "Model":
        """A LongRoPE checkpoint has two, and only the digest tells which a receipt is of."""
        load = partial(self._loaded, place, revision, adapter, named.weights, named.precision)
        model = load(None)
        is_long = model.digest != named.digest and model.config.long_context and not converted_file(place)
        return load(model.config.long_context) if is_long else model

    def _load(
        self,
        place: str,
        revision: str | None,
        adapter: AdapterChoice,
        weights: str,
        precision: str,
        context: int | None,
    ) -> "Model":
        args, key = self._args, (place, revision, adapter, weights, precision, context)
        if key not in self._faults:
            try:
                chosen = args.weights or (None if converted_file(place) else weights)  # a file has its own
                return intattn.load(
                    place,
                    revision=revision,
                    weights=chosen,
                    precision=args.precision or precision,
                    adapter=adapter,
                    context=context,
                    tier=args.tier,
                    threads=args.threads,
                )
            except ValueError as error:
                self._faults[key] = str(error)
        raise ValueError(self._faults[key])

"""intattn verify"""

import argparse
import re
from collections import Counter
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import intattn

from ..files import printable
from ..runtime import verdicts
from ..runtime.checkpoint.lora import AdapterChoice
from ..runtime.formats.receipt import OtherModelError, ReceiptError, UncheckedReceiptError, read
from ..runtime.identity import Identity
from ..runtime.loading import converted_file
from .claims import check_claims
from .common import adapter_argument, add_adapter_arguments, add_engine_arguments, add_weights_argument, print_json
from .receipt_sources import Found, find_receipts
from .stdio import describe, report

if TYPE_CHECKING:
    from ..runtime.model import Model

INVALID, UNCHECKED = 1, 3
_KEPT_MODELS = 2
_SHOWN_CHARACTERS = 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It exits with {INVALID} if a receipt is invalid, else with {UNCHECKED} if one was not checked."
    parser.add_argument("file", metavar="FILE", help="a receipt, JSON Lines or a folder; - is standard input")
    parser.add_argument("more", nargs="*", metavar="FILE", help="more of them")
    parser.add_argument("--json", action="store_true", help="print each verdict as one JSON object")
    parser.add_argument("--model", help="a hub name, a checkpoint folder or a converted file (default: the receipt's)")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model (default: the receipt's)")
    parser.add_argument("--digest", type=_digest, help="a receipt for a model with another digest is invalid")
    add_weights_argument(parser, default="the receipt's")
    add_adapter_arguments(parser, default="the receipt's, unless --model is given")
    add_engine_arguments(parser, model=False)


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise argparse.ArgumentTypeError("a model's digest is 64 hex digits, as `intattn info MODELFILE` shows it")
    return text.lower()


def run(args: argparse.Namespace) -> int:
    found = find_receipts([args.file, *args.more])
    first = list(islice(found, 2))
    is_one, auditor, counts = len(first) == 1, _Auditor(args), Counter[str]()
    for item in chain(first, found):
        verdict = auditor.verdict(item)
        counts[verdict["verdict"]] += 1
        if args.json:
            print_json(verdict | {"source": item.place})
        elif verdict["valid"] or not is_one:
            print(printable(("" if is_one else f"{item.place}: ") + _in_words(verdict)), flush=True)
        if is_one and not verdict["valid"]:
            report(verdict["error"])
    if not is_one:
        report(", ".join(f"{counts[kind]} {kind}" for kind in ("valid", "invalid", "unchecked")))
    return INVALID if counts["invalid"] else UNCHECKED if counts["unchecked"] else 0


def _in_words(verdict: dict[str, Any]) -> str:
    prompt = verdict.get("prompt", "")
    if len(prompt) > _SHOWN_CHARACTERS:
        shown = f"{prompt[-_SHOWN_CHARACTERS:]!r} after {len(prompt) - _SHOWN_CHARACTERS} more (--json shows all)"
    else:
        shown = repr(prompt)
    named = [f"model digest {verdict['model_digest']:.64}"] if "model_digest" in verdict else []
    named += [f"prompt {shown}"] if prompt else []
    if not verdict["valid"]:
        return f"{verdict['verdict']}: {verdict['error']}" + (f"; it claims {', '.join(named)}" if named else "")
    source = verdict["model"] + (f" at {verdict['weights']}" if "weights" in verdict else "")
    source += f" with adapter {verdict['adapter']}" if "adapter" in verdict else ""
    return f"valid: {verdict['tokens']} tokens from {source}, {', '.join(named)}, digest {verdict['digest']}"


class _Auditor:
    """It keeps the last models, and remembers those that it could not load."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._loaded = lru_cache(_KEPT_MODELS)(self._load)
        self._faults: dict[tuple[Any, ...], str] = {}

    def verdict(self, item: Found) -> dict[str, Any]:
        claimed: dict[str, Any] = {}
        try:
            if isinstance(item.receipt, ReceiptError):
                raise item.receipt
            if not isinstance(item.receipt, dict):
                raise ReceiptError(f"a receipt is a JSON object, not a {type(item.receipt).__name__}")
            receipt = read(item.receipt)
            claimed = {"model_digest": receipt.model.digest, "prompt": receipt.prompt}
            model = self._model_for(receipt.model)
            if model.digest == receipt.model.digest:
                claimed["prompt"] = verdicts.prompt_text(model, receipt.prompt)
            result = model.verify(item.receipt)
            check_claims(model, result, item.holder)
            return verdicts.confirmed(model, result)
        except OtherModelError as error:  # unless the caller chose the model, the right one may just be elsewhere
            is_chosen = self._args.model or self._args.revision or self._args.weights or self._args.adapter is not None
            return verdicts.refused(error if is_chosen else UncheckedReceiptError(str(error))) | claimed
        except ReceiptError as error:
            return verdicts.refused(error) | claimed
        except (MemoryError, OSError, ValueError) as error:
            return verdicts.refused(UncheckedReceiptError(describe(error))) | claimed

    def _model_for(self, named: Identity) -> "Model":
        args = self._args
        if args.digest not in (None, named.digest):
            raise ReceiptError(f"receipt is for another model: its digest is {named.digest!r:.80}, not {args.digest}")
        return self._named_model(named) if args.model is None else self._expected_model(named)

    def _named_model(self, named: Identity) -> "Model":
        revision, adapter = self._args.revision or named.revision, self._args.adapter
        try:
            if adapter is None and not converted_file(named.name):  # a file has its adapter merged
                adapter = adapter_argument(named.adapter)
            return self._loaded(named.name, revision, adapter, named.weights)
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
        model = self._loaded(args.model, args.revision, adapter, named.weights)
        if named.adapter and not model.adapter and model.digest != named.digest:
            raise ReceiptError(
                f"receipt is for another model: it names the adapter {adapter_argument(named.adapter)!r:.200}, "
                "which --adapter adds to --model"
            )
        return model

    def _load(self, place: str, revision: str | None, adapter: AdapterChoice, weights: str) -> "Model":
        args, key = self._args, (place, revision, adapter, weights)
        if key not in self._faults:
            try:
                chosen = args.weights or (None if converted_file(place) else weights)  # a file has its own
                return intattn.load(
                    place, revision=revision, weights=chosen, adapter=adapter, tier=args.tier, threads=args.threads
                )
            except ValueError as error:
                self._faults[key] = str(error)
        raise ValueError(self._faults[key])

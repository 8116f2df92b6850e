"""intattn diff"""

import argparse
import os
from collections import Counter
from typing import Any

import intattn

from ..runtime.audit.diff import differences, in_words
from ..runtime.audit.saved import Found
from ..runtime.audit.spellers import Spellers
from ..runtime.formats.receipt import Receipt, ReceiptError, read
from ..runtime.text.quoting import visible
from .common import add_adapter_arguments, add_weights_argument, print_json
from .receipt_sources import find_results
from .stdio import describe, report

DIFFERENT, UNCOMPARED = 1, 3

Pair = tuple[Found | None, Found | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"It exits with {DIFFERENT} if anything differs, else with {UNCOMPARED} if something was unreadable."
    )
    parser.add_argument("old", metavar="OLD", help="receipts or results, or a folder of them; - is standard input")
    parser.add_argument("new", metavar="NEW", help="the same")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each pair")
    parser.add_argument("--model", help="the receipts' model, to show prompts as text (default: one that is cached)")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    add_weights_argument(parser)
    add_adapter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.old == args.new == "-":
        raise argparse.ArgumentError(None, "only one of OLD and NEW can be standard input")
    options = {"revision": args.revision, "weights": args.weights, "adapter": args.adapter}
    if args.model is None and any(value is not None for value in options.values()):
        raise argparse.ArgumentError(None, "--revision, --weights and the adapter's flags need --model")
    try:
        pairs = _pairs(args.old, args.new)
        spellers = Spellers(None if args.model is None else intattn.load(args.model, **options))
    except (MemoryError, OSError, ValueError) as error:  # the usual status of a fault would say that they differ
        report(visible(describe(error)))
        return UNCOMPARED
    counts = Counter[str]()
    for pair in pairs:
        outcome = _compared(pair, spellers)
        counts[outcome["outcome"]] += 1
        if args.json:
            print_json(outcome)
        else:
            _print(outcome, is_alone=len(pairs) == 1)
    if len(pairs) > 1:
        report(", ".join(f"{counts[kind]} {kind}" for kind in ("same", "different", "uncompared")))
    return DIFFERENT if counts["different"] else UNCOMPARED if counts["uncompared"] else 0


def _replies(path: str) -> list[Found]:
    replies = [found for saved in find_results([path]) for found in saved.replies]
    if not any(isinstance(found.receipt, dict) and "format" in found.receipt for found in replies):
        _receipt(replies[0])  # says why. Else each receipt of the other side would count as a difference
    return replies


def _pairs(old_path: str, new_path: str) -> list[Pair]:
    old, new = _replies(old_path), _replies(new_path)
    are_folders = os.path.isdir(old_path) and os.path.isdir(new_path)
    have_ids = all(found.holder.keys() >= {"line", "id"} for found in (*old, *new))  # only a batch's ids are a user's

    def by_key(replies: list[Found], path: str) -> dict[tuple[str, int], Found]:
        """Those with one name are paired in their order."""
        keyed, seen = {}, Counter[str]()
        for found in replies:
            if are_folders:
                name = found.place.removeprefix(os.path.join(path, ""))
            else:
                name = repr(found.holder["id"]) if have_ids else ""
            seen[name] += 1
            keyed[name, seen[name]] = found
        return keyed

    before, after = by_key(old, old_path), by_key(new, new_path)
    return [(before.get(key), after.get(key)) for key in before | after]


def _receipt(found: Found) -> Receipt:
    try:
        if isinstance(found.receipt, ReceiptError):
            raise found.receipt
        return read(found.receipt)
    except (ReceiptError, TypeError) as error:
        is_placed = str(error).removeprefix("cannot read ").startswith(found.place)
        raise ReceiptError(str(error) if is_placed else f"{found.place}: {error}") from None


def _compared(pair: Pair, spellers: Spellers) -> dict[str, Any]:
    old, new = pair
    places = {"old": old and old.place, "new": new and new.place}
    try:
        receipts = [_receipt(found) for found in pair if found]
        if len(receipts) == 1:
            return places | {"outcome": "different", "fields": [], "text": f"Only {'OLD' if old else 'NEW'} has it."}
        found = differences(receipts[0], receipts[1], spellers)
    except ReceiptError as error:
        return places | {"outcome": "uncompared", "error": str(error)}
    fields = [difference.field for difference in found]
    return places | {"outcome": "different" if found else "same", "fields": fields, "text": in_words(found)}


def _print(outcome: dict[str, Any], *, is_alone: bool) -> None:
    if "error" in outcome:
        report(visible(outcome["error"]))
    elif outcome["text"] and is_alone:
        print(outcome["text"])
    elif outcome["text"]:
        heading = " and ".join(visible(outcome[side]) for side in ("old", "new") if outcome[side])
        print(f"{heading}:", *outcome["text"].split("\n"), sep="\n  ", flush=True)
